//! A line's waiters, in a list for each priority. It is sequential, is handed the time, and only moves wakers.
//!
//! The head is *overdue* if it has not been polled for `GRACE` after it was woken or its alarm was due.
//! Whoever notices that gives it `GRACE` more, so that a stalled executor or a clock that has jumped
//! reorders nobody. Then it is *passed*: taken off the list, and its cost off the demand. So is each
//! later head that has not been polled since before the notice, though it should have been. A waiter
//! that was passed returns to its old position when it is polled.
//!
//! Whoever is passed has been woken, or has an alarm that is due, or is in a poll and will hear of it
//! from `sleep`. So to pass a waiter loses no wake-up.
//!
//! After a long wait a waiter's backstop is far off, so each of a crowd would take 200 ms to pass. So when
//! two heads in a row have been passed, a *roll call* wakes everybody. A waiter returns behind at most 128
//! others, so that a crowd returns in linear time. A kept waiter may also head its key's line when it was
//! the overall line that woke it. Whoever watches the key's line wakes such a head, at most once in 100 ms.

use core::{mem, pin::Pin, task::Waker, time::Duration};

use pin_list::{NodeData, PinList, id::Unchecked};

use crate::{clock::GRACE, queue::Priority};

/// Bare metal passes nobody, to save flash.
pub(super) const PASSES_OVERDUE: bool = cfg!(not(target_os = "none"));

/// A waiter that returns goes behind at most this many older ones, so that a crowd returns in linear time.
const MOST_STEPS_TO_RETURN: usize = 128;

type ListTypes =
    dyn pin_list::Types<Id = Unchecked, Protected = Name, Removed = Name, Unprotected = Priority>;

/// Where a waiter's `Name` is stored, inside its future.
pub(super) type RollNode = pin_list::Node<ListTypes>;

/// What the roll knows of one waiter.
pub(super) struct Name {
    /// Zero only for the bookmark of a roll call: a request for no tokens never waits.
    cost: u32,
    /// Rises with each arrival.
    ticket: u64,
    /// `None` once it has been woken.
    waker: Option<Waker>,
    /// When it was woken or last polled, or else the time of its alarm.
    expected_at: Duration,
    /// When it was last polled, if it has this bucket's tokens and stands in the overall line.
    in_overall_line: Option<Duration>,
}

impl Name {
    #[must_use]
    fn wake(&mut self, now: Duration) -> Option<Waker> {
        if PASSES_OVERDUE {
            self.expected_at = self.expected_at.min(now);
        }
        self.waker.take()
    }
}

pub(super) struct Roll {
    /// By priority. The head is the first of the most urgent list that has anybody.
    lists: [PinList<ListTypes>; 3],
    /// The sum of the listed costs. Overflowing it would take 2^32 waiters.
    pub(super) demand: u64,
    /// For the caller to wake once it has unlocked. No method sets it twice.
    pub(super) woken: Option<Waker>,
    next_ticket: u64,
    /// The latest time that any caller has brought.
    now: Duration,
    /// When a head was found overdue. It outlasts the turns of more urgent waiters, or a stream of them
    /// would keep that head from being passed.
    notice: Option<Duration>,
    /// `noticed_at` of the last head that was passed. Whoever was expected before then is passed too.
    passed_before: Duration,
    /// Whether a head has been passed, and no head has been polled since.
    has_passed: bool,
}

impl Roll {
    pub(super) const fn new() -> Self {
        Self {
            lists: [Self::new_list(), Self::new_list(), Self::new_list()],
            demand: 0,
            woken: None,
            next_ticket: 0,
            now: Duration::ZERO,
            notice: None,
            passed_before: Duration::ZERO,
            has_passed: false,
        }
    }

    const fn new_list() -> PinList<ListTypes> {
        // SAFETY: a node must never meet another list than the one that it joined. Each is a private
        // field of a `LineNode`, which gives it only to the roll of the one line that it borrows. There it
        // joins the list of a priority that it then carries, and is shown to no other.
        #[allow(unsafe_code)]
        PinList::new(unsafe { Unchecked::new() })
    }

    /// The index of the head's list. With no head, that is an empty one.
    fn leading(&self) -> usize {
        let has_waiters = |list: &PinList<ListTypes>| !list.is_empty();
        self.lists.iter().rposition(has_waiters).unwrap_or(0)
    }

    fn head(&self) -> Option<&Name> {
        self.lists[self.leading()].cursor_front().protected()
    }

