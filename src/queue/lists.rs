//! What the owner does: ordinary sequential code that lists, refuses and grants.

use core::{mem, ptr::NonNull, task::Waker};

use super::{
    Capacity, Priority, Queue, Rules,
    cancel_request::CancelRequests,
    gate::Reading,
    inbox::Arrivals,
    list::List,
    node::{Decision, Demand, Loose, Node},
    reminders::Reminders,
    wakers::Wakers,
};
use crate::sync::{Maybe, Ordering};

const LISTS: usize = Priority::URGENT_FIRST.len() + 1;

pub(super) struct Lists<R: Rules> {
    /// By priority. Waiters whom the rules have refused are at the front.
    by_priority: [List<R::Mark>; 3],
    standby: Maybe<R::Standby, List<R::Mark>>,
    reminders: Reminders<R>,
    /// What the listed waiters have subtracted from the balance.
    posted: i64,
    /// How many of the deferred waiters that the gate counts are listed.
    deferred: usize,
    state: R::State,
}

/// Whether a round did all that could be done.
#[derive(PartialEq)]
pub(super) enum Progress {
    Done,
    /// Another round is needed once the wakers have been woken.
    Unfinished,
}

impl<R: Rules> Lists<R> {
    pub(super) const fn new(state: R::State, standby: Maybe<R::Standby, List<R::Mark>>) -> Self {
        Self {
            by_priority: [const { List::new() }; 3],
            standby,
            reminders: Reminders::new(),
            posted: 0,
            deferred: 0,
            state,
        }
    }

    #[inline]
    fn list(&mut self, priority: Priority) -> &mut List<R::Mark> {
        &mut self.by_priority[priority as usize]
    }

    /// The one list that `node` is ever in.
    #[inline]
    fn list_of(&mut self, node: &Node<R::Mark>) -> &mut List<R::Mark> {
        match self.standby.get_mut() {
            Some(standby) if node.demand.get() == Demand::None => standby,
            _ => &mut self.by_priority[node.priority as usize],
        }
    }

    /// The lists of `Priority::URGENT_FIRST`, and then that of those who stand by.
    #[inline]
    fn nth_list(&mut self, index: usize) -> Option<&mut List<R::Mark>> {
        match Priority::URGENT_FIRST.get(index) {
            Some(&priority) => Some(self.list(priority)),
            None => self.standby.get_mut(),
        }
    }

    #[inline]
    pub(super) fn round(
        &mut self,
        queue: &Queue<R>,
        mut arrivals: Arrivals<R::Mark>,
        served: &mut CancelRequests<R::Mark>,
        wakers: &mut Wakers,
    ) -> Progress {
        // The balance is read after `arrivals` were taken from the inbox. An older reading could lack
        // their demand, which `enlist` adds to `posted`, and the credit would be too high. The gate and
        // the rules are read after the balance: if a thread closes, pauses or clears and then releases
        // a permit, a round that sees the permit also sees why it must not be granted.
        let balance = queue.read_as_owner();
        let gate = queue.gate.read();
        self.refresh(queue);
        while let Some(node) = arrivals.next_node() {
            self.enlist(queue, node);
        }
        // A cancel or a refusal below adds to the balance what it takes from `posted`, so this stays true.
        let credit = balance + self.posted;
        // If the gate counts a deferred waiter that is not yet listed, nothing in the balance keeps
        // permits for it, and a grant now could overtake it. Its own submit will bring another round.
        let may_grant = gate.is_open() || !gate.is_paused() && gate.deferred() == self.deferred;

        // SAFETY: a request is submitted after its node, so by now a queued node is in a list.
        let unlink = |node: &Node<R::Mark>| unsafe { self.cancel(queue, node) };
        arrivals.cancels.serve(served, unlink);
        let mut progress = self.refuse(queue, gate.is_closed(), wakers);
        if progress == Progress::Done && may_grant {
            progress = self.grant(queue, credit, gate, wakers);
        }
        if progress == Progress::Done && queue.rules.owes_reminders() {
            progress = self.reminders.send(&queue.rules, &self.by_priority, wakers);
        }
        self.publish_posted(queue);
        progress
    }

    /// Reads the rules afresh, and returns whether that may have refused a listed waiter.
    #[inline(always)]
    fn refresh(&mut self, queue: &Queue<R>) -> bool {
        let has_waiter = Self::has_waiter(&self.by_priority);
        let is_stale = queue.rules.refresh(&mut self.state, has_waiter);
        if is_stale {
            self.judge_all(queue);
        }
        is_stale
    }

    #[inline]
    fn publish_posted(&self, queue: &Queue<R>) {
        let posted = usize::try_from(self.posted as u64).unwrap_or(usize::MAX);
        // Relaxed: giving up the inbox publishes it.
        queue.posted.store(posted, Ordering::Relaxed);
    }

