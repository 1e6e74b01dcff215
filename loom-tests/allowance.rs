//! The seam for a fleet.

use std::{
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use permit_pool::{
    Meter, Pool, PoolError, Priority,
    allowance::{self, Allowance, Answer, Backlog, JobCosts, Reading, WatchId},
    clock::ManualClock,
};

use crate::support::{model, spawn};

/// Lets every job in, and counts the slots that are held. The atomic is std's, because a `OnceLock`
/// publishes it, whose ordering loom cannot see.
struct Open(std::sync::atomic::AtomicU32);

impl Allowance for Open {
    fn take(&self, weight: u32, _: &JobCosts, _: Backlog) -> Answer {
        self.0
            .fetch_add(weight, std::sync::atomic::Ordering::Relaxed);
        Answer::Now
    }

    fn release(&self, weight: u32, _: Option<WatchId>) {
        let held = self
            .0
            .fetch_sub(weight, std::sync::atomic::Ordering::Relaxed);
        assert_eq!(held, weight, "a job gave back what it never took");
    }

    fn refund(&self, _: &JobCosts) {}

    fn index_of(&self, _: Meter) -> Option<usize> {
        None
    }

    fn check(&self, _: u32, _: &JobCosts) -> Result<(), PoolError> {
        Ok(())
    }

    fn poll_change(&self, _: Priority, _: &Waker) -> Poll<()> {
        Poll::Pending
    }

    fn wake_on_leave(&self, _: Waker) {}

    fn report(&self, _: Meter, _: Reading) {}

    fn pause_for(&self, _: Duration) -> bool {
        false
    }

    fn end_delay(&self) {}

    fn token_wait(&self, _: &JobCosts) -> Duration {
        Duration::ZERO
    }

    fn poll_revoked(&self, _: &mut Option<WatchId>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    fn delay_left(&self) -> Duration {
        Duration::ZERO
    }
}

#[test]
fn a_job_against_joining_a_fleet() {
    model(3, || {
        let pool = Rc::new(Pool::builder(1).clock(ManualClock::new()).build());
        let joining = spawn(&pool, |pool| allowance::set(pool, Open(0.into())));
        drop(pool.try_reserve().unwrap());
        assert!(joining.join().unwrap());
        assert!(!allowance::set(&pool, Open(0.into())));
    });
}
