//! The suite's part on keys, frontiers, meters and shutdown.

use std::{
    future::ready,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all};
use permit_pool::{
    clock::{Clock, Timer},
    *,
};
use tokio_util::sync::CancellationToken;

use crate::{AsyncStd, Bare, Runtime, Smol, Tokio, support::*};

const TOKENS: Meter = Meter::new("tokens");
const HOUR: Duration = Duration::from_secs(60 * 60);

macro_rules! under_each_runtime {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;
            under_each_runtime!(@ $test: tokio_current_thread Tokio<false>, tokio_multi_thread Tokio<true>,
                under_smol Smol, under_async_std AsyncStd, bare_block_on Bare);
        }
    )*};
    (@ $test:ident: $($name:ident $runtime:ty),*) => {$(
        #[test]
        fn $name() {
            <$runtime>::block_on(super::$test::<$runtime>());
        }
    )*};
}

under_each_runtime!(
    a_stuck_key_holds_up_no_other,
    keyed_maps_and_lone_jobs_share_each_keys_limit,
    a_keys_rate_and_delay_space_its_starts,
    a_frontier_ends_when_no_job_can_add_to_it,
    meters_space_starts_and_hear_true_costs,
    shutdown_ends_every_wait_and_lets_attempts_finish
);

fn builder<R: Runtime>(limit: usize) -> PoolBuilder<R::Clock> {
    Pool::builder(limit).clock(R::Clock::default())
}

async fn until<R: Runtime>(condition: impl Fn() -> bool) {
    let clock = R::Clock::default();
    let deadline = clock.now() + ms(30_000);
    while !condition() {
        assert!(clock.now() < deadline, "it never came true");
        clock.sleep_until(clock.now() + ms(1)).await;
    }
}

async fn a_stuck_key_holds_up_no_other<R: Runtime>() {
    let hosts: KeyedPool<u8, _> = builder::<R>(3).build().keyed(PerKey::new(2));
    let finish = CancellationToken::new();
    let stuck = || {
        hosts
            .job()
            .key(&0)
            .spawn_limited(finish.clone().cancelled_owned())
    };
    let stuck = [(); 10].map(|()| R::spawn(stuck()));
    until::<R>(|| (hosts.key_stats(&0).running, hosts.key_stats(&0).queued) == (2, 8)).await;

    let other = |n: u8| R::spawn(hosts.job().key(&(1 + n % 3)).spawn_limited(ready(n)));
    let results = join_all((0..30).map(other)).await;
    assert_eq!(results, Vec::from_iter((0..30).map(Ok)));
    assert_eq!(hosts.stats().completed, 30);

    hosts.set_key(0, PerKey::new(3));
    until::<R>(|| hosts.key_stats(&0).running == 3).await;
    finish.cancel();
    assert_eq!(join_all(stuck).await, [Ok(()); 10]);
    assert_idle(hosts.pool());
}

async fn keyed_maps_and_lone_jobs_share_each_keys_limit<R: Runtime>() {
    let hosts: KeyedPool<usize, _> = builder::<R>(5).build().keyed(PerKey::new(2));
    let gauges = Arc::new(<([Gauge; 3], Gauge)>::default());
    let inner = gauges.clone();
    let job = move |n: usize| {
        let gauges = inner.clone();
        async move {
            let _inside = (gauges.0[n % 3].enter(1), gauges.1.enter(1));
            until::<R>(|| gauges.1.peak() >= 5).await;
            smol::future::yield_now().await;
            n
        }
    };
    let map = || hosts.map(0..150, job.clone()).key_by(|n| n % 3);
    let lone = |n| R::spawn(hosts.job().key(&(n % 3)).spawn_limited(job(n)));
    let results = [
        R::spawn(map().into_future()),
        R::spawn(map().ordered().collect()),
        R::spawn(join_all((0..150).map(lone))),
    ];
    let unordered = R::spawn(map().unordered().map(Result::unwrap).collect::<Vec<_>>());
    for results in results {
        assert_eq!(results.await, Vec::from_iter((0..150).map(Ok)));
    }
    let mut unordered = unordered.await;
    unordered.sort();
    assert_eq!(unordered, Vec::from_iter(0..150));
    let peak_of_a_key = gauges.0.iter().map(Gauge::peak).max();
    assert_eq!((peak_of_a_key, gauges.1.peak()), (Some(2), 5));
    assert_idle(hosts.pool());
}

async fn a_keys_rate_and_delay_space_its_starts<R: Runtime>() {
    let per_key = PerKey::new(4).rate(Quota::per_second(100));
    let hosts: KeyedPool<u8, _> = builder::<R>(8).build().keyed(per_key);
    hosts.pause_key_for(&9, HOUR).unwrap();
    let _paused = R::spawn(hosts.job().key(&9).spawn_limited(ready(())));

    let clock = R::Clock::default();
    let start = clock.now();
    let lone = [(); 2].map(|()| R::spawn(hosts.job().key(&0).spawn_limited(ready(()))));
    assert_eq!(hosts.map([(); 2], ready).key_by(|()| 0).await, [Ok(()); 2]);
    assert_eq!(join_all(lone).await, [Ok(()); 2]);
    assert!(clock.now() - start >= ms(30));

    let start = clock.now();
    let busy = |_: &()| Report::new(Outcome::Overload).retry_after(ms(40));
    let job = || hosts.job().key(&1);
    assert_eq!(job().report(busy).spawn_limited(ready(())).await, Ok(()));
    assert_eq!(R::spawn(job().spawn_limited(ready(()))).await, Ok(()));
    assert!(clock.now() - start >= ms(40));
    assert_eq!(hosts.stats().completed, 6);
}

