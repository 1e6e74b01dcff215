//! How a slot passes on from a client that has stopped reading.
//!
//! A server does not poll a body while its socket is full, so the body can watch no timer. Instead it
//! *parks* its job here whenever it is the server's turn to ask, and takes it back when asked. A request
//! that finds no slot ends the jobs that have been parked too long, and looks again when the next is due.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::{mem, pin::Pin, task::Context, time::Duration};

use slab::Slab;

use super::{
    bell::{Bell, Listener},
    body::Sending,
};
use crate::{
    clock::{Alarm, Clock, StdClock},
    pool::{IfTimed, PoolClock, PoolHandle},
    sync::Mutex,
};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a job was parked, and its number, since another may be there once it has been ended.
pub(super) type Ticket = (usize, u64);

/// No foreign code runs under its lock: clocks are read before, and jobs end after.
pub(super) struct Stalls<P: PoolHandle> {
    pool: P,
    timeout: Duration,
    parked: Mutex<Parked<P>>,
    bell: Arc<Bell>,
}

struct Parked<P: PoolHandle> {
    jobs: Slab<ParkedJob<P>>,
    /// No job is due before this, so until then a sweep looks at none.
    next_due: Duration,
    /// While it is 0, waiters set no timer, and listen for the bell.
    tickets: u64,
}

struct ParkedJob<P: PoolHandle> {
    sending: Sending<P>,
    number: u64,
    due: Duration,
}

impl<P: PoolHandle> Stalls<P> {
    pub(super) fn new(pool: P, timeout: Duration) -> Self {
        // `StdClock` traps in a browser.
        let has_time =
            Self::has_clock() || !cfg!(all(target_family = "wasm", target_os = "unknown"));
        Self {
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
            }),
            bell: Bell::new(),
        }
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
    pub(super) fn park(&self, sending: &mut Sending<P>, ticket: &mut Option<Ticket>) {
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
        drop(parked);
        if number == 0 {
            self.bell.ring();
        }
    }

    /// `None` if the job has been ended meanwhile.
    pub(super) fn take_back(&self, (index, number): Ticket) -> Option<Sending<P>> {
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
            if !Self::has_clock() {
                self.bell.ring_after(due.saturating_sub(self.now()));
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

/// A waiting request's wake-up, for as long as it is kept.
#[expect(dead_code, reason = "the fields are only kept")]
pub(super) enum Reminder<P: PoolHandle> {
    Bell(Listener),
    Alarm(Pin<Box<Alarm<<P::Clock as PoolClock>::Sleep>>>),
}