    fn is_head(&self, node: &RollNode) -> bool {
        let cursor = node.initialized().and_then(|node| {
            let list = *node.unprotected() as usize;
            node.cursor(&self.lists[list])
                .filter(|_| list == self.leading())
        });
        cursor.is_some_and(|mut cursor| {
            cursor.move_previous();
            cursor.protected().is_none()
        })
    }

    /// `None` unless it is listed.
    fn name(&mut self, node: &RollNode) -> Option<&mut Name> {
        let node = node.initialized()?;
        node.protected_mut(&mut self.lists[*node.unprotected() as usize])
    }

    /// A waiter is being polled. Lists it if it is new or was passed, and swaps its waker with `waker`.
    /// Returns whether it is the head.
    pub(super) fn attend(
        &mut self,
        mut node: Pin<&mut RollNode>,
        cost: u32,
        priority: Priority,
        now: Duration,
        waker: &mut Option<Waker>,
    ) -> bool {
        match node.as_mut().initialized_mut() {
            None => {
                let name = self.new_name(cost, self.next_ticket);
                if PASSES_OVERDUE && priority as usize > self.leading() {
                    // The head is one no longer. It must set a backstop.
                    self.wake_head();
                }
                self.lists[priority as usize].push_back(node.as_mut(), name, priority);
                self.demand += u64::from(cost);
                self.next_ticket += 1;
            }
            Some(known) if PASSES_OVERDUE => {
                let list = &self.lists[*known.unprotected() as usize];
                if let Ok((name, priority)) = known.take_removed(list) {
                    self.put_back(node.as_mut(), name, priority);
                }
            }
            Some(_) => {}
        }
        let is_head = self.is_head(&node);
        if let Some(name) = self.name(&node) {
            mem::swap(&mut name.waker, waker);
        }
        if PASSES_OVERDUE {
            self.now = self.now.max(now);
            self.expect(&node, now, None);
        }
        is_head
    }

    fn new_name(&self, cost: u32, ticket: u64) -> Name {
        Name {
            cost,
            ticket,
            waker: None,
            expected_at: self.now,
            in_overall_line: None,
        }
    }

    fn put_back(&mut self, node: Pin<&mut RollNode>, name: Name, priority: Priority) {
        self.demand += u64::from(name.cost);
        let is_older = |other: &Name| other.ticket < name.ticket;
        let (own, leading) = (priority as usize, self.leading());
        if own > leading || own == leading && !self.head().is_some_and(is_older) {
            // The head is one no longer. It must set a backstop, and leave the overall line.
            self.wake_head();
        }
        let list = &mut self.lists[own];
        if list.cursor_back().protected().is_some_and(is_older) {
            list.push_back(node, name, priority);
            return;
        }
        let mut cursor = list.cursor_front_mut();
        for _ in 0..MOST_STEPS_TO_RETURN {
            if !cursor.protected().is_some_and(is_older) {
                break;
            }
            cursor.move_next();
        }
        cursor.insert_before(node, name, priority);
    }

    /// A waiter ends its poll, and sets its alarm for `until`. Returns false if it has been woken or
    /// passed since `attend`.
    pub(super) fn sleep(
        &mut self,
        node: &RollNode,
        until: Duration,
        is_in_overall_line: bool,
    ) -> bool {
        let may_sleep = self.name(node).is_some_and(|name| name.waker.is_some());
        if may_sleep {
            self.expect(node, until, is_in_overall_line.then_some(self.now));
        }
        may_sleep
    }

    fn expect(&mut self, node: &RollNode, at: Duration, in_overall_line: Option<Duration>) {
        // Never before `self.now`, or a clock that stepped back would put it before `passed_before`.
        let at = at.max(self.now);
        if self.is_head(node) {
            self.has_passed = false;
            if self.noticed_at().is_some() {
                self.notice = None;
            }
        }
        if let Some(name) = self.name(node) {
            (name.expected_at, name.in_overall_line) = (at, in_overall_line);
        }
    }

    /// Returns the waiter's waker, to be dropped once the caller has unlocked.
    pub(super) fn leave(&mut self, node: Pin<&mut RollNode>) -> Option<Waker> {
        let was_head = self.is_head(&node);
        let node = node.initialized_mut()?;
        let list = &mut self.lists[*node.unprotected() as usize];
        match node.reset(list).0 {
            NodeData::Removed(name) => name.waker,
            NodeData::Linked(name) => {
                self.demand -= u64::from(name.cost);
                if was_head {
                    self.start_next_turn();
                }
                name.waker
            }
        }
    }

