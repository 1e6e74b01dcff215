//! `Rng::usize` and `Rng::choice` draw differently on 32-bit targets. With these, a seed is the
//! same scenario everywhere.

use std::ops::Range;

pub trait Draw {
    fn count(&mut self, range: Range<usize>) -> usize;

    fn pick<I: IntoIterator<IntoIter: ExactSizeIterator>>(&mut self, from: I) -> Option<I::Item> {
        let mut items = from.into_iter();
        let index = (items.len() > 0).then(|| self.count(0..items.len()))?;
        items.nth(index)
    }
}

impl Draw for fastrand::Rng {
    fn count(&mut self, range: Range<usize>) -> usize {
        self.u64(range.start as u64..range.end as u64) as usize
    }
}