    /// The commonest round after a release: the credit is just what the next waiter needs. On
    /// `None` a `round` must follow.
    #[inline]
    pub(super) fn grant_exactly_one(&mut self, queue: &Queue<R>) -> Option<Waker> {
        // The balance, then the gate, then the rules: `round` says why. With the gate open, nobody is
        // deferred, and nobody has to be refused because the queue has closed.
        let credit = queue.read_as_owner() + self.posted;
        if credit <= 0 || !queue.gate.read().is_open() || self.refresh(queue) {
            return None;
        }
        // A pass that ran out of room for wakers may have left refused waiters for its next round.
        let takes_it_all = |next: &Node<R::Mark>| {
            i64::from(next.need) == credit && !R::is_refusal(next.mark.get())
        };
        let priority = self.next_priority(queue)?;
        let node = self.list(priority).pop_front_if(takes_it_all)?;
        self.posted -= credit;
        self.publish_posted(queue);
        let mark = queue.rules.granting(&mut self.state, node.request());
        node.mark.set(mark);
        self.note_leaving(queue, &node);
        Some(node.settle(Decision::Granted))
    }

    /// The commonest round for a new waiter, which only lists it. Returns whether that was all. If
    /// not, a `round` must follow.
    #[inline]
    pub(super) fn enlist_without_round(&mut self, queue: &Queue<R>, node: Loose<R::Mark>) -> bool {
        // The balance, then the gate, then the rules: `round` says why.
        let balance = queue.read_as_owner();
        let gate = queue.gate.read();
        let is_stale = self.refresh(queue);
        let is_accepted = self.enlist(queue, node);
        self.publish_posted(queue);
        let has_news = is_stale || queue.rules.owes_reminders();
        balance + self.posted <= 0 && gate.is_open() && is_accepted && !has_news
    }

    #[inline]
    fn next_priority(&self, queue: &Queue<R>) -> Option<Priority> {
        let has_waiter = Self::has_waiter(&self.by_priority);
        queue.rules.choose(&self.state, has_waiter)
    }

    /// It borrows the lists alone, so that the rules can change their state meanwhile.
    #[inline]
    fn has_waiter(by_priority: &[List<R::Mark>; 3]) -> impl Fn(Priority) -> bool {
        |priority| by_priority[priority as usize].front().is_some()
    }

    /// Returns whether the rules accept the waiter.
    #[inline]
    fn enlist(&mut self, queue: &Queue<R>, node: Loose<R::Mark>) -> bool {
        match node.demand.get() {
            Demand::Posted => self.posted += i64::from(node.need),
            Demand::None => {}
            Demand::Deferred | Demand::PostedLate => self.deferred += 1,
        }
        self.place(queue, node)
    }

