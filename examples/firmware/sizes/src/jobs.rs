//! Jobs of distinct types on one semaphore, each polled through a pointer, as an executor would.

use core::{
    future::poll_fn,
    hint::black_box,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use permit_pool::Semaphore;

static GATE: Semaphore = Semaphore::new(2);

/// Each `TYPE` is compiled apart. Its job holds a permit across a wait of its own.
pub fn run<const TYPE: u8>() {
    poll(pin!(async {
        let _permit = black_box(&GATE).acquire().await;
        poll_fn(|_| work(TYPE)).await;
    }));
}

/// The same job with no semaphore: what its own state machine, vtable and call weigh.
pub fn run_bare<const TYPE: u8>() {
    poll(pin!(async {
        poll_fn(|_| work(TYPE)).await;
    }));
}

#[inline(never)]
fn work(kind: u8) -> Poll<()> {
    black_box(kind);
    black_box(Poll::Ready(()))
}

#[inline(never)]
fn poll(mut job: Pin<&mut dyn Future<Output = ()>>) {
    let mut cx = Context::from_waker(black_box(Waker::noop()));
    while black_box(job.as_mut()).poll(&mut cx).is_pending() && black_box(true) {}
}
