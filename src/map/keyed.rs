//! Maps on a [`KeyedPool`].

use futures_core::Stream;

use super::{Extras, Iter, Map, extras::SetOption};
use crate::{
    bounds::{self, InvalidSetting},
    clock::Timer,
    keyed::{KeyedHandle, KeyedPool},
    pool::JobOptions,
};

impl<K, C: Timer, S> KeyedPool<K, C, S> {
    /// [`Pool::map`](crate::Pool::map), holding a clone of this handle. Follow it with
    /// [`key_by`](Map::key_by).
    pub fn map<I, F, Fut>(&self, inputs: I, f: F) -> Map<Self, Iter<I::IntoIter>, F>
    where
        I: IntoIterator,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map(inputs, f)
    }

    /// [`Pool::map_stream`](crate::Pool::map_stream), holding a clone of this handle. Follow it with
    /// [`key_by`](Map::key_by).
    pub fn map_stream<I, F, Fut>(&self, inputs: I, f: F) -> Map<Self, I, F>
    where
        I: Stream,
        F: FnMut(I::Item) -> Fut,
        Fut: Future,
    {
        self.job().map_stream(inputs, f)
    }
}

#[expect(clippy::type_complexity, reason = "each closure shows in the type")]
impl<P, I, F, X, W, G, R, Costs, Key, L, U> Map<P, I, F, X, W, G, R, Extras<Costs, Key, L, U>>
where
    P: KeyedHandle,
    I: Stream,
{
    /// Gives each job its own [key](crate::Job::key). The map [looks ahead](Self::look_ahead) past
    /// inputs whose key is busy, and starts each key's inputs in order.
    ///
    /// A `queue_timeout` and a retry's time limit count from when an input is the first of its key.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let pool = Pool::builder(50).clock(ManualClock::new()).build();
    /// let tenants: KeyedPool<u32, _> = pool.keyed(PerKey::new(2));
    /// let bills = tenants.map([(7, 10), (7, 20), (9, 5)], |(_, sum)| async move { sum });
    /// assert_eq!(smol::block_on(bills.key_by(|&(tenant, _)| tenant).into_future()), [Ok(10), Ok(20), Ok(5)]);
    /// ```
    pub fn key_by<H: FnMut(&I::Item) -> P::Key>(
        self,
        key: H,
    ) -> Map<P, I, F, X, W, G, R, Extras<Costs, (H,), L, U>> {
        self.with_extras(
            |Extras {
                 costs,
                 label,
                 unstarted,
                 ..
             }| Extras {
                costs,
                key: (key,),
                label,
                unstarted,
            },
        )
    }

    /// The most inputs that a map with [`key_by`](Self::key_by) holds unstarted. It pulls only while
    /// it has none that could start, so it gets there only if that many wait for busy keys or are
    /// between attempts. Later inputs then wait too. The default is 65,536, and none for the forms that make
    /// a `Vec` from inputs of known length. They also count against a [`window`](Self::window).
    ///
    /// # Panics
    ///
    /// If `inputs` is 0.
    #[track_caller]
    pub fn look_ahead(self, inputs: usize) -> Self {
        match self.try_look_ahead(inputs) {
            Ok(map) => map,
            Err(invalid) => invalid.panic(),
        }
    }

    /// Like [`look_ahead`](Self::look_ahead), but returns an error where that panics.
    pub fn try_look_ahead(mut self, inputs: usize) -> Result<Self, InvalidSetting> {
        bounds::try_check("a map's look-ahead", inputs, 1, usize::MAX)?;
        self.bounds.look_ahead = Some(inputs);
        Ok(self)
    }
}

impl<P, T, H> SetOption<P, T> for (H,)
where
    P: KeyedHandle,
    H: FnMut(&T) -> P::Key,
{
    #[inline]
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        // First, so that the last input's key can leave if the table is at its cap.
        options.clear_key();
        options.set_key(handle.keyed_pool().find_owned((self.0)(input)));
    }
}
