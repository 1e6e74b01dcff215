//! Taking a waiter's node out of the queue. This is the one place where a thread can wait.
//!
//! Each function takes the `storage` in which a waiter keeps its node, and empties it once the node is
//! no longer queued. A node in `storage` must have been admitted to this queue, which is what makes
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

type Storage<R> = Option<Node<<R as Rules>::Mark>>;

impl<R: Rules> Queue<R> {
    /// Tries once for the lists, and says whether `storage` is now empty.
    ///
    /// # Safety
    ///
    /// A node in `storage` was admitted to this queue.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) unsafe fn try_cancel(&self, storage: &mut Storage<R>) -> bool {
        let Some(node) = &*storage else { return true };
        if node.decision().is_none() {
            if Self::SKIPS_ROUNDS && self.inbox.try_unpark(node) {
                // SAFETY: the inbox was its place, and it has no decision.
                let (need, _waker) = (node.need, unsafe { node.take_waker() });
                *storage = None;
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
                // Before the pass: if a waker panicked there, `cancel`'s guard would find a node with
                // no decision, take it to be still queued, and abort.
                *storage = None;
                if let Err(owner) = if is_done { owner.give_up() } else { Err(owner) } {
                    Pass::take_over(owner, None);
                }
                return true;
            }
            Pass::take_over(owner, None);
        }
        self.discard_decided(storage);
        true
    }

    /// Takes back the demand of a node that was parked, without owning the lists.
    ///
    /// `try_unpark` has taken the node out of the inbox, but its demand still lowers the balance. A
    /// pass that runs now, or a new waiter that parks its node now, finds too little credit, and may
    /// leave a waiter asleep beside a free permit. So this thread writes the balance and then reads
    /// the inbox, while they write the inbox and then read the balance. All four are SeqCst, so at
    /// least one side sees the other's write: they find the permit, or this thread submits.
    #[inline]
    fn take_back(&self, need: u32) {
        self.balance.withdraw_and_read(need as usize);
        between_seq_cst_accesses();
        if !(self.inbox.is_free() && self.needs_no_pass(0)) {
            self.submit();
        }
    }

    /// Empties `storage`, and waits for the owner of the lists if it has to.
    ///
    /// # Safety
    ///
    /// A node in `storage` was admitted to this queue.
    #[inline(never)]
    pub(super) unsafe fn cancel(&self, storage: &mut Storage<R>) {
        // If a panic unwound out of here, the future would be freed while a list still pointed to its
        // node. So unless the node has left the queue, the guard panics too, which aborts.
        let mut storage = scopeguard::guard(storage, |storage| {
            sync::during_unwind(|| self.discard_decided(storage));
            assert!(storage.is_none(), "a waiter could not leave its queue");
        });
        // SAFETY: the caller's promise is all that these two ask for.
        unsafe {
            if !self.try_cancel(&mut storage) {
                self.cancel_contended(&mut storage);
            }
        }
        ScopeGuard::into_inner(storage);
    }

    /// Spins briefly, which is enough if the owner is running. Then it leaves the owner a
    /// [`CancelRequest`], and parks the thread. Without std it can only spin on.
    ///
    /// # Safety
    ///
    /// A node in `storage` was admitted to this queue.
    #[cold]
    unsafe fn cancel_contended(&self, storage: &mut Storage<R>) {
        let mut spin_wait = SpinWait::new();
        // SAFETY: the caller's promise is all that it asks for.
        while !unsafe { self.try_cancel(storage) } {
            let parker = (!spin_wait.is_spinning()).then(Parker::new).flatten();
            let (Some(parker), Some(node)) = (parker, &*storage) else {
                spin_wait.wait();
                continue;
            };
            // SAFETY: the caller's promise, and a node that had been cancelled would be gone.
            let is_answered = unsafe { CancelRequest::submit_and_wait(parker, node, &self.inbox) };
            if is_answered && node.decision().is_none() {
                // SAFETY: the owner has unlinked it without a decision.
                let _waker = unsafe { node.take_waker() };
                *storage = None;
            }
        }
    }

    /// Empties `storage` if its node has a decision. Permits that were granted are released.
    #[cold]
    fn discard_decided(&self, storage: &mut Storage<R>) {
        let Some(node) = storage else { return };
        let Some(decision) = node.decision() else {
            return;
        };
        let request = node.request();
        *storage = None;
        if decision == Decision::Granted {
            self.forgo(request);
        }
    }
}
