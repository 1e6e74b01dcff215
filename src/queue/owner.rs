//! Owning the lists, as a value.

use super::{Queue, Rules, inbox::Arrivals, lists::Lists, node::Loose};
use crate::sync::{Uninterrupted, abort_on_panic};

/// Proof that this thread owns the lists. It must end in `give_up`, which a [`Pass`](super::Pass)
/// sees to. No foreign code runs meanwhile, and nothing unwinds.
///
/// **The nesting invariant.** On bare metal it holds a critical section, and those must nest. An
/// `Owner` never leaves `queue`, and each function there that gets one gives it up, or
/// hands it to a `Pass` that does, before it returns or makes another. Every other section in the
/// crate is a closure, and none of those is handed an `Owner`.
#[must_use = "the lists would stay owned for ever"]
pub(super) struct Owner<'q, R: Rules> {
    queue: &'q Queue<R>,
    /// What has been submitted, and is waiting for a round.
    pub(super) arrivals: Arrivals<R::Mark>,
    _uninterrupted: Uninterrupted,
}

impl<'q, R: Rules> Owner<'q, R> {
    /// Owns the lists if nobody does. Every node that has been admitted is then in one of them.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(super) fn try_new(queue: &'q Queue<R>) -> Option<Self> {
        // SAFETY: it ends with this call, or else with the `Owner`, by the nesting invariant.
        let uninterrupted = unsafe { Uninterrupted::begin() };
        let parked = queue.inbox.try_own().ok()?;
        let mut owner = Self {
            queue,
            arrivals: Arrivals::NONE,
            _uninterrupted: uninterrupted,
        };
        // The filter only lets a queue that parks no node go without this code.
        if let Some(node) = parked.filter(|_| Queue::<R>::SKIPS_ROUNDS) {
            owner.with_lists(|lists| lists.enlist_parked(queue, node));
        }
        Some(owner)
    }

    /// Owns the lists, or else leaves `node` and the need for a round to the present owner.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(super) fn or_submit(queue: &'q Queue<R>, node: Option<Loose<R::Mark>>) -> Option<Self> {
        // SAFETY: it ends with this call, or else with the `Owner`, by the nesting invariant.
        let uninterrupted = unsafe { Uninterrupted::begin() };
        Some(Self {
            queue,
            arrivals: queue.inbox.own_or_submit(node)?,
            _uninterrupted: uninterrupted,
        })
    }

    #[inline]
    pub(super) fn queue(&self) -> &'q Queue<R> {
        self.queue
    }

    /// Only a bug can panic in `work`. That aborts, since it may leave a queued node in no place.
    #[inline(always)]
    pub(super) fn with_lists<T>(&mut self, work: impl FnOnce(&mut Lists<R>) -> T) -> T {
        // SAFETY: the inbox allows one `Owner` at a time, and this one is borrowed mutably.
        let open = |lists: *mut Lists<R>| work(unsafe { &mut *lists });
        abort_on_panic(|| self.queue.lists.with_mut(open))
    }

    /// Fails if something was submitted, and then a round must follow.
    #[inline]
    pub(super) fn give_up(self) -> Result<(), Self> {
        // SAFETY: this is the owner, and it lives on only if the call fails.
        unsafe { self.queue.inbox.give_up() }.map_err(|arrivals| Self { arrivals, ..self })
    }
}
