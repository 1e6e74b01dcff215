/// How urgent a request is. Requests of one priority are served first in, first out.
///
/// Priorities are strict: a waiter passes only when no more urgent one is queued. A pool can be
/// given [shares](crate::PoolBuilder::shares) instead, so that urgent work cannot starve the rest.
///
/// ```
/// use permit_pool::Priority;
///
/// assert_eq!(Priority::default(), Priority::Normal);
/// assert!(Priority::High > Priority::Low);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Priority {
    /// Work that can wait, such as a batch.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Work that somebody is waiting for.
    High,
}

impl Priority {
    pub(crate) const URGENT_FIRST: [Self; 3] = [Self::High, Self::Normal, Self::Low];
}
