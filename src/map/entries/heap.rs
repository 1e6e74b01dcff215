//! Entries on the heap, each with a waker that tells which one to poll.
//!
//! A waker sets its bit in a *page* of a word's worth of entries. Whoever sets a page's first bit
//! pushes the page on a stack, and whoever finds that stack empty wakes the map. So most wake-ups
//! are one atomic operation, and the map's work follows the wake-ups and not the number of entries.
//!
//! A waker knows nothing of its entry, so a stale one costs a spurious poll at worst.

use alloc::{boxed::Box, collections::VecDeque, task::Wake, vec::Vec};
use core::{mem, pin::Pin, task::Waker};

use crate::{
    map::entries::Entries,
    sync::{Arc, AtomicUsize, AtomicWaker, Ordering, PAGE_ENTRIES},
};

const NO_PAGE: usize = usize::MAX;

/// The most pages that one `rotate` looks at.
const PAGES_PER_ROTATION: usize = 16;

struct Hub {
    /// The index of the page on top of the stack.
    top: AtomicUsize,
    map: AtomicWaker,
}

struct Page {
    woken: AtomicUsize,
    /// The page below this one, while it is on the stack. Relaxed: `top` and `woken` order it.
    below: AtomicUsize,
    index: usize,
    hub: Arc<Hub>,
}

impl Page {
    fn push(&self) {
        let link = |top| {
            self.below.store(top, Ordering::Relaxed);
            Some(self.index)
        };
        // Release: publishes `below`.
        if self
            .hub
            .top
            .fetch_update(Ordering::Release, Ordering::Relaxed, link)
            == Ok(NO_PAGE)
        {
            self.hub.map.wake();
        }
    }
}

struct EntryWaker {
    page: Arc<Page>,
    bit: usize,
}

impl Wake for EntryWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    #[inline]
    fn wake_by_ref(self: &Arc<Self>) {
        // Release: the poll that follows sees what led to the wake-up. Acquire: the map has read
        // `below` before it is written again.
        if self.page.woken.fetch_or(self.bit, Ordering::AcqRel) == 0 {
            self.page.push();
        }
    }
}

pub(in crate::map) struct HeapEntries<E> {
    entries: Vec<(Pin<Box<E>>, Waker)>,
    /// Each with the bits that were taken from it and have yet to be visited.
    pages: Vec<(Arc<Page>, usize)>,
    hub: Arc<Hub>,
    /// The pages that have such bits, oldest first.
    batch: VecDeque<usize>,
    /// The first entry of the page that is being visited, and its bits that are left.
    visiting: (usize, usize),
    /// Where `rotate` looks next.
    cursor: usize,
    /// One batch for each poll, so that a job that wakes itself lets the executor run.
    may_refill: bool,
}

impl<E> HeapEntries<E> {
    pub(in crate::map) fn new() -> Self {
        let hub = Hub {
            top: AtomicUsize::new(NO_PAGE),
            map: AtomicWaker::new(),
        };
        Self {
            entries: Vec::new(),
            pages: Vec::new(),
            hub: Arc::new(hub),
            batch: VecDeque::new(),
            cursor: 0,
            visiting: (0, 0),
            may_refill: false,
        }
    }

    #[inline]
    fn has_woken(&self) -> bool {
        // Relaxed: after `register`, which is ordered with the `wake` that follows a push.
        self.hub.top.load(Ordering::Relaxed) != NO_PAGE
    }

    /// Moves on to the next page that has bits, if there is one.
    fn visit_next_page(&mut self) -> Option<()> {
        // `rotate` may have taken a page's last bit.
        while self.visiting.1 == 0 {
            if self.batch.is_empty() && mem::take(&mut self.may_refill) && self.has_woken() {
                self.refill();
            }
            let page = self.batch.pop_front()?;
            self.visiting = (page * PAGE_ENTRIES, mem::take(&mut self.pages[page].1));
        }
        Some(())
    }

