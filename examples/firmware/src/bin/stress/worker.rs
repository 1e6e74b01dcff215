//! Acquires, cancels and releases at random, and checks the limit at each grant.

use core::{
    future::{pending, poll_fn},
    pin::pin,
};

use embassy_futures::{
    select::{Either, select},
    yield_now,
};
use embassy_time::{Instant, Timer};
use fastrand::Rng;
use permit_pool::Priority;
use portable_atomic::{AtomicU32, Ordering::Relaxed};

use crate::{
    calls::Call,
    subject::{LIMIT, Subject},
};

static AT_WORK: AtomicU32 = AtomicU32::new(0);
static IN_USE: AtomicU32 = AtomicU32::new(0);
static GRANTS: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub enum Pace {
    /// Never idle, so that there is always something to pre-empt.
    Busy,
    /// Goes on when SysTick wakes it, and so in the middle of whatever a busy worker is doing.
    EachTick,
}

impl Pace {
    async fn pause(self) {
        match self {
            Self::Busy => yield_now().await,
            Self::EachTick => Timer::after_ticks(1).await,
        }
    }
}

#[derive(Clone, Copy)]
enum GiveUp {
    AtOnce,
    AfterPause,
    Never,
}

#[embassy_executor::task(pool_size = 5)]
pub async fn worker(subject: Subject, pace: Pace, seed: u64, end: Instant) {
    AT_WORK.fetch_add(1, Relaxed);
    let mut rng = Rng::with_seed(seed);
    while Instant::now() < end {
        let weight = rng.u32(1..=LIMIT as u32);
        let priority = [Priority::Low, Priority::Normal, Priority::High][rng.usize(..3)];
        let give_up = [GiveUp::AtOnce, GiveUp::AfterPause, GiveUp::Never][rng.usize(..3)];
        let acquire = Call::Acquire.during(|| subject.acquire(weight, priority));
        if let Some(permit) = wait(acquire, give_up, pace).await.flatten() {
            enter(weight);
            if rng.bool() {
                pace.pause().await;
            } else if let (Subject::PoolWithRate, Pace::Busy) = (subject, pace) {
                // Tokens come with a tick, so a prompt release would never meet the next one.
                cortex_m::asm::delay(rng.u32(..subject.shortest_period()));
            }
            leave(weight, permit);
        }
        pace.pause().await;
    }
    AT_WORK.fetch_sub(1, Relaxed);
}

async fn wait<F: Future>(acquire: F, give_up: GiveUp, pace: Pace) -> Option<F::Output> {
    // In an `Option`, so that the drop can be marked as a call.
    let mut acquire = pin!(Some(acquire));
    let granted = poll_fn(|cx| {
        let acquire = acquire.as_mut().as_pin_mut().unwrap();
        Call::Acquire.during(|| acquire.poll(cx))
    });
    let patience_lost = async {
        match give_up {
            GiveUp::AtOnce => {}
            GiveUp::AfterPause => pace.pause().await,
            GiveUp::Never => pending().await,
        }
    };
    match select(granted, patience_lost).await {
        Either::First(permit) => Some(permit),
        Either::Second(()) => {
            Call::Cancel.during(|| acquire.set(None));
            None
        }
    }
}

/// Takes a permit and gives it back without waiting, as a plain interrupt handler may.
pub fn barge_in(subject: Subject) {
    if let Some(permit) = subject.try_acquire() {
        enter(1);
        leave(1, permit);
    }
}

fn enter(weight: u32) {
    let in_use = IN_USE.fetch_add(weight, Relaxed) + weight;
    assert!(in_use as usize <= LIMIT, "{in_use} permits are in use");
    GRANTS.fetch_add(1, Relaxed);
}

fn leave(weight: u32, permit: impl Sized) {
    IN_USE.fetch_sub(weight, Relaxed);
    Call::Release.during(|| drop(permit));
}

pub fn any_at_work() -> bool {
    AT_WORK.load(Relaxed) > 0
}

pub fn take_grants() -> u32 {
    GRANTS.swap(0, Relaxed)
}