    /// `enlist` for the parked node, whose demand is always posted.
    #[inline]
    pub(super) fn enlist_parked(&mut self, queue: &Queue<R>, node: Loose<R::Mark>) {
        self.posted += i64::from(node.need);
        self.place(queue, node);
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    fn place(&mut self, queue: &Queue<R>, node: Loose<R::Mark>) -> bool {
        let mark = queue.rules.judge(&mut self.state, node.request());
        let list = self.list_of(&node);
        if R::is_refusal(mark) {
            node.mark.set(mark);
            list.push_front(node);
        } else if R::is_returning(mark) {
            let stays_ahead = |other| R::is_refusal(other) || R::precedes(other, mark);
            list.insert_after_leading(node, |other| stays_ahead(other.mark.get()));
        } else {
            list.push_back(node);
        }
        !R::is_refusal(mark)
    }

    #[cold]
    fn judge_all(&mut self, queue: &Queue<R>) {
        for index in 0..LISTS {
            let Some(list) = self.nth_list(index) else {
                break;
            };
            let mut unjudged = mem::replace(list, List::new());
            while let Some(node) = unjudged.pop_front() {
                self.place(queue, node);
            }
        }
    }

    #[inline]
    fn refuse(&mut self, queue: &Queue<R>, closed: bool, wakers: &mut Wakers) -> Progress {
        let is_refused = |node: &Node<R::Mark>| closed || R::is_refusal(node.mark.get());
        for index in 0..LISTS {
            while let Some(node) = self
                .nth_list(index)
                .and_then(|list| list.pop_front_if(is_refused))
            {
                if wakers.is_full() {
                    self.list_of(&node).push_front(node);
                    return Progress::Unfinished;
                }
                self.leave_empty_handed(queue, &node);
                wakers.push(node.settle(Decision::Refused));
            }
        }
        Progress::Done
    }

    /// Credit stays in common until it covers a whole need, so a more urgent arrival can use it.
    #[inline]
    fn grant(
        &mut self,
        queue: &Queue<R>,
        mut credit: i64,
        gate: Reading,
        wakers: &mut Wakers,
    ) -> Progress {
        loop {
            // The usual way out. With the gate open there is no deferred demand to see to.
            if credit <= 0 && gate.is_open() {
                return Progress::Done;
            }
            let Some(priority) = self.next_priority(queue) else {
                return Progress::Done;
            };
            let next = self.by_priority[priority as usize].front();
            let covered = next.is_some_and(|next| self.covers(queue, credit, next.need));
            let grantable = |next: &Node<R::Mark>| {
                covered && next.demand.get() != Demand::Deferred && !wakers.is_full()
            };
            let Some(node) = self.list(priority).pop_front_if(grantable) else {
                return self.stop_at(queue, priority, credit, covered);
            };
            credit -= i64::from(node.need);
            let mark = queue.rules.granting(&mut self.state, node.request());
            node.mark.set(mark);
            self.leave(queue, &node);
            wakers.push(node.settle(Decision::Granted));
        }
    }

    #[inline]
    fn covers(&self, queue: &Queue<R>, credit: i64, need: u32) -> bool {
        // A need above the limit is granted once every permit is free, so the credit is compared with
        // the limit, and `set_limit` may change both meanwhile. Credit from before a shrink could reach
        // the smaller limit, and credit from after a growth the older one, while permits are still
        // held. So the balance is read again, between two readings of the limit that must be equal. If
        // a growth comes between them, it submits, and the next round tries again.
        let total = || queue.rules.total_below(need);
        let is_all_free = |all: Capacity| {
            credit.min(queue.balance.read() as i64 + self.posted) >= all.permits.into()
                && total() == Some(all)
        };
        i64::from(need) <= credit || total().is_some_and(is_all_free)
    }

    /// Decides what follows when the next waiter cannot be granted in this round.
    #[inline]
    fn stop_at(
        &mut self,
        queue: &Queue<R>,
        priority: Priority,
        credit: i64,
        covered: bool,
    ) -> Progress {
        let Some(next) = self.by_priority[priority as usize].front() else {
            return Progress::Done;
        };
        if next.demand.get() != Demand::Deferred {
            return if covered {
                Progress::Unfinished
            } else {
                Progress::Done
            };
        }
        // The next waiter's demand is not in the balance. If the credit covers it, it is posted now and
        // granted in the next round. It is also posted if the balance (`credit - posted`) is not
        // negative, because `release` submits only on a negative balance and would never wake it.
        if (covered || credit >= self.posted) && queue.reduce(next.need as usize).is_ok() {
            next.demand.set(Demand::PostedLate);
            self.posted += i64::from(next.need);
            return Progress::Unfinished;
        }
        Progress::Done
    }

    /// Takes a waiter out of the queue without a decision. Its waker stays in the node.
    ///
    /// # Safety
    ///
    /// `node` is in one of these lists.
    #[inline]
    pub(super) unsafe fn cancel(&mut self, queue: &Queue<R>, node: &Node<R::Mark>) {
        // SAFETY: a listed node is always in `list_of` it.
        let node = unsafe { self.list_of(node).remove(NonNull::from(node)) };
        self.leave_empty_handed(queue, &node);
    }

    /// `cancel`, with the shortcut for the commonest case: a round would then grant and refuse
    /// nobody. Returns whether that is so. If not, a `round` must follow.
    ///
    /// # Safety
    ///
    /// `node` is in one of these lists.
    #[inline]
    pub(super) unsafe fn cancel_without_round(
        &mut self,
        queue: &Queue<R>,
        node: &Node<R::Mark>,
    ) -> bool {
        if !Queue::<R>::SKIPS_ROUNDS || node.demand.get() != Demand::Posted {
            // SAFETY: the caller's promise.
            unsafe { self.cancel(queue, node) };
            return false;
        }
        // SAFETY: a listed node is always in `list_of` it.
        let need = unsafe { self.list_of(node).remove(NonNull::from(node)) }.need;
        self.posted -= i64::from(need);
        self.publish_posted(queue);
        let posted = self.posted;
        // The balance and then the gate: `round` says why. With the gate open, nobody is deferred, and
        // rules that are `IS_PLAIN` have nobody to refuse.
        let credit = queue.balance.withdraw_and_read(need as usize) as i64 + posted;
        credit <= 0 && queue.gate.read().is_open()
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    fn leave_empty_handed(&mut self, queue: &Queue<R>, node: &Node<R::Mark>) {
        if node.demand.get().is_posted() {
            queue.balance.withdraw(node.need as usize);
        }
        self.leave(queue, node);
    }

    #[inline]
    fn leave(&mut self, queue: &Queue<R>, node: &Node<R::Mark>) {
        let demand = node.demand.get();
        if demand.is_posted() {
            self.posted -= i64::from(node.need);
        }
        if demand.was_deferred() {
            self.deferred -= 1;
            queue.gate.remove_deferred();
        }
        self.note_leaving(queue, node);
    }

    #[inline(always)]
    fn note_leaving(&mut self, queue: &Queue<R>, node: &Node<R::Mark>) {
        self.reminders.forget(node);
        queue.rules.leaving(node.request());
    }
}
