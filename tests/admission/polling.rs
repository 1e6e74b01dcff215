//! Executors' budgets and coarse timers.

use std::{
    cell::{Cell, RefCell},
    future::ready,
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream,
};
use permit_pool::{
    Job, PerKey, Pool, Quota,
    clock::{Clock, ManualClock, ManualSleep, Timer, TokioClock},
    job::PoolHandle,
};
use tokio::{io::AsyncReadExt, task::coop::consume_budget, time::Instant};

use crate::support::*;

/// Spends all of the task's budget at each poll, until it is told to stop. Each poll is a
/// millisecond, since paused time stands still while a task is runnable.
async fn hog(stop: &Cell<bool>) {
    let start = Instant::now();
    let mut zeros = tokio::io::repeat(0);
    while !stop.get() {
        assert!(start.elapsed() < ms(2000), "the others were starved");
        while zeros.read_u8().now_or_never().is_some() {}
        tokio::time::advance(ms(1)).await;
    }
}

const FORMS: [&str; 6] = [
    "vec",
    "ordered",
    "unordered",
    "for_each",
    "for_each_ordered",
    "inline",
];

async fn run<F: Future>(
    form: &str,
    inputs: impl stream::Stream<Item = usize>,
    job: impl FnMut(usize) -> F,
) {
    let pool = Pool::new(300);
    let map = pool.map_stream(inputs, job);
    match form {
        "vec" => drop(map.await),
        "ordered" => _ = map.ordered().count().await,
        "unordered" => _ = map.unordered().count().await,
        "for_each" => map.for_each(|_| ready(())).await,
        "for_each_ordered" => map.for_each_ordered(async |_| {}).await,
        _ => _ = Box::pin(map.inline::<200>()).count().await,
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_spends_the_budget_starves_no_other() {
    for form in FORMS {
        let (stop, start) = (&Cell::new(false), Instant::now());
        let job = |n| async move {
            if n == 0 {
                return hog(stop).await;
            }
            tokio::time::sleep(ms(10)).await;
            stop.set(true);
        };
        run(form, stream::iter(0..2), job).await;
        assert!(start.elapsed() <= ms(16), "{form}: {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn any_one_of_many_jobs_gets_a_turn_though_all_the_others_spend_the_budget() {
    for (form, victim) in FORMS
        .into_iter()
        .flat_map(|form| [1, 70, 149].map(|victim| (form, victim)))
    {
        let (stop, spins) = (&Cell::new(false), &Cell::new(0));
        let job = |n| async move {
            while n != victim && !stop.get() {
                spins.set(spins.get() + 1);
                assert!(spins.get() < 128 * 2000, "{form}: job {victim} was starved");
                consume_budget().await;
            }
            consume_budget().await;
            stop.set(true);
        };
        run(form, stream::iter(0..150), job).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_inputs_a_job_and_the_body_each_get_a_turn() {
    for form in FORMS {
        let stop = &Cell::new(false);
        let later = stream::once(consume_budget()).map(|()| 1);
        let job = |n| async move {
            if n == 0 {
                hog(stop).await
            } else {
                stop.set(true)
            }
        };
        run(form, stream::iter([0]).chain(later), job).await;

        let stop = &Cell::new(false);
        let greedy = stream::once(hog(stop)).map(|()| 1);
        let job = |_| tokio::time::sleep(ms(10)).map(|()| stop.set(true));
        run(form, stream::iter([0]).chain(greedy), job).await;
    }
    for body_hogs in [true, false] {
        let (pool, stop) = (Pool::new(2), &Cell::new(false));
        let part = |hogs| async move {
            match hogs {
                true => hog(stop).await,
                false => tokio::time::sleep(ms(10)).map(|()| stop.set(true)).await,
            }
        };
        let job = |n| async move {
            if n == 1 {
                part(!body_hogs).await;
            }
        };
        pool.map(0..2, job).for_each(|_| part(body_hogs)).await;
    }
}

/// Wakes only on multiples of 16 ms, and says so.
struct Coarse(ManualClock);

impl Clock for Coarse {
    fn now(&self) -> Duration {
        self.0.now()
    }
}

impl Timer for Coarse {
    type Sleep = ManualSleep;

    fn sleep_until(&self, at: Duration) -> ManualSleep {
        self.0
            .sleep_until(ms(at.as_micros().div_ceil(16_000) as u64 * 16))
    }

    fn tick(&self) -> Duration {
        ms(16)
    }
}

#[test]
fn a_pool_and_a_key_reach_their_rates_on_a_coarse_timer() {
    for owner in ["a plain pool", "a keyed pool", "a key"] {
        let (sim, quota, passed) = (Sim::default(), Quota::per_second(200), &Cell::new(0));
        let (pool, per_key) = (Pool::builder(8).clock(Coarse(sim.clock())), PerKey::new(8));
        let (pool, per_key) = match owner {
            "a key" => (pool.build().shared(), per_key.rate(quota)),
            _ => (pool.rate(quota).build().shared(), per_key),
        };
        let keyed = (owner != "a plain pool").then(|| pool.keyed::<()>(per_key));
        let job = async || match keyed.as_ref().filter(|_| owner == "a key") {
            Some(keyed) => keyed.job().key(&()).spawn_limited(ready(())).await,
            None => pool.spawn_limited(ready(())).await,
        };
        let caller = |_| async {
            while job().await.is_ok() {
                passed.set(passed.get() + 1);
            }
        };
        sim.run_until(10_001, join_all((0..8).map(caller)));
        assert_eq!(passed.get(), 2001, "{owner}");
    }
}

const WAYS: [&str; 6] = [
    "lone jobs",
    "vec",
    "ordered",
    "unordered",
    "for_each",
    "inline",
];

/// Runs 10,000 jobs that take 5 to 15 ms each.
async fn run_jobs<P: PoolHandle>(job: Job<P>, way: &str) {
    let work = uneven_work();
    let map = job.clone().map(0..10_000, &work);
    match way {
        "lone jobs" => {
            drop(join_all((0..10_000).map(|n| job.clone().spawn_limited(work(n)))).await)
        }
        "vec" => drop(map.await),
        "ordered" => _ = map.ordered().count().await,
        "unordered" => _ = map.unordered().count().await,
        "for_each" => map.for_each(|_| ready(())).await,
        _ => _ = Box::pin(map.inline::<200>()).count().await,
    }
}

fn uneven_work() -> impl Fn(u32) -> LocalBoxFuture<'static, ()> {
    let random = RefCell::new(fastrand::Rng::with_seed(1));
    move |_| {
        let length = ms(random.borrow_mut().u64(5..=15));
        Box::pin(async move { tokio::time::sleep(length).await })
    }
}

async fn assert_takes_a_second(jobs: impl Future, case: &str) {
    let start = Instant::now();
    jobs.await;
    let took = start.elapsed();
    assert!((ms(1000)..ms(1020)).contains(&took), "{case}: {took:?}");
}

#[tokio::test(start_paused = true)]
async fn every_way_of_waiting_reaches_a_rate_above_the_timers() {
    const TOKENS: permit_pool::Meter = permit_pool::Meter::new("tokens");
    let quota = Quota::per_second(10_000);
    for condition in ["rate", "meter", "key"] {
        let plain = || {
            let builder = Pool::builder(500).clock(TokioClock::new());
            match condition {
                "rate" => builder.rate(quota).build(),
                "meter" => builder.meter(TOKENS, quota).build(),
                _ => builder.build(),
            }
        };
        let keyed_job = || match condition {
            "key" => plain()
                .keyed::<()>(PerKey::new(500).rate(quota))
                .job()
                .key(&()),
            _ => plain().keyed(PerKey::new(500)).job(),
        };
        for way in WAYS {
            let case = format!("{condition}, {way}");
            if condition != "key" {
                assert_takes_a_second(run_jobs(plain().job(), way), &case).await;
            }
            assert_takes_a_second(run_jobs(keyed_job(), way), &format!("{case}, keyed")).await;
        }
        let by_key = keyed_job().map(0..10_000, uneven_work()).key_by(|_| ());
        assert_takes_a_second(by_key.unordered().count(), &format!("{condition}, key_by")).await;
    }
}
