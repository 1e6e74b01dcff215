//! One thread for the whole process, which ends stalled jobs that no request comes to end.
//!
//! Those who want the slot may be another layer's requests, a `drain`, or another member of a fleet. The
//! crate spawns no task, so only a thread can act for them. It lives while it has an appointment.

use alloc::{collections::BTreeMap, sync::Weak};
use core::{panic::AssertUnwindSafe, time::Duration};
use std::{
    panic::catch_unwind,
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::Instant,
};

pub(super) trait Sweep: Send + Sync {
    /// Returns how long until the next call, if there is to be one.
    fn keep_appointment(&self) -> Option<Duration>;
}

struct Schedule {
    /// By time, and then by number.
    appointments: BTreeMap<(Instant, u64), Weak<dyn Sweep>>,
    made: u64,
    has_thread: bool,
}

static SCHEDULE: Mutex<Schedule> = Mutex::new(Schedule {
    appointments: BTreeMap::new(),
    made: 0,
    has_thread: false,
});
static SOONER: Condvar = Condvar::new();

pub(super) fn call_after(wait: Duration, sweep: Weak<dyn Sweep>) {
    let Some(at) = Instant::now().checked_add(wait) else {
        return;
    };
    let mut schedule = SCHEDULE.lock().unwrap_or_else(PoisonError::into_inner);
    schedule.made += 1;
    let place = (at, schedule.made);
    schedule.appointments.insert(place, sweep);
    if !schedule.has_thread {
        // If there can be none, requests still sweep, and the next appointment tries again.
        let thread = thread::Builder::new().name("permit-pool-stalls".into());
        schedule.has_thread = thread.spawn(run).is_ok();
    } else if schedule.appointments.keys().next() == Some(&place) {
        SOONER.notify_one();
    }
}

fn run() {
    while let Some(sweep) = next_due() {
        // A waker or a clock that panics must not end the thread, which serves other pools too.
        let call = AssertUnwindSafe(|| sweep.upgrade()?.keep_appointment());
        if let Some(wait) = catch_unwind(call).unwrap_or(Some(Duration::from_secs(1))) {
            call_after(wait, sweep);
        }
    }
}

fn next_due() -> Option<Weak<dyn Sweep>> {
    let mut schedule = SCHEDULE.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        let Some(first) = schedule.appointments.first_entry() else {
            schedule.has_thread = false;
            return None;
        };
        let Some(wait) = first.key().0.checked_duration_since(Instant::now()) else {
            return Some(first.remove());
        };
        let woken = SOONER.wait_timeout(schedule, wait);
        schedule = woken.unwrap_or_else(PoisonError::into_inner).0;
    }
}
