//! Taking a waiter's node out of the queue. This is the one place where a thread can wait.
//!
//! Each function takes the `place` in which a waiter keeps its node, and empties it once the node is
//! no longer queued. A node in `place` must have been admitted to this queue, which is what makes
//! the functions unsafe.

use scopeguard::ScopeGuard;

use super::{
    Queue, Rules,
    cancel_request::CancelRequest,
    node::{Decision, Node},
    owner::Owner,
    pass::Pass,
};
use crate::sync::{self, Parker, SpinWait, between_seq_cst_accesses};

type Place<R> = Option<Node<<R as Rules>::Mark>>;

impl<R: Rules> Queue<R> {
    /// Tries once for the lists, and says whether `place` is now empty.
    ///
    /// # Safety
    ///
    /// A node in `place` was admitted to this queue.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) unsafe fn try_cancel(&self, place: &mut Place<R>) -> bool {
        let Some(node) = &*place else { return true };
        if node.decision().is_none() {
            if Self::CANCELS_QUICKLY && self.inbox.try_unpark(node) {
                // SAFETY: the inbox was its place, and it has no decision.
                let (need, _waker) = (node.need, unsafe { node.take_waker() });
                *place = None;
                self.take_back(need);
                return true;
            }
            let Some(mut owner) = Owner::try_new(self) else {
                return false;
            };
            if node.decision().is_none() {
                // SAFETY: with no decision the node is queued, so the owner finds it in a list.
                let is_done =
                    owner.with_lists(|lists| unsafe { lists.cancel_without_round(self, node) });
                // SAFETY: it has just been unlinked, without a decision.
                let _waker = unsafe { node.take_waker() };
                // Before the pass, whose wakers may panic.
                *place = None;
                if let Err(owner) = if is_done { owner.give_up() } else { Err(owner) } {
                    Pass::take_over(owner, None);
                }
                return true;
            }
            Pass::take_over(owner, None);
        }
        self.discard_decided(place);
        true
    }

    /// Takes back the demand of a node that was parked, without owning the lists.
    ///
    /// That demand may have hidden permits from a pass, or from a node that was parked since. This
    /// thread writes the balance and then reads the inbox, and they write the inbox and then read
    /// the balance. All four are SeqCst, so they see the permits or this thread sees them.
    #[inline]
    fn take_back(&self, need: u32) {
        self.balance.withdraw_and_read(need as usize);
        between_seq_cst_accesses();
        if !(self.inbox.is_free() && self.needs_no_pass(0)) {
            self.submit();
        }
    }

    /// Empties `place`, and waits for the owner of the lists if it has to.
    ///
    /// # Safety
    ///
    /// A node in `place` was admitted to this queue.
    #[inline(never)]
    pub(super) unsafe fn cancel(&self, place: &mut Place<R>) {
        // To unwind past a queued node would free it. A panic during unwinding aborts instead.
        let mut place = scopeguard::guard(place, |place| {
            sync::during_unwind(|| self.discard_decided(place));
            assert!(place.is_none(), "a waiter could not leave its queue");
        });
        // SAFETY: the caller's promise is all that these two ask for.
        unsafe {
            if !self.try_cancel(&mut place) {
                self.cancel_contended(&mut place);
            }
        }
        ScopeGuard::into_inner(place);
    }

    /// Spins for as long as a running owner needs. Then it leaves the work to the owner, and parks.
    ///
    /// # Safety
    ///
    /// A node in `place` was admitted to this queue.
    #[cold]
    unsafe fn cancel_contended(&self, place: &mut Place<R>) {
        let mut spin_wait = SpinWait::new();
        // SAFETY: the caller's promise is all that it asks for.
        while !unsafe { self.try_cancel(place) } {
            let parker = (!spin_wait.is_spinning()).then(Parker::new).flatten();
            let (Some(parker), Some(node)) = (parker, &*place) else {
                spin_wait.wait();
                continue;
            };
            // SAFETY: the caller's promise, and a node that had been cancelled would be gone.
            let is_answered = unsafe { CancelRequest::submit_and_wait(parker, node, &self.inbox) };
            if is_answered && node.decision().is_none() {
                // SAFETY: the owner has unlinked it without a decision.
                let _waker = unsafe { node.take_waker() };
                *place = None;
            }
        }
    }

    /// Empties `place` if its node has a decision. Permits that were granted are released.
    #[cold]
    fn discard_decided(&self, place: &mut Place<R>) {
        let Some(node) = place else { return };
        let Some(decision) = node.decision() else {
            return;
        };
        let request = node.request();
        *place = None;
        if decision == Decision::Granted {
            self.forgo(request);
        }
    }
}
