//! Permits, and the waiters who queue for them. `docs/design.md` tells the whole story.
//!
//! | part | holds | who touches it |
//! |---|---|---|
//! | [`Balance`] | free permits minus the demand of waiters | anyone |
//! | [`Gate`] | reasons to keep newcomers off the fast path | anyone |
//! | [`Inbox`] | whether the lists are owned, and work left for the owner | anyone |
//! | [`Lists`] | one list of waiters for each priority, and `posted`, their demand | the owner |
//!
//! To acquire is to subtract from the balance, and to release is to add. If the balance did not
//! cover the subtraction, it stands as *posted* demand and the caller queues a node. The invariant:
//!
//! ```text
//! balance + posted = free permits - demand that is posted and not yet in a list
//! ```
//!
//! So the owner can work out what the listed waiters may have, and at worst it finds too little.
//! Whoever may have changed that (by queueing, or adding to a negative balance) then *submits*:
//! becomes the owner and runs a [`Pass`], or marks the inbox so that the present owner goes round
//! again. Only [`Queue::admit`] skips that, for a node that nothing could be granted to. Nobody
//! waits for the owner, except to take a node out of a list.

#![allow(unsafe_code)]

mod balance;
mod gate;
mod inbox;
mod list;
mod lists;
mod node;
mod pass;
mod priority;
mod rules;
mod waiter;
mod wakers;

use core::panic::{RefUnwindSafe, UnwindSafe};

pub(crate) use balance::MAX_PERMITS;
pub use priority::Priority;
pub(crate) use rules::{Capacity, Fifo, Rules};
pub(crate) use waiter::{Host, Request, Waiter};

use crate::sync::{AtomicUsize, Maybe, Ordering, Present, UnsafeCell, abort_on_panic, const_fn};
use balance::Balance;
use gate::Gate;
use inbox::Inbox;
use list::List;
use lists::Lists;
use node::Loose;
use pass::Pass;

pub(crate) struct Queue<R: Rules = Fifo> {
    balance: Balance,
    gate: Gate,
    inbox: Inbox<R::Mark>,
    lists: UnsafeCell<Lists<R>>,
    /// A copy of the lists' `posted` as the last owner left it, for everyone else.
    posted: AtomicUsize,
    rules: R,
}

// SAFETY: the lists point to nodes, which are `Sync`, and nothing in them is tied to a thread.
unsafe impl<R: Rules + Send> Send for Queue<R> {}
// SAFETY: only the owner of the lists reaches `lists`, and the inbox allows one at a time.
unsafe impl<R: Rules + Sync> Sync for Queue<R> {}

// No foreign code runs while the lists are open, so no panic can leave them half changed.
impl<R: Rules> UnwindSafe for Queue<R> {}
impl<R: Rules> RefUnwindSafe for Queue<R> {}

impl Queue {
    const_fn! {
        pub(crate) const fn new(permits: usize) -> Self {
            Self::from_parts(permits, Fifo, Lists::new((), Maybe::absent()))
        }
    }
}

impl<R: Rules<Standby = Present>> Queue<R> {
    const_fn! {
        pub(crate) const fn with_rules(permits: usize, rules: R, state: R::State) -> Self {
            Self::from_parts(permits, rules, Lists::new(state, Maybe::present(List::new())))
        }
    }
}

impl<R: Rules> Queue<R> {
    const_fn! {
        /// `permits` is at most `MAX_PERMITS`, as is every count that is passed to a queue.
        const fn from_parts(permits: usize, rules: R, lists: Lists<R>) -> Self {
            Self {
                balance: Balance::new(permits),
                gate: Gate::new(),
                inbox: Inbox::new(),
                lists: UnsafeCell::new(lists),
                posted: AtomicUsize::new(0),
                rules,
            }
        }
    }

    #[inline]
    pub(crate) fn rules(&self) -> &R {
        &self.rules
    }

    /// Free permits minus the demand of waiters.
    #[inline]
    pub(crate) fn balance(&self) -> isize {
        self.balance.peek()
    }

    /// Free permits minus demand that is not yet listed. Nothing may be granted on this.
    #[inline]
    pub(crate) fn credit(&self) -> isize {
        self.balance()
            .saturating_add_unsigned(self.posted.load(Ordering::Relaxed))
    }

