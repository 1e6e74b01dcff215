//! The closures that a map asks about each input, beside its weight. They show in its type, so a map
//! without one pays nothing for it.

use core::fmt;

use crate::{
    pool::{JobOptions, PoolError, PoolHandle},
    queue::Priority,
};

/// Holds a map's closures: first those of `cost_by`, `rate_cost_by`, `priority_by` and `also_by`, and then `key_by`,
/// `label_by` and `on_unstarted`. `()` stands for each that it does not have.
#[derive(Clone, Copy)]
pub struct Extras<C = (), K = (), L = (), U = ()> {
    pub(super) costs: C,
    pub(super) key: K,
    pub(super) label: L,
    pub(super) unstarted: U,
}

impl Extras {
    pub(super) const NONE: Self = Self {
        costs: (),
        key: (),
        label: (),
        unstarted: (),
    };
}

impl<C, K, L, U> Extras<C, K, L, U> {
    /// `option` says which of the job's options `value` gives.
    pub(super) fn and_set<O, H>(self, option: O, value: H) -> Extras<(C, O, H), K, L, U> {
        Extras {
            costs: (self.costs, option, value),
            key: self.key,
            label: self.label,
            unstarted: self.unstarted,
        }
    }

    #[cfg(feature = "std")]
    pub(super) fn with_key<H>(self, change: impl FnOnce(K) -> H) -> Extras<C, H, L, U> {
        Extras {
            costs: self.costs,
            key: change(self.key),
            label: self.label,
            unstarted: self.unstarted,
        }
    }
}

impl<C, K, L, U> fmt::Debug for Extras<C, K, L, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extras").finish_non_exhaustive()
    }
}

/// [`Extras`] that suit inputs of type `T` and outputs of type `O`. Sealed.
pub trait MapExtras<P: PoolHandle, T, O>: Hooks<P, T> {
    /// What the map gives for each input: a `Result<O, PoolError>`, or with
    /// [`label_by`](super::Map::label_by) a pair of the label and that.
    type Item;

    #[doc(hidden)]
    fn item(label: Self::Label, result: Result<O, PoolError>) -> Self::Item;
}

pub trait Hooks<P: PoolHandle, T> {
    #[doc(hidden)]
    type Label;

    #[doc(hidden)]
    const HAS_KEYS: bool;

    /// The label of an error that belongs to no input. A labelled map has no such errors.
    #[doc(hidden)]
    const NO_LABEL: Option<Self::Label>;

    #[doc(hidden)]
    const HAS_NO_LABEL: bool;

    #[doc(hidden)]
    fn describe(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>);

    #[doc(hidden)]
    fn label(&mut self, input: &T) -> Self::Label;

    #[doc(hidden)]
    fn hand_back(&mut self, input: T);
}

impl<P, T, C, K, L, U> Hooks<P, T> for Extras<C, K, L, U>
where
    P: PoolHandle,
    C: SetOption<P, T>,
    K: SetOption<P, T>,
    L: Labeller<T>,
    U: HandBack<T>,
{
    type Label = L::Label;

    const HAS_KEYS: bool = K::IS_SET;
    const NO_LABEL: Option<L::Label> = L::NO_LABEL;
    const HAS_NO_LABEL: bool = !L::IS_SET;

    #[inline]
    fn describe(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        self.costs.set(input, handle, options);
        self.key.set(input, handle, options);
    }

    #[inline]
    fn label(&mut self, input: &T) -> L::Label {
        self.label.label(input)
    }

    #[inline]
    fn hand_back(&mut self, input: T) {
        self.unstarted.hand_back(input);
    }
}

impl<P, T, O, C, K, L, U> MapExtras<P, T, O> for Extras<C, K, L, U>
where
    P: PoolHandle,
    C: SetOption<P, T>,
    K: SetOption<P, T>,
    L: Labeller<T>,
    U: HandBack<T>,
{
    type Item = L::Item<O>;

    #[inline]
    fn item(label: L::Label, result: Result<O, PoolError>) -> L::Item<O> {
        L::item(label, result)
    }
}

pub trait SetOption<P: PoolHandle, T> {
    const IS_SET: bool = true;

    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>);
}

impl<P: PoolHandle, T> SetOption<P, T> for () {
    const IS_SET: bool = false;

    #[inline]
    fn set(&mut self, _: &T, _: &P, _: &mut JobOptions<P>) {}
}

/// The options so far, and a cost.
#[cfg(feature = "alloc")]
impl<P: PoolHandle, T, C: SetOption<P, T>, H: FnMut(&T) -> u32> SetOption<P, T>
    for (C, crate::Meter, H)
{
    #[inline]
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        let (others, meter, cost) = self;
        others.set(input, handle, options);
        options.set_cost(handle, *meter, cost(input));
    }
}

/// Marks the closure of [`rate_cost_by`](super::Map::rate_cost_by) among a map's [`Extras`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RateCost;

impl<P: PoolHandle, T, C: SetOption<P, T>, H: FnMut(&T) -> u32> SetOption<P, T>
    for (C, RateCost, H)
{
    #[inline]
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        self.0.set(input, handle, options);
        options.set_rate_cost(handle, (self.2)(input));
    }
}

/// The options so far, and the priority.
impl<P: PoolHandle, T, C: SetOption<P, T>, H: FnMut(&T) -> Priority> SetOption<P, T>
    for (C, (), H)
{
    #[inline]
    fn set(&mut self, input: &T, handle: &P, options: &mut JobOptions<P>) {
        self.0.set(input, handle, options);
        options.priority = (self.2)(input);
    }
}

pub trait Labeller<T> {
    type Label;
    type Item<O>;

    const IS_SET: bool;
    const NO_LABEL: Option<Self::Label>;

    fn label(&mut self, input: &T) -> Self::Label;
    fn item<O>(label: Self::Label, result: Result<O, PoolError>) -> Self::Item<O>;
}

impl<T> Labeller<T> for () {
    type Label = ();
    type Item<O> = Result<O, PoolError>;

    const IS_SET: bool = false;
    const NO_LABEL: Option<()> = Some(());

    #[inline]
    fn label(&mut self, _: &T) {}

    #[inline]
    fn item<O>((): (), result: Result<O, PoolError>) -> Result<O, PoolError> {
        result
    }
}

impl<T, L, H: FnMut(&T) -> L> Labeller<T> for (H,) {
    type Label = L;
    type Item<O> = (L, Result<O, PoolError>);

    const IS_SET: bool = true;
    const NO_LABEL: Option<L> = None;

    #[inline]
    fn label(&mut self, input: &T) -> L {
        (self.0)(input)
    }

    #[inline]
    fn item<O>(label: L, result: Result<O, PoolError>) -> Self::Item<O> {
        (label, result)
    }
}

pub trait HandBack<T> {
    fn hand_back(&mut self, input: T);
}

impl<T> HandBack<T> for () {
    #[inline]
    fn hand_back(&mut self, _: T) {}
}

impl<T, H: FnMut(T)> HandBack<T> for (H,) {
    fn hand_back(&mut self, input: T) {
        (self.0)(input);
    }
}
