//! The [`Roster`] behind its lock, as the pool's scheduler and the driver see it.
//!
//! The locks are taken in this order: the scheduler's, the roster's, the fleet's member's. So the driver
//! prompts the scheduler only after the roster's lock, and the scheduler wakes the driver after its own.

use std::{
    future::poll_fn,
    mem,
    panic::{RefUnwindSafe, UnwindSafe},
    pin::pin,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use event_listener::Event;
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use permit_pool::{
    Meter,
    allowance::{Key, KeyAllowance, KeyAnswer, KeyJob, Prompt, Reading},
};

use super::shared::Shared;
use crate::{
    FleetError,
    member::{Call, Member, Roster},
    names::KeyNames,
    remote::Remote,
    runtime,
    wire::{Kind, Reply, Request},
};

pub(super) struct SharedRoster {
    names: KeyNames,
    origin: Instant,
    state: Mutex<RosterState>,
    pub(super) prompt: OnceLock<Prompt>,
    all_left: Event,
}

struct RosterState {
    roster: Roster,
    /// The driver, and when it will next look by itself.
    waker: Option<Waker>,
    alarm: Duration,
    has_driver: bool,
}

impl RosterState {
    fn has_work(&self) -> bool {
        self.roster.due() < self.alarm || self.roster.has_left()
    }
}

impl SharedRoster {
    pub(super) fn new(names: KeyNames, roster: Roster) -> Self {
        Self {
            names,
            origin: Instant::now(),
            state: Mutex::new(RosterState {
                roster,
                waker: None,
                alarm: Duration::ZERO,
                has_driver: true,
            }),
            prompt: OnceLock::new(),
            all_left: Event::new(),
        }
    }

    /// Wakes nobody. The clock is read under the lock, as for the fleet's own member.
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut Roster, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.origin.elapsed();
        // Or idle keys would never leave. Jobs that wait then ask again by themselves.
        if !state.has_driver {
            while let Some(call) = state.roster.poll(now) {
                state.roster.answered(now, call.index, None);
            }
            state.roster.take_prompts();
        }
        call(&mut state.roster, now)
    }

    /// For all but the scheduler.
    fn update<T>(&self, change: impl FnOnce(&mut Roster, Duration) -> T) -> T {
        let (output, prompts) =
            self.with(|roster, now| (change(roster, now), roster.take_prompts()));
        self.take_waker().into_iter().for_each(Waker::wake);
        if let Some(prompt) = self.prompt.get().filter(|_| !prompts.is_empty()) {
            prompt(&prompts);
        }
        output
    }

    fn take_waker(&self) -> Option<Waker> {
        let mut state = self.state.lock();
        state.has_work().then(|| state.waker.take())?
    }

    /// `None` stands for any key.
    pub(super) fn notice(&self, name: Option<&str>) {
        self.update(|roster, now| match name {
            Some(name) => roster.change(now, name, Member::notice),
            None => roster.notice_all(now),
        });
    }

    pub(super) fn close(&self) {
        self.update(Roster::close);
    }

    /// Ends when every key has left, or there is no driver to see to that.
    pub(super) async fn left(&self) {
        let told = self.all_left.listen();
        let is_over = |state: &RosterState| !state.has_driver || state.roster.has_left();
        if !is_over(&self.state.lock()) {
            told.await;
        }
    }

    /// Ends the driver's work, and returns each key's `last` request.
    pub(super) fn stop(&self, last: fn(&mut Member, Duration) -> Option<Request>) -> Vec<Call> {
        let mut state = self.state.lock();
        state.has_driver = false;
        let calls = state.roster.hand_in(self.origin.elapsed(), last);
        let prompts = state.roster.take_prompts();
        drop(state);
        self.all_left.notify(usize::MAX);
        self.prompt.get().inspect(|prompt| prompt(&prompts));
        calls
    }

    /// The driver's work for the keys. Their calls are out together, on the fleet's one connection.
    pub(super) async fn drive(&self, shared: &Shared, remote: &Remote, timeout: Duration) {
        let mut calls = FuturesUnordered::new();
        let (mut replies, mut last_error) = (Vec::new(), None);
        loop {
            for (_, reply) in &replies {
                log_if_new(reply, &mut last_error, remote);
            }
            let hears_notices = remote.link.is_subscribed();
            if !self.take_replies(mem::take(&mut replies), hears_notices) {
                return;
            }
            let (due, wait) = self.take_calls();
            let Some(wait) = wait else {
                self.all_left.notify(usize::MAX);
                return;
            };
            // So that the first job of an idle process waits for both replies at once.
            let is_first = |it: &&Call| it.request.kind == Kind::Join && it.request.want > 0;
            if let Some(first) = due.iter().find(is_first) {
                shared.update(|state, now| state.member.expect(now, first.request.weight));
            }
            calls.extend(due.into_iter().map(|call| async move {
                let reply = remote.call_at(&call.names, &call.request, timeout).await;
                (call.index, reply)
            }));
            let mut alarm = pin!(runtime::timeout(
                wait,
                poll_fn(|cx| self.poll_work(cx.waker()))
            ));
            poll_fn(|cx| {
                while let Poll::Ready(Some(reply)) = calls.poll_next_unpin(cx) {
                    replies.push(reply);
                }
                match replies.is_empty() {
                    true => alarm.as_mut().poll(cx).map(drop),
                    false => Poll::Ready(()),
                }
            })
            .await;
        }
    }

    /// False once the keys have been handed in, after which no reply is wanted.
    fn take_replies(&self, replies: Vec<(usize, Answered)>, hears_notices: bool) -> bool {
        let mut state = self.state.lock();
        if !state.has_driver {
            return false;
        }
        let (roster, now) = (&mut state.roster, self.origin.elapsed());
        roster.hears_notices = hears_notices;
        for (index, reply) in replies {
            roster.answered(now, index, reply.ok());
        }
        // The driver is awake.
        state.alarm = Duration::ZERO;
        drop(state);
        self.update(|_, _| {});
        true
    }

    /// What to send now, and how long to sleep then, unless the work is over.
    fn take_calls(&self) -> (Vec<Call>, Option<Duration>) {
        let mut state = self.state.lock();
        if !state.has_driver || state.roster.has_left() {
            return (Vec::new(), None);
        }
        let now = self.origin.elapsed();
        let calls = std::iter::from_fn(|| state.roster.poll(now)).collect();
        state.alarm = state.roster.due();
        (calls, Some(state.alarm.saturating_sub(now)))
    }

    /// Wakers are foreign code, so none is cloned or dropped under the lock.
    fn poll_work(&self, waker: &Waker) -> Poll<()> {
        let mut waker = Some(waker.clone());
        let mut state = self.state.lock();
        if state.has_work() {
            return Poll::Ready(());
        }
        mem::swap(&mut state.waker, &mut waker);
        Poll::Pending
    }
}

