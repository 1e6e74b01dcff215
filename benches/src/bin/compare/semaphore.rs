//! The semaphore beside its peers.

use std::{
    hint::black_box,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering},
    },
    thread,
};

use smol::future::yield_now;

use crate::{
    peers::{Gate, Ours, Saa, Tokio, each_gate, poll, ready},
    race::{Track, repeat, time},
};

const PERMITS: usize = 32;
const TASKS: usize = 512;
const TURNS: usize = 400;

pub fn run(track: &mut Track) {
    for (threads, name) in [
        (1, "acquire and release"),
        (2, "acquire and release, two threads"),
    ] {
        track.race(
            name,
            6,
            each_gate!(
                permits_free(threads),
                ("saa", &|| permits_free::<Saa>(threads)),
                ("two bare atomic operations", &|| bare_atomics(threads))
            ),
        );
    }
    track.race("hand-over among 64 waiters", 5, each_gate!(hand_over(64)));
    track.race(
        "queue and cancel behind 1,000",
        5,
        each_gate!(queue_and_cancel(1000)),
    );
    track.race(
        "queue, and cancel the oldest of 1,000",
        5,
        each_gate!(cancel_the_oldest(1000)),
    );
    track.race("512 tasks on tokio", 5, each_gate!(on_tokio()));
    track.race("512 tasks on smol, fair peers", 4, each_gate!(on_smol()));
}

pub fn run_at_scale(track: &mut Track) {
    for waiters in [100, 10_000, 1_000_000] {
        track.race(
            &format!("at scale: {waiters} waiters"),
            0,
            &[
                ("hand-over, permit-pool", &|| hand_over::<Ours>(waiters)),
                ("hand-over, tokio", &|| hand_over::<Tokio>(waiters)),
                ("queue and cancel, permit-pool", &|| {
                    queue_and_cancel::<Ours>(waiters)
                }),
                ("queue and cancel, tokio", &|| {
                    queue_and_cancel::<Tokio>(waiters)
                }),
            ],
        );
    }
}

fn bare_atomics(threads: usize) -> f64 {
    let count = AtomicIsize::new(PERMITS as isize);
    repeat(threads, 2_000_000, |_| {
        let count = black_box(&count);
        assert!(count.fetch_sub(1, Ordering::Acquire) > 0);
        assert!(black_box(count).fetch_add(1, Ordering::Release) >= 0);
    })
}

pub fn permits_free<G: Gate>(threads: usize) -> f64 {
    let gate = G::with_permits(PERMITS);
    repeat(threads, 2_000_000 / threads / threads, |_| {
        let mut acquire = pin!(black_box(&gate).take());
        if poll(acquire.as_mut()).is_pending() {
            poll_until_ready(acquire);
        }
    })
}

/// Some peers answer a lost race with `Pending`.
#[cold]
fn poll_until_ready(mut future: Pin<&mut impl Future>) {
    while poll(future.as_mut()).is_pending() {}
}

fn queue_with<F: Future>(take: impl Fn() -> F, waiters: usize) -> Vec<Pin<Box<F>>> {
    let queue = |_| {
        let mut waiter = Box::pin(take());
        assert!(poll(waiter.as_mut()).is_pending());
        waiter
    };
    (0..waiters).map(queue).collect()
}

/// The holder releases, the first waiter takes the permit, and a new one joins at the back.
fn hand_over<G: Gate>(waiters: usize) -> f64 {
    const HAND_OVERS: usize = 1_000_000;
    let gate = G::with_permits(1);
    let mut held = Some(ready(pin!(gate.take())));
    let mut queue = queue_with(|| gate.take(), waiters);
    time(HAND_OVERS, || {
        for turn in (0..waiters).cycle().take(HAND_OVERS) {
            let waiter = &mut queue[turn];
            drop(held.take());
            held = Some(ready(waiter.as_mut()));
            waiter.set(gate.take());
            assert!(poll(waiter.as_mut()).is_pending());
        }
    })
}

/// The newest waiter is the one that leaves.
fn queue_and_cancel<G: Gate>(waiters: usize) -> f64 {
    let gate = G::with_permits(1);
    let _held = ready(pin!(gate.take()));
    let _queue = queue_with(|| gate.take(), waiters);
    repeat(1, 1_000_000, |_| {
        assert!(poll(pin!(gate.take())).is_pending())
    })
}

/// As when every waiter has the same timeout: the first gives up, and a new one joins at the back.
fn cancel_the_oldest<G: Gate>(waiters: usize) -> f64 {
    const CANCELS: usize = 1_000_000;
    let gate = G::with_permits(1);
    let _held = ready(pin!(gate.take()));
    let mut queue = queue_with(|| gate.take(), waiters);
    time(CANCELS, || {
        for turn in (0..waiters).cycle().take(CANCELS) {
            let waiter = &mut queue[turn];
            waiter.set(gate.take());
            assert!(poll(waiter.as_mut()).is_pending());
        }
    })
}

/// The yield is the same under both runtimes: the task wakes itself.
async fn take_turns<G: Gate>(gate: Arc<G>) {
    for _ in 0..TURNS {
        let _permit = gate.take().await;
        yield_now().await;
    }
}

fn on_tokio<G: Gate>() -> f64 {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .build()
        .unwrap();
    let gate = Arc::new(G::with_permits(PERMITS));
    time(TASKS * TURNS, || {
        let tasks: Vec<_> = (0..TASKS)
            .map(|_| runtime.spawn(take_turns(gate.clone())))
            .collect();
        runtime
            .block_on(futures_util::future::try_join_all(tasks))
            .unwrap();
    })
}

fn on_smol<G: Gate>() -> f64 {
    let executor = smol::Executor::new();
    let gate = Arc::new(G::with_permits(PERMITS));
    let (stop, stopped) = smol::channel::bounded::<()>(1);
    thread::scope(|scope| {
        let _stop = stop;
        for _ in 0..2 {
            scope.spawn(|| smol::future::block_on(executor.run(stopped.recv())));
        }
        time(TASKS * TURNS, || {
            let tasks: Vec<_> = (0..TASKS)
                .map(|_| executor.spawn(take_turns(gate.clone())))
                .collect();
            smol::future::block_on(futures_util::future::join_all(tasks));
        })
    })
}
