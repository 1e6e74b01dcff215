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
//! The left side is the *credit*, which the owner grants to listed waiters. It is never more than
//! the free permits, so no grant is wrong, but demand on its way to a list makes it too low. So whoever
//! raises it (by bringing a node, or adding to a negative balance) then *submits*: becomes the owner
//! and runs a [`Pass`], or marks the inbox so that the present owner runs another *round*, which is
//! one look at the lists. Only [`Queue::park`] and [`Queue::take_back`] skip that, when nothing could
//! be granted. Nobody waits for the owner, except in [`Queue::cancel`].

#![allow(unsafe_code)]

mod balance;
mod cancel;
mod cancel_request;
mod gate;
mod inbox;
mod list;
mod lists;
mod node;
mod owner;
mod pass;
mod priority;
#[cfg_attr(not(feature = "std"), path = "no_reminders.rs")]
mod reminders;
mod rules;
mod waiter;
mod wakers;

use core::panic::{RefUnwindSafe, UnwindSafe};

pub(crate) use balance::MAX_PERMITS;
pub use priority::Priority;
pub(crate) use rules::{Capacity, Fifo, Rules};
pub(crate) use waiter::{Host, Request, Waiter};

use crate::sync::{
    AtomicUsize, Maybe, Ordering, Present, UnsafeCell, between_seq_cst_accesses, const_fn,
};
use balance::Balance;
use gate::Gate;
use inbox::Inbox;
use list::List;
use lists::Lists;
use node::{Demand, Loose};
use owner::Owner;
use pass::Pass;

/// The words that anyone writes come first, so that they share a cache line.
#[cfg_attr(not(target_os = "none"), repr(C))]
pub(crate) struct Queue<R: Rules = Fifo> {
    balance: Balance,
    gate: Gate,
    inbox: Inbox<R::Mark>,
    /// A copy of the lists' `posted` as the last owner left it, for everyone else.
    posted: AtomicUsize,
    lists: UnsafeCell<Lists<R>>,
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
    /// Whether [`Pass::hand_over`] and [`Pass::enlist`] are used. They do the commonest work faster than
    /// [`Lists::round`], and bare metal leaves them out to save flash.
    const HAS_SHORTCUTS: bool = cfg!(not(target_os = "none"));
    /// Whether a waiter may come and go with no round at all: by [`Queue::park`], [`Queue::take_back`] and
    /// [`Lists::cancel_without_round`].
    const SKIPS_ROUNDS: bool = Self::HAS_SHORTCUTS && R::IS_PLAIN;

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

    /// An estimate of the credit. Nothing may be granted on it, since the owner can change the balance
    /// and `posted` between the two loads.
    #[inline]
    pub(crate) fn credit(&self) -> isize {
        self.balance()
            .saturating_add_unsigned(self.posted.load(Ordering::Relaxed))
    }

    /// For a caller that has just found the lists unowned: whether a pass would do nothing, even if
    /// `unlisted` demand were listed.
    #[inline]
    fn needs_no_pass(&self, unlisted: u32) -> bool {
        let balance = self.balance.read() as i64;
        let demand = self.posted.load(Ordering::Relaxed) as i64 + i64::from(unlisted);
        balance + demand <= 0 && self.gate.read().is_open()
    }

    /// The balance, for a caller that has just taken the lists. That write of the inbox and this read
    /// are one side of the handshake in [`Queue::take_back`].
    #[inline]
    fn read_as_owner(&self) -> i64 {
        if Self::SKIPS_ROUNDS {
            between_seq_cst_accesses();
        }
        self.balance.read() as i64
    }

    /// Takes `need` permits if that overtakes nobody and the queue is neither closed nor paused.
    #[inline]
    pub(crate) fn try_take(&self, need: u32) -> bool {
        if !self.balance.try_take(need as usize) {
            return false;
        }
        // Read after the balance. Otherwise another thread could `close` and then `release` in
        // between, and this call would take a permit that only came free after the close.
        let open = self.gate.read().is_open();
        if !open {
            self.release(need as usize);
        }
        open
    }

    /// Returns permits that were held, or demand that was posted and never queued.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn release(&self, permits: usize) {
        if self.balance.give_back(permits).was_owed() && !self.rules.refuses_all_demand() {
            self.submit();
        }
    }

    /// Returns permits that were granted and never collected.
    fn forgo(&self, request: Request<R::Mark>) {
        self.rules.forgoing(request);
        // `forgoing` may change whom the rules choose, so they get a pass whatever the balance was.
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
    #[inline]
    fn admit(&self, node: Loose<R::Mark>) {
        if Self::SKIPS_ROUNDS {
            self.park(node);
        } else if Self::HAS_SHORTCUTS {
            Pass::enlist(self, node);
        } else {
            self.submit_with(Some(node));
        }
    }

    /// Mostly no permit is free, and a pass would only list a new node. So it is *parked*: left in the
    /// unowned inbox, for the next owner to list. Only then is the credit read. A release that came
    /// before the parking shows in that credit, and this thread submits. One that comes after finds the
    /// balance negative, submits, and so finds the node.
    #[inline]
    fn park(&self, node: Loose<R::Mark>) {
        let need = node.need;
        let parked = match node.demand.get() == Demand::Posted {
            true => self.inbox.try_park(node),
            false => Err(node),
        };
        if parked.is_ok() {
            between_seq_cst_accesses();
            if self.needs_no_pass(need) {
                return;
            }
        }
        self.submit_with(parked.err());
    }

    /// Has a pass run that sees all that this thread has written: now, or by the present owner.
    #[inline]
    pub(crate) fn submit(&self) {
        if Self::HAS_SHORTCUTS {
            Pass::hand_over(self);
        } else {
            self.submit_with(None);
        }
    }

    #[inline(never)]
    fn submit_with(&self, node: Option<Loose<R::Mark>>) {
        if let Some(owner) = Owner::or_submit(self, node) {
            Pass::run(owner, None);
        }
    }
}
