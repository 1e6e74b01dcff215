//! How a slot passes on from a client that has stopped reading.
//!
//! A server does not poll a body while its socket is full, so the body can watch no timer. Instead it
//! *parks* its job here whenever it is the server's turn to ask, and takes it back when asked. Two callers
//! end the jobs that have been parked too long, and neither can do the other's part:
//!
//! - A request that finds no slot sweeps, and sets an alarm on the pool's timer for the next job that is due. Only
//!   that follows a paused or manual clock.
//! - The `sweeper` thread sleeps by the real time. Only it serves a `drain`, another layer or another member of a
//!   fleet, who want the slot when no request of this layer does.

use alloc::{
    boxed::Box,
    sync::{Arc, Weak},
    vec::Vec,
};
use core::{mem, panic::AssertUnwindSafe, pin::Pin, task::Context, time::Duration};

use slab::Slab;

use super::{
    bell::{Bell, Listener},
    body::Sending,
    sweeper::{self, Sweep},
};
use crate::{
    clock::{Alarm, Clock, StdClock},
    pool::{IfTimed, PoolClock, PoolHandle},
    sync::Mutex,
};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// `Instant` traps in a browser.
const HAS_STD_TIME: bool = !cfg!(all(target_family = "wasm", target_os = "unknown"));

/// Where a job was parked, and its number, since another may be there once it has been ended.
pub(super) type ParkedId = (usize, u64);

/// No foreign code runs under its lock: clocks are read before, and jobs end after.
pub(super) struct Stalls<P: PoolHandle> {
    pool: P,
    timeout: Duration,
    parked: Mutex<Parked<P>>,
    bell: Arc<Bell>,
    this: AssertUnwindSafe<Weak<dyn Sweep>>,
}

struct Parked<P: PoolHandle> {
    jobs: Slab<ParkedJob<P>>,
    /// No job is due before this, so until then a sweep looks at none.
    next_due: Duration,
    /// While it is 0, waiters set no timer, and listen for the bell.
    tickets: u64,
    has_appointment: bool,
}

struct ParkedJob<P: PoolHandle> {
    sending: Sending<P>,
    number: u64,
    due: Duration,
}

impl<P: PoolHandle> Stalls<P> {
    pub(super) fn new(pool: P, timeout: Duration) -> Arc<Self>
    where
        P: Send + Sync + 'static,
    {
        let has_time = Self::has_clock() || HAS_STD_TIME;
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            pool,
            // With a timeout of 0 a waiter's next look would always be due, and it would spin.
            timeout: if has_time {
                timeout.max(Duration::from_millis(1))
            } else {
                Duration::MAX
            },
            parked: Mutex::new(Parked {
                jobs: Slab::with_capacity(16),
                next_due: Duration::ZERO,
                tickets: 0,
                has_appointment: false,
            }),
            bell: Bell::new(),
            this: AssertUnwindSafe(this.clone()),
        })
    }

    fn has_clock() -> bool {
        IfTimed::<P::Clock, ()>::new(|| ()).get().is_some()
    }

    fn now(&self) -> Duration {
        match Self::has_clock() {
            true => self.pool.pool().now(),
            false => StdClock::new().now(),
        }
    }

    /// Takes the job out of `sending`, and leaves a `ticket` for it.
    #[inline(never)]
    pub(super) fn park(&self, sending: &mut Sending<P>, ticket: &mut Option<ParkedId>) {
        if self.timeout == Duration::MAX {
            return;
        }
        let due = self.now().saturating_add(self.timeout);
        let mut parked = self.parked.lock();
        let number = parked.tickets;
        parked.tickets += 1;
        let job = ParkedJob {
            sending: mem::replace(sending, Sending::new(None)),
            number,
            due,
        };
        *ticket = Some((parked.jobs.insert(job), number));
        let has_appointment = mem::replace(&mut parked.has_appointment, true);
        drop(parked);
        if !has_appointment && HAS_STD_TIME {
            sweeper::call_after(self.timeout, self.this.clone());
        }
        if number == 0 {
            self.bell.ring();
        }
    }

    /// `None` if the job has been ended meanwhile.
    pub(super) fn take_back(&self, (index, number): ParkedId) -> Option<Sending<P>> {
        let jobs = &mut self.parked.lock().jobs;
        (jobs.get(index)?.number == number).then(|| jobs.remove(index).sending)
    }

    /// Ends the jobs that are overdue, and says when the next can be. `None` if none was ever parked.
    pub(super) fn sweep(&self) -> Option<Duration> {
        if self.parked.lock().tickets == 0 {
            return None;
        }
        let now = self.now();
        let mut overdue = Vec::new();
        let mut parked = self.parked.lock();
        if parked.next_due <= now {
            let mut next_due = now.saturating_add(self.timeout);
            parked.jobs.retain(|_, job| {
                match job.due <= now {
                    true => overdue.push(mem::replace(&mut job.sending, Sending::new(None))),
                    false => next_due = next_due.min(job.due),
                }
                job.due > now
            });
            parked.next_due = next_due;
        }
        let next_due = parked.next_due;
        drop(parked);
        drop(overdue);
        Some(next_due)
    }

    /// Has the task woken when a job may be overdue. A slot that the sweep frees wakes its waiter as
    /// any other does.
    pub(super) fn remind(&self, cx: &mut Context<'_>) -> Reminder<P> {
        loop {
            // Before the sweep, so that a first job which is parked after that rings for this waiter.
            let listener = self.bell.listen(cx.waker().clone());
            let Some(due) = self.sweep() else {
                return Reminder::Bell(listener);
            };
            // With no timer to set, it leaves the rest to the sweeper.
            if !Self::has_clock() {
                return Reminder::Bell(listener);
            }
            drop(listener);
            let mut alarm = Box::pin(Alarm::at(due));
            if alarm
                .as_mut()
                .poll(&self.pool.pool().timer(), cx)
                .is_pending()
            {
                return Reminder::Alarm(alarm);
            }
        }
    }
}

impl<P: PoolHandle + Send + Sync> Sweep for Stalls<P> {
    fn keep_appointment(&self) -> Option<Duration> {
        let wait = self.sweep()?.saturating_sub(self.now());
        let mut parked = self.parked.lock();
        parked.has_appointment = !parked.jobs.is_empty();
        // The pool's clock may stand still, or differ on this thread.
        parked
            .has_appointment
            .then(|| wait.clamp(Duration::from_millis(1), self.timeout))
    }
}

/// A waiting request's wake-up, for as long as it is kept.
#[expect(dead_code, reason = "the fields are only kept")]
pub(super) enum Reminder<P: PoolHandle> {
    Bell(Listener),
    Alarm(Pin<Box<Alarm<<P::Clock as PoolClock>::Sleep>>>),
}