type Answered = Result<Reply, FleetError>;

/// Not once for each key.
fn log_if_new(reply: &Answered, last: &mut Option<mem::Discriminant<FleetError>>, remote: &Remote) {
    if let Err(error) = reply
        && last.replace(mem::discriminant(error)) != Some(mem::discriminant(error))
    {
        log::warn!("a key of {} has no link: {error}", remote.names.hash());
    }
}

/// The keys as their pool sees them.
pub(super) struct KeyMembership {
    pub(super) roster: Arc<SharedRoster>,
    pub(super) shared: Arc<Shared>,
    pub(super) has_fallback: bool,
}

// No foreign code runs under the roster's lock, so no panic of a user's can leave it half changed.
impl RefUnwindSafe for KeyMembership {}
impl UnwindSafe for KeyMembership {}

impl KeyAllowance for KeyMembership {
    fn name(&self, text: &str) -> Arc<str> {
        self.roster.names.of(text).into()
    }

    fn take(&self, key: Key<'_>, job: KeyJob<'_>, confirm: &mut dyn FnMut() -> bool) -> KeyAnswer {
        let is_in_outage =
            self.has_fallback && (self.shared).read(|it, now| it.member.is_on_fallback(now));
        self.roster.with(|roster, now| {
            roster.is_in_outage = is_in_outage;
            roster.start_if(now, key, job, confirm)
        })
    }

    fn release(&self, name: &str, weight: u32, unused: Option<KeyJob<'_>>) {
        (self.roster).with(|roster, now| roster.end(now, name, weight, unused));
    }

    fn report(&self, name: &str, meter: Meter, reading: Reading) {
        self.roster.with(|roster, now| {
            roster.change(now, name, |it| it.report(now, meter.name(), reading));
        });
    }

    fn set_delay(&self, key: Key<'_>, delay: Option<Duration>) {
        (self.roster).with(|roster, now| roster.set_delay(now, key, delay));
    }

    fn delay_left(&self, name: &str) -> Duration {
        let left = |roster: &mut Roster, now| Some(roster.member(name)?.delay_left(now));
        self.roster.with(left).unwrap_or_default()
    }

    fn token_wait(&self, name: &str, job: KeyJob<'_>) -> Duration {
        (self.roster).with(|roster, now| roster.token_wait(now, name, job))
    }

    fn is_full(&self, name: &str, weight: u32) -> bool {
        (self.roster).with(|roster, now| {
            roster
                .member(name)
                .is_some_and(|it| it.is_full(now, weight))
        })
    }

    fn is_fleet_full(&self, weight: u32) -> bool {
        self.shared.read(|it, now| it.member.is_full(now, weight))
    }

    fn take_waker(&self) -> Option<Waker> {
        self.roster.take_waker()
    }
}
