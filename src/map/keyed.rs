//! Maps on a [`KeyedPool`].

use core::hash::Hash;

use futures_core::Stream;

use super::{Extras, Iter, Map, extras::SetOption};
use crate::{
    bounds::{self, InvalidSetting},
    clock::Timer,
    keyed::{KeyedHandle, KeyedPool, PerKey, SecondKeys},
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
    /// A retry goes ahead of all its key's inputs but the first, which is already queued. Options for
    /// each job come before the map, as in `hosts.job().timeout(..).map(..).key_by(..)`.
    ///
    /// While the pool's slots are what is scarce, a map starts its inputs in their order, passing only
    /// busy keys. While the pool's tokens are, it looks ahead until it has a key for each free slot.
    ///
    /// A keyed stream holds up nobody while its consumer runs, and its keys keep their turns. Others use
    /// the slots that it leaves free meanwhile.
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
        self.with_extras(|extras| extras.with_key(|_| (key,)))
    }

    /// Gives each job a [second key](crate::Job::also). A map with [`key_by`](Self::key_by) looks past
    /// inputs whose second key is busy, too.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let hosts: KeyedPool<&str, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(PerKey::new(2));
    /// let addresses = hosts.second_keys(PerKey::new(4));
    /// let pages = hosts.map([("a.example", 7), ("b.example", 7)], |(host, _)| async move { host.len() });
    /// let pages = pages.key_by(|page| page.0).also_by(&addresses, |page| page.1);
    /// assert_eq!(smol::block_on(pages.into_future()), [Ok(9), Ok(9)]);
    /// ```
    ///
    /// # Panics
    ///
    /// At its first input, if `keys` were made by another pool.
    pub fn also_by<Second: Hash + Eq, H: FnMut(&I::Item) -> Second>(
        self,
        keys: &SecondKeys<Second, P::Clock>,
        key: H,
    ) -> Map<P, I, F, X, W, G, R, Extras<(Costs, SecondKeys<Second, P::Clock>, H), Key, L, U>> {
        self.with_extras(|extras| extras.and_set(keys.clone(), key))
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
        bounds::owned_or_panic(self.try_look_ahead(inputs))
    }

    /// Like [`look_ahead`](Self::look_ahead), but returns an error where that panics.
    pub fn try_look_ahead(mut self, inputs: usize) -> Result<Self, InvalidSetting> {
        bounds::try_check("a map's look-ahead", inputs, 1, usize::MAX)?;
        self.bounds.look_ahead = Some(inputs);
        Ok(self)
    }
}

#[expect(clippy::type_complexity, reason = "each closure shows in the type")]
impl<P, I, F, X, W, G, R, Costs, Key, L, U> Map<P, I, F, X, W, G, R, Extras<Costs, (Key,), L, U>>
where
    P: KeyedHandle,
    I: Stream,
{
    /// Gives each input's key [these settings](crate::Job::key_settings), as the input is pulled. It
    /// follows [`key_by`](Self::key_by).
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, clock::ManualClock};
    ///
    /// let tenants: KeyedPool<u32, _> = Pool::builder(50).clock(ManualClock::new()).build().keyed(PerKey::new(1));
    /// let orders = tenants.map([(7, 8), (9, 2)], |(tenant, _)| std::future::ready(tenants.key_stats(&tenant).limit));
    /// let orders = orders.key_by(|order| order.0).key_settings_by(|order| PerKey::new(order.1));
    /// assert_eq!(smol::block_on(orders.into_future()), [Ok(8), Ok(2)]);
    /// ```
    pub fn key_settings_by<H: FnMut(&I::Item) -> PerKey>(
        self,
        settings: H,
    ) -> Map<P, I, F, X, W, G, R, Extras<Costs, ((Key,), H), L, U>> {
        self.with_extras(|extras| extras.with_key(|key| (key, settings)))
    }
}

impl<P: KeyedHandle, T, H: FnMut(&T) -> P::Key> SetOption<P, T> for (H,) {
    #[inline]
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        // First, so that the last input's key can leave if the table is at its cap.
        options.set_key(None);
        options.take_key(handle.keyed_pool().find_owned((self.0)(input)), handle);
    }
}

/// The key, and then its settings.
impl<P: KeyedHandle, T, K: SetOption<P, T>, H: FnMut(&T) -> PerKey> SetOption<P, T> for (K, H) {
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        self.0.set(input, handle, options);
        options.offer_settings(&(self.1)(input), handle);
    }
}

impl<P, T, C, K, Time, H> SetOption<P, T> for (C, SecondKeys<K, Time>, H)
where
    P: KeyedHandle<Clock = Time>,
    C: SetOption<P, T>,
    K: Hash + Eq,
    Time: Timer,
    H: FnMut(&T) -> K,
{
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        let (others, keys, key) = self;
        others.set(input, handle, options);
        keys.give(|keys| keys.find_owned(key(input)), handle, options);
    }
}