    fn refill(&mut self) {
        // Acquire: pairs with `push`.
        let mut top = self.hub.top.swap(NO_PAGE, Ordering::Acquire);
        let older = self.batch.len();
        while let Some((page, bits)) = self.pages.get_mut(top) {
            // Before the bits are cleared, which lets the page be pushed again.
            top = page.below.load(Ordering::Relaxed);
            if *bits == 0 {
                self.batch.push_back(page.index);
            }
            // AcqRel: pairs with `wake_by_ref`.
            *bits |= page.woken.swap(0, Ordering::AcqRel);
        }
        if self.batch.len() > older + 1 {
            self.batch.make_contiguous()[older..].reverse();
        }
    }
}

impl<E> Entries<E> for HeapEntries<E> {
    const TRACKS_WAKES: bool = true;
    const CAPACITY: usize = usize::MAX;

    fn len(self: Pin<&mut Self>) -> usize {
        self.entries.len()
    }

    fn push(mut self: Pin<&mut Self>, entry: E) {
        let (index, bit) = (
            self.entries.len() / PAGE_ENTRIES,
            self.entries.len() % PAGE_ENTRIES,
        );
        if bit == 0 {
            let (woken, below) = (AtomicUsize::new(0), AtomicUsize::new(NO_PAGE));
            let page = Page {
                woken,
                below,
                index,
                hub: self.hub.clone(),
            };
            self.pages.push((Arc::new(page), 0));
        }
        let waker = Arc::new(EntryWaker {
            page: self.pages[index].0.clone(),
            bit: 1 << bit,
        });
        self.entries.push((Box::pin(entry), waker.into()));
    }

    #[inline]
    fn get(self: Pin<&mut Self>, index: usize) -> (Pin<&mut E>, Option<&Waker>) {
        let (entry, waker) = &mut self.get_mut().entries[index];
        (entry.as_mut(), Some(waker))
    }

    #[inline]
    fn begin_poll(mut self: Pin<&mut Self>) {
        self.may_refill = self.visiting.1 != 0 || !self.batch.is_empty() || self.has_woken();
    }

    fn rotate(mut self: Pin<&mut Self>) {
        let (first, bits) = mem::take(&mut self.visiting);
        if bits != 0 {
            self.pages[first / PAGE_ENTRIES].1 |= bits;
            self.batch.push_front(first / PAGE_ENTRIES);
        }
        self.refill();
        self.may_refill = false;
        for _ in 0..PAGES_PER_ROTATION {
            if self.cursor >= self.entries.len() {
                self.cursor = 0;
            }
            let (page, first) = (self.cursor / PAGE_ENTRIES, self.cursor % PAGE_ENTRIES);
            let Some((_, bits)) = self.pages.get_mut(page) else {
                return;
            };
            let later = *bits >> first;
            if later != 0 {
                let bit = first + later.trailing_zeros() as usize;
                *bits &= !(1 << bit);
                self.visiting = (page * PAGE_ENTRIES, 1 << bit);
                self.cursor = page * PAGE_ENTRIES + bit + 1;
                return;
            }
            self.cursor = (page + 1) * PAGE_ENTRIES;
        }
    }

    #[inline]
    fn next_woken(self: Pin<&mut Self>) -> Option<usize> {
        let this = self.get_mut();
        if this.visiting.1 == 0 {
            if this.batch.is_empty() && !this.may_refill {
                return None;
            }
            this.visit_next_page()?;
        }
        let (first, bits) = &mut this.visiting;
        let index = *first + bits.trailing_zeros() as usize;
        *bits &= *bits - 1;
        Some(index)
    }

    fn park(self: Pin<&mut Self>, waker: &Waker) {
        if !self.has_woken() {
            self.hub.map.register(waker);
        }
        if self.has_woken() {
            waker.wake_by_ref();
        }
    }
}

/// A job's waker may outlive the map, and must not keep the map's task alive.
impl<E> Drop for HeapEntries<E> {
    fn drop(&mut self) {
        drop(self.hub.map.take());
    }
}
