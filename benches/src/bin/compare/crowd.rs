//! Far more threads than cores, so that the owner of the waiter list is often pre-empted.

use std::{
    pin::Pin,
    sync::Barrier,
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use crate::{
    peers::{Gate, Ours, Tokio},
    race::{Track, median},
};

const THREADS: usize = 64;
const WAITERS: usize = 256;
const PERMITS: usize = 32;
const BATCHES: usize = 100;

pub fn run(track: &mut Track) {
    let workload = "64 threads, half cancelled";
    if !track.wants(workload) {
        return;
    }
    let rounds: Vec<_> = (0..track.rounds)
        .map(|_| [crowd::<Ours>(), crowd::<Tokio>()])
        .collect();
    println!(
        "\n{workload:<34}{:>12}{:>12}{:>8}",
        "permit-pool", "tokio", "ratio"
    );
    for (index, (figure, _)) in rounds[0][0].iter().enumerate() {
        let [ours, tokio] =
            [0, 1].map(|gate| median(rounds.iter().map(|round| round[gate][index].1)));
        let ratio = median(
            rounds
                .iter()
                .map(|[ours, tokio]| ours[index].1 / tokio[index].1),
        );
        println!("  {figure:<32}{ours:>12.2}{tokio:>12.2}{ratio:>7.2}x");
        if index == 0 {
            track.record(workload, "tokio", ratio);
        }
    }
}

fn crowd<G: Gate>() -> [(&'static str, f64); 6] {
    let (gate, barrier) = (G::with_permits(PERMITS), Barrier::new(THREADS + 1));
    let (elapsed, mut drops) = thread::scope(|scope| {
        let member = || {
            barrier.wait();
            smol::future::block_on(queue_in_batches(&gate))
        };
        let members: Vec<_> = (0..THREADS).map(|_| scope.spawn(member)).collect();
        let start = Instant::now();
        barrier.wait();
        let drops: Vec<_> = members
            .into_iter()
            .map(|member| member.join().unwrap())
            .collect();
        (start.elapsed(), drops.concat())
    });
    drops.sort();
    let micros = |part: f64| drops[((drops.len() - 1) as f64 * part) as usize].as_secs_f64() * 1e6;
    let grants = THREADS * WAITERS * BATCHES - drops.len();
    [
        (
            "million grants a second",
            grants as f64 / elapsed.as_secs_f64() / 1e6,
        ),
        ("drop, p50, µs", micros(0.5)),
        ("drop, p99, µs", micros(0.99)),
        ("drop, p99.9, µs", micros(0.999)),
        ("drop, p99.99, µs", micros(0.9999)),
        ("drop, longest, µs", micros(1.0)),
    ]
}

/// Queues a batch, drops every other waiter, and lets the rest take and release a permit in turn.
/// Returns how long each drop took.
async fn queue_in_batches<G: Gate>(gate: &G) -> Vec<Duration> {
    let waker = std::future::poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let mut batch: Vec<_> = (0..WAITERS).map(|_| Box::pin(None)).collect();
    let mut drops = Vec::with_capacity(WAITERS * BATCHES);
    for _ in 0..BATCHES {
        // Some wait even on an idle machine, because permits are held until the batch is queued.
        let mut held = Vec::new();
        for place in &mut batch {
            place.set(Some(gate.take()));
            let waiter: Pin<&mut _> = place.as_mut().as_pin_mut().unwrap();
            if let Poll::Ready(permit) = waiter.poll(&mut Context::from_waker(&waker)) {
                held.push(permit);
                place.set(None);
            }
        }
        for place in batch.iter_mut().step_by(2).filter(|place| place.is_some()) {
            let start = Instant::now();
            place.set(None);
            drops.push(start.elapsed());
        }
        drop(held);
        for waiter in batch
            .iter_mut()
            .filter_map(|place| place.as_mut().as_pin_mut())
        {
            drop(waiter.await);
        }
    }
    drops
}
