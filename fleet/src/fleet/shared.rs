//! The member behind its lock, and the waking of those who wait on it.

use std::{
    mem,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use event_listener::Event;
use parking_lot::Mutex;
use permit_pool::Priority;

use super::shared_roster::SharedRoster;
use crate::{FleetError, link::Notice, member::Member};

/// What the pool, the driver and the user's handles have in common.
pub(super) struct Shared {
    origin: Instant,
    state: Mutex<State>,
    pub(super) wake_driver: Event,
    /// Tells `leave` to look again.
    pub(super) leaving: Event,
    /// If the pool's keys have joined too.
    pub(super) roster: Option<Arc<SharedRoster>>,
}

pub(super) struct State {
    pub(super) member: Member,
    /// When the driver will next look by itself. It is zero while the driver is busy.
    pub(super) alarm: Duration,
    /// For each priority, since each has its own next job.
    listeners: [Listener; 3],
    /// For the jobs that wait for their keys.
    pub(super) on_leave: Option<Waker>,
    /// Why the link is down.
    pub(super) error: Option<FleetError>,
    pub(super) has_driver: bool,
}

#[derive(Default)]
struct Listener {
    waker: Option<Waker>,
    is_prompted: bool,
}

impl Shared {
    pub(super) fn new(member: Member, roster: Option<Arc<SharedRoster>>) -> Self {
        Self {
            origin: Instant::now(),
            state: Mutex::new(State {
                member,
                alarm: Duration::ZERO,
                listeners: Default::default(),
                on_leave: None,
                error: None,
                has_driver: true,
            }),
            wake_driver: Event::new(),
            leaving: Event::new(),
            roster,
        }
    }

    /// The clock is read under the lock, so that no wait for the lock can make a lease seem longer.
    pub(super) fn read<T>(&self, read: impl FnOnce(&State, Duration) -> T) -> T {
        read(&self.state.lock(), self.origin.elapsed())
    }

    /// Wakes the driver if `change` gives it something to do before its alarm, or ends it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let output = change(&mut state, self.origin.elapsed());
        let (due, is_leaving) = (state.member.due(), state.member.is_leaving());
        let is_sooner = due < state.alarm || state.member.has_left();
        state.alarm = state.alarm.min(due);
        drop(state);
        if is_sooner {
            self.wake_driver.notify(1);
        }
        if is_leaving {
            self.leaving.notify(usize::MAX);
        }
        output
    }

    pub(super) fn notice(&self, notice: Notice<'_>) {
        if !matches!(notice, Notice::Key(_)) {
            self.update(|state, _| state.member.notice());
        }
        match (&self.roster, notice) {
            (Some(roster), Notice::Key(name)) => roster.notice(Some(name)),
            (Some(roster), Notice::Lost) => roster.notice(None),
            _ => {}
        }
    }

    /// For a change that may alter the answer to the job that waits.
    pub(super) fn update_and_prompt<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let (output, wakers) = self.update(|state, now| {
            let output = change(state, now);
            state.member.prompted(now);
            let prompt = |listener: &mut Listener| {
                listener.is_prompted = true;
                listener.waker.take()
            };
            (output, state.listeners.each_mut().map(prompt))
        });
        wakers.into_iter().flatten().for_each(Waker::wake);
        output
    }

    /// Ready once for each prompt. Wakers are foreign code, so none is cloned or dropped under the lock.
    pub(super) fn poll_prompt(&self, priority: Priority, waker: &Waker) -> Poll<()> {
        let mut waker = Some(waker.clone());
        let mut state = self.state.lock();
        let listener = &mut state.listeners[priority as usize];
        if mem::take(&mut listener.is_prompted) {
            return Poll::Ready(());
        }
        mem::swap(&mut listener.waker, &mut waker);
        Poll::Pending
    }
}