    fn start_next_turn(&mut self) {
        if PASSES_OVERDUE {
            let passed_before = self.passed_before;
            while let Some(head) = self.head().filter(|head| head.expected_at < passed_before) {
                self.demand -= u64::from(head.cost);
                let mut cursor = self.lists[self.leading()].cursor_front_mut();
                cursor.remove_current_with(|name| name);
            }
        }
        self.wake_head();
    }

    pub(super) fn wake_head(&mut self) {
        let mut cursor = self.lists[self.leading()].cursor_front_mut();
        if let Some(head) = cursor.protected_mut() {
            self.woken = head.wake(self.now);
        }
    }

    pub(super) fn head_expected_at(&self) -> Option<Duration> {
        Some(self.head()?.expected_at)
    }

    /// The time of the notice, if the present head was overdue then.
    pub(super) fn noticed_at(&self) -> Option<Duration> {
        self.notice.filter(|&at| self.is_head_overdue(at))
    }

    fn is_head_overdue(&self, at: Duration) -> bool {
        self.head_expected_at()
            .is_some_and(|expected_at| expected_at.saturating_add(GRACE) <= at)
    }

    /// The head's cost if it stands in the overall line, and else zero.
    #[cfg(feature = "std")]
    pub(super) fn cost_in_overall_line(&self) -> u32 {
        let head = self.head().filter(|head| head.in_overall_line.is_some());
        head.map_or(0, |head| head.cost)
    }

    /// From when `watch` has something to do, if the head is not polled first.
    pub(super) fn watch_at(&self) -> Option<Duration> {
        let head = self.head()?;
        let quiet_since = match head.in_overall_line {
            Some(polled_at) if head.waker.is_some() => polled_at,
            _ => head.expected_at,
        };
        self.noticed_at().unwrap_or(quiet_since).checked_add(GRACE)
    }

    /// Notices an overdue head, or passes one that was noticed. Returns whether to call the roll.
    ///
    /// A kept waiter whose backstop is far off looks live, and takes twice `GRACE` to pass once it is
    /// the head. Two of those in a row may be the start of a crowd, and waking all shows up the rest.
    pub(super) fn watch(&mut self, now: Duration) -> bool {
        self.now = self.now.max(now);
        if self.watch_at().is_none_or(|at| now < at) {
            return false;
        }
        if let Some(noticed_at) = self.noticed_at() {
            (self.passed_before, self.notice) = (noticed_at, None);
            self.start_next_turn();
            return mem::replace(&mut self.has_passed, true);
        }
        if self.is_head_overdue(now) {
            self.notice = Some(now);
        } else {
            // It stands in the overall line, which may have woken it without this roll's knowledge.
            self.wake_head();
        }
        false
    }

    pub(super) fn next_ticket(&self) -> u64 {
        self.next_ticket
    }

    /// One step of a roll call, which wakes everybody of `priority` whose ticket is below `end`. Wakes
    /// the waiter behind `bookmark`, or to begin with the first, and moves the bookmark behind that one.
    /// Returns whether to go on.
    pub(super) fn call_next(
        &mut self,
        mut bookmark: Pin<&mut RollNode>,
        priority: Priority,
        end: u64,
    ) -> bool {
        let mut name = self.new_name(0, 0);
        let mut cursor = match bookmark.as_mut().initialized_mut() {
            None => self.lists[priority as usize].cursor_front_mut(),
            Some(bookmark) => {
                let own = *bookmark.unprotected() as usize;
                let Some(mut cursor) = bookmark.cursor_mut(&mut self.lists[own]) else {
                    return false;
                };
                cursor.remove_current_with(|name| name);
                drop(bookmark.take_removed(cursor.list()));
                if cursor.list().is_empty() {
                    // The bookmark may have been the head, in front of a less urgent waiter.
                    self.wake_head();
                    return false;
                }
                cursor
            }
        };
        let Some(next) = cursor.protected_mut() else {
            return false;
        };
        // Even if the call ends here: the bookmark may have been first, and then this is the head now.
        self.woken = next.wake(self.now);
        // Another call's bookmark is left to do the rest, or the two could leapfrog for ever.
        if next.ticket >= end || next.cost == 0 {
            return false;
        }
        name.ticket = next.ticket;
        cursor.insert_after(bookmark, name, priority);
        true
    }
}
