//! Each `flash-*` program uses one limiter in the same way. What it weighs beyond `flash-baseline`
//! is that limiter's code.

#![no_std]

pub mod jobs;
pub mod logged;

use core::{
    hint::black_box,
    pin::pin,
    task::{Context, Waker},
};

use cortex_m as _;
use embassy_sync::{blocking_mutex::raw::CriticalSectionRawMutex, semaphore::FairSemaphore};
use panic_halt as _;

/// Room for `WAITERS` is part of the semaphore. One more is refused.
pub type Embassy<const WAITERS: usize> = FairSemaphore<CriticalSectionRawMutex, WAITERS>;

/// A time driver that is opaque and nearly empty, because a real one's code is not the pool's.
struct Weightless;

impl embassy_time_driver::Driver for Weightless {
    fn now(&self) -> u64 {
        black_box(0)
    }

    fn schedule_wake(&self, at: u64, waker: &Waker) {
        black_box((at, waker));
    }
}

embassy_time_driver::time_driver_impl!(static DRIVER: Weightless = Weightless);

/// Acquires, waits, cancels and releases, as far as the optimiser can tell.
pub fn exercise<F: Future>(acquire: impl Fn() -> F) -> ! {
    let mut cx = Context::from_waker(black_box(Waker::noop()));
    loop {
        let mut future = pin!(acquire());
        while black_box(true) {
            let poll = future.as_mut().poll(&mut cx);
            if black_box(&poll).is_ready() {
                break;
            }
        }
    }
}