    /// `credit() <= -need`, in fewer instructions than saturating takes.
    #[inline]
    fn has_no_credit_besides(&self, need: isize) -> bool {
        let owed = (-need).checked_sub(self.balance());
        let posted = self.posted.load(Ordering::Relaxed);
        owed.is_some_and(|owed| owed >= 0 && posted <= owed as usize)
    }

    /// Takes `need` permits if that overtakes nobody and the queue is neither closed nor paused.
    #[inline]
    pub(crate) fn try_take(&self, need: u32) -> bool {
        if !self.balance.try_take(need as usize) {
            return false;
        }
        // After the balance, so that a release which follows `close` or `pause` is of no use.
        let open = self.gate.read().is_open();
        if !open {
            self.release(need as usize);
        }
        open
    }

    /// Returns permits that were held, or demand that was posted and never queued.
    #[inline]
    pub(crate) fn release(&self, permits: usize) {
        if self.balance.give_back(permits).was_owed() {
            self.submit();
        }
    }

    /// Returns permits that were granted and never collected.
    fn forgo(&self, request: Request<R::Mark>) {
        self.rules.forgoing(request);
        if self.balance.give_back(request.need as usize).was_owed() || !R::IS_PLAIN {
            self.submit();
        }
    }

    /// Adds new permits, unless more than `MAX_PERMITS` would be free. The error is the balance.
    pub(crate) fn add(&self, permits: usize) -> Result<(), isize> {
        if self.balance.try_add(permits)?.was_owed() {
            self.submit();
        }
        Ok(())
    }

    /// Removes permits, even held ones, unless the debt would be too deep. The error is the balance.
    pub(crate) fn reduce(&self, permits: usize) -> Result<(), isize> {
        // Nothing to submit: fewer permits admit nobody, and each pass reads the balance afresh.
        self.balance.try_reduce(permits)
    }

    /// Removes up to `most` free permits, and says how many.
    pub(crate) fn forget(&self, most: usize) -> usize {
        self.balance.take_up_to(most)
    }

    /// Refuses every waiter, present and future.
    pub(crate) fn close(&self) {
        self.gate.close();
        self.submit();
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.gate.is_closed()
    }

    pub(crate) fn pause(&self) {
        self.gate.pause();
    }

    pub(crate) fn resume(&self) {
        self.gate.resume();
        self.submit();
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.gate.read().is_paused()
    }

    /// Sees to it that a new node is listed before anything is granted.
    ///
    /// Mostly no permit is free, and a pass would only list it. So it is *parked* for the next pass,
    /// which saves owning the lists. The look at the credit comes after, so it follows every pass
    /// that missed the node, and any later pass, or later node, takes the matter over.
    #[inline]
    fn admit(&self, node: Loose<R::Mark>) {
        let need = node.need as isize;
        let parked = match R::IS_PLAIN {
            true => self.inbox.try_park(node),
            false => Err(node),
        };
        match parked {
            Ok(()) if self.has_no_credit_besides(need) && self.gate.read().is_open() => {}
            parked => self.submit_with(parked.err()),
        }
    }

    /// Has a pass run that sees all that this thread has written: now, or by the present owner.
    #[inline]
    pub(crate) fn submit(&self) {
        // Firmware would rather have the flash than the shortcut.
        if R::IS_PLAIN && cfg!(not(target_os = "none")) {
            Pass::hand_over(self);
        } else {
            self.submit_with(None);
        }
    }

    /// Only a bug can panic in `work`. That aborts, since it may leave a queued node in no place.
    ///
    /// # Safety
    ///
    /// The caller is the owner, and has no other borrow of the lists.
    #[inline(always)]
    unsafe fn with_lists<T>(&self, work: impl FnOnce(&mut Lists<R>) -> T) -> T {
        // SAFETY: the inbox allows one owner at a time.
        let open = |lists: *mut Lists<R>| work(unsafe { &mut *lists });
        abort_on_panic(|| self.lists.with_mut(open))
    }

    #[inline(never)]
    fn submit_with(&self, node: Option<Loose<R::Mark>>) {
        Pass::run(self, |pass| pass.submit(node));
    }
}