async fn a_frontier_ends_when_no_job_can_add_to_it<R: Runtime>() {
    let hosts: KeyedPool<u32, _> = builder::<R>(4).build().keyed(PerKey::new(2));
    // The feed goes to another task, so the frontier is woken from outside the map.
    let visit = |(n, feed): (u32, Feed<u32>)| {
        let children = [2 * n, 2 * n + 1].into_iter().filter(|&child| child < 128);
        R::spawn(async move { children.for_each(|child| feed.push(child).unwrap()) }).forget();
        ready(n)
    };
    let keyed = hosts.map_stream(Frontier::new([1]), visit);
    let crawls = [
        R::spawn(keyed.key_by(|(n, _)| n % 3).into_future()),
        R::spawn(
            hosts
                .pool()
                .map_stream(Frontier::new([1]), visit)
                .into_future(),
        ),
    ];
    for visited in crawls {
        let mut visited = Vec::from_iter(visited.await.into_iter().map(Result::unwrap));
        visited.sort();
        assert_eq!(visited, Vec::from_iter(1..128));
    }
    assert_idle(hosts.pool());
}

async fn meters_space_starts_and_hear_true_costs<R: Runtime>() {
    let (clock, quota) = (R::Clock::default(), Quota::per_second(1_000).burst(10));
    let pool = builder::<R>(8).meter(TOKENS, quota).build().shared();
    let job = |cost| pool.job().cost(TOKENS, cost);
    let start = clock.now();
    let lone = [10; 2].map(|cost| R::spawn(job(cost).spawn_limited(ready(cost))));
    let results = pool
        .map([5, 11, 5, 10], ready)
        .cost_by(TOKENS, |&cost| cost);
    assert!(matches!(
        results.await[..],
        [
            Ok(5),
            Err(PoolError::TooCostly { cost: 11, .. }),
            Ok(5),
            Ok(10)
        ]
    ));
    assert_eq!(join_all(lone).await, [Ok(10); 2]);
    assert!(clock.now() - start >= ms(30));

    let used = |&used: &u32| Report::new(Outcome::Success).cost(TOKENS, used);
    let start = clock.now();
    assert_eq!(job(1).report(used).spawn_limited(ready(40)).await, Ok(40));
    assert_eq!(R::spawn(job(10).spawn_limited(ready(()))).await, Ok(()));
    assert!(clock.now() - start >= ms(35));

    // Nothing but the refund can let the second job start.
    let quota = Quota::per_hour(1).burst(10);
    let pool = builder::<R>(8).meter(TOKENS, quota).build().shared();
    let slot = pool.job().cost(TOKENS, 10).reserve().await.unwrap();
    let second = R::spawn(pool.job().cost(TOKENS, 7).spawn_limited(ready(())));
    until::<R>(|| pool.stats().queued == 1).await;
    slot.finish(used(&2)).unwrap();
    assert_eq!(
        (second.await, pool.meter_available(TOKENS)),
        (Ok(()), Ok(1))
    );
}

async fn shutdown_ends_every_wait_and_lets_attempts_finish<R: Runtime>() {
    let pool = builder::<R>(4).rate(Quota::per_hour(1).burst(3)).build();
    let hosts: KeyedPool<u8, _> = pool.keyed(PerKey::new(1));
    let retry = Retry::new(Backoff::exponential(HOUR).jitter(false));
    let (finish, fail) = (CancellationToken::new(), || ready(Err::<(), _>("failed")));
    let inner = finish.clone();
    let running = R::spawn(hosts.job().key(&0).retry(retry, move || {
        let finish = inner.clone();
        async move {
            finish.cancelled().await;
            fail().await
        }
    }));
    let backing_off = R::spawn(hosts.job().retry(retry, fail));
    let map_backing_off = R::spawn(hosts.map([()], move |()| fail()).retry(retry).into_future());
    until::<R>(|| (hosts.key_stats(&0).running, hosts.stats().between_attempts) == (1, 2)).await;

    let for_key = R::spawn(hosts.job().key(&0).spawn_limited(ready(())));
    let for_token = R::spawn(hosts.job().spawn_limited(ready(())));
    let unstarted = Arc::new(Mutex::new(Vec::new()));
    let inner = unstarted.clone();
    let map = hosts.map([0, 1, 0], ready).key_by(|&key| key);
    let map = map.on_unstarted(move |key| inner.lock().unwrap().push(key));
    let map = R::spawn(map.into_future());
    until::<R>(|| hosts.stats().queued == 3).await;

    hosts.pool().shutdown();
    assert_eq!(backing_off.await, Err(PoolError::Closed));
    assert_eq!(map_backing_off.await, [Err(PoolError::Closed)]);
    assert_eq!(
        [for_key.await, for_token.await],
        [Err(PoolError::Closed); 2]
    );
    assert_eq!(map.await, [Err(PoolError::Closed); 3]);
    assert_eq!(*unstarted.lock().unwrap(), [0, 1, 0]);
    assert_eq!(hosts.stats().running, 1);
    finish.cancel();
    R::spawn(hosts.drain()).await;
    assert_eq!(running.await, Ok(Err("failed")));
    assert_eq!(hosts.stats().retries, 0);
}
