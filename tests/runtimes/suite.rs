use std::{
    future::{pending, ready},
    panic::AssertUnwindSafe,
    sync::Arc,
};

use futures_util::{FutureExt, StreamExt, future::join_all};
use permit_pool::{
    clock::{Clock, Timer},
    *,
};
use tokio_util::sync::CancellationToken;

use crate::{Runtime, support::*};

async fn nap<R: Runtime>(millis: u64) {
    let clock = R::Clock::default();
    clock.sleep_until(clock.now() + ms(millis)).await;
}

async fn until<R: Runtime>(condition: impl Fn() -> bool) {
    for _ in 0..30_000 {
        if condition() {
            return;
        }
        nap::<R>(1).await;
    }
    panic!("it never came true");
}

/// Stays inside until the peak has been `peak`, so that reaching it is not left to luck.
async fn crowd<R: Runtime>(gauge: Arc<Gauge>, peak: usize, n: u32) -> u32 {
    let _inside = gauge.enter(1);
    until::<R>(|| gauge.peak() >= peak).await;
    smol::future::yield_now().await;
    n * n
}

pub async fn a_semaphore_excludes_and_closes<R: Runtime>() {
    let (semaphore, gauge) = (Arc::new(Semaphore::new(6)), Arc::new(Gauge::default()));
    let task = |n| {
        let (acquire, work) = (
            semaphore.clone().acquire_many_owned(2),
            crowd::<R>(gauge.clone(), 3, n),
        );
        R::spawn(async move {
            let _permit = acquire.await.unwrap();
            work.await
        })
    };
    join_all((0..50).map(task)).await;
    assert_eq!((gauge.peak(), semaphore.available_permits()), (3, 6));
    let too_many = R::spawn(semaphore.clone().acquire_many_owned(7));
    until::<R>(|| semaphore.available_permits() == 0).await;
    semaphore.close();
    assert!(too_many.await.is_err());
}

pub async fn the_limit_holds_and_results_reach_their_callers<R: Runtime>() {
    let (pool, gauge) = (Pool::new(3).shared(), Arc::new(Gauge::default()));
    let task = |n| R::spawn(pool.spawn_limited(crowd::<R>(gauge.clone(), 3, n)));
    assert_eq!(
        join_all((0..8).map(task)).await,
        [0, 1, 4, 9, 16, 25, 36, 49].map(Ok)
    );
    assert_eq!(gauge.peak(), 3);
}

pub async fn failures_panics_and_drops_free_their_slots<R: Runtime>() {
    let pool = Pool::new(1).shared();
    assert_eq!(
        R::spawn(pool.spawn_limited(ready(Err::<(), _>(1)))).await,
        Ok(Err(1))
    );
    let panics = R::spawn(pool.spawn_limited(async { panic!("planted") }));
    assert!(AssertUnwindSafe(panics).catch_unwind().await.is_err());
    let dropped = R::spawn(pool.spawn_limited(pending::<()>()));
    until::<R>(|| pool.stats().running == 1).await;
    let fourth = R::spawn(pool.spawn_limited(ready(4)));
    drop(dropped);
    assert_eq!(fourth.await, Ok(4));
}

pub async fn reserving_holds_a_producer_back<R: Runtime>() {
    let (pool, gauge) = (Pool::new(8).shared(), Arc::new(Gauge::default()));
    for n in 0..200 {
        let slot = pool.reserve().await.unwrap();
        R::spawn(slot.run(crowd::<R>(gauge.clone(), 8, n))).forget();
    }
    pool.drain().await;
    assert_eq!((gauge.peak(), pool.stats().completed), (8, 200));
}

pub async fn every_form_of_a_map_shares_the_limit<R: Runtime>() {
    let (pool, gauge) = (Pool::new(4).shared(), Arc::new(Gauge::default()));
    let inner = gauge.clone();
    let job = move |n| crowd::<R>(inner.clone(), 4, n);
    let map = || pool.map(0..400, job.clone());
    let (send, receive) = smol::channel::unbounded();
    let each = R::spawn(map().for_each(move |square| {
        send.try_send(square).unwrap();
        ready(())
    }));
    let in_order = [
        R::spawn(map().into_future()),
        R::spawn(map().ordered().collect()),
    ];
    let any_order = [
        R::spawn(map().unordered().collect()),
        R::spawn(map().inline::<4>().collect()),
        R::spawn(receive.collect()),
    ];
    let squares: Vec<_> = (0..400).map(|n| Ok(n * n)).collect();
    for results in in_order {
        assert_eq!(results.await, squares);
    }
    for results in any_order {
        let mut results: Vec<Result<u32, PoolError>> = results.await;
        results.sort_by_key(|square| square.unwrap());
        assert_eq!(results, squares);
    }
    each.await;
    assert_eq!(gauge.peak(), 4);
    let third_fails = |n| async move {
        if n == 2 {
            Err::<(), _>(n)
        } else {
            pending().await
        }
    };
    assert_eq!(
        R::spawn(pool.map(0.., third_fails).fail_fast()).await,
        Ok(Err(2))
    );
    assert_idle(&pool);
}

pub async fn a_resize_starts_and_refuses_the_right_jobs<R: Runtime>() {
    let pool = Pool::new(8).shared();
    let _running = pool.job().weight(8).reserve().await.unwrap();
    let heavy = R::spawn(pool.job().weight(8).priority(Priority::High).reserve());
    let _light = [(); 5].map(|()| R::spawn(pool.spawn_limited(pending::<()>())));
    until::<R>(|| pool.stats().queued == 6).await;
    pool.set_limit(3);
    assert!(matches!(
        heavy.await,
        Err(PoolError::TooHeavy {
            weight: 8,
            limit: 3,
            ..
        })
    ));
    pool.set_limit(10);
    until::<R>(|| (pool.stats().running, pool.stats().queued) == (3, 3)).await;
}

pub async fn a_full_queue_sheds_and_clear_empties_it<R: Runtime>() {
    let pool = Pool::builder(2).max_queued(3).build().shared();
    let finish = CancellationToken::new();
    let jobs = [(); 9].map(|()| R::spawn(pool.spawn_limited(finish.clone().cancelled_owned())));
    until::<R>(|| pool.stats().refused == 4).await;
    // The three places are taken, but their jobs may still be on their way in.
    until::<R>(|| {
        pool.clear();
        pool.stats().refused == 7
    })
    .await;
    finish.cancel();
    let results = join_all(jobs).await;
    let count = |result| results.iter().filter(|&&other| other == result).count();
    assert_eq!(
        [Ok(()), Err(PoolError::Cleared), Err(PoolError::QueueFull)].map(count),
        [2, 3, 4]
    );
}

pub async fn close_and_drain_lose_no_job<R: Runtime>() {
    let pool = Pool::new(2).shared();
    (0..5).for_each(|_| R::spawn(pool.spawn_limited(nap::<R>(2))).forget());
    pool.close();
    assert_eq!(pool.spawn_limited(ready(())).await, Err(PoolError::Closed));
    join_all([(); 10].map(|()| R::spawn(pool.drain()))).await;
    assert_eq!(pool.stats().completed, 5);
}

pub async fn a_signal_cancels<R: Runtime>() {
    let (pool, token) = (Pool::new(1).shared(), CancellationToken::new());
    let job = |()| {
        R::spawn(
            pool.job()
                .cancel_on(token.clone().cancelled_owned())
                .spawn_limited(pending::<()>()),
        )
    };
    let jobs = [(); 2].map(job);
    until::<R>(|| pool.stats().queued == 1).await;
    token.cancel();
    assert_eq!(join_all(jobs).await, [Err(PoolError::Cancelled); 2]);
    assert_idle(&pool);
}

pub async fn a_rate_spaces_starts<R: Runtime>() {
    let (clock, quota) = (R::Clock::default(), Quota::per_second(100));
    let pool = Pool::builder(9)
        .clock(R::Clock::default())
        .rate(quota)
        .build()
        .shared();
    let start = clock.now();
    let loose = join_all([(); 3].map(|()| R::spawn(pool.spawn_limited(ready(())))));
    pool.map([(); 3], ready).await;
    loose.await;
    assert!(clock.now() - start >= ms(50));

    let (limiter, start) = (RateLimiter::new(quota, &clock), clock.now());
    assert_eq!(
        join_all([1; 4].map(|cost| limiter.acquire(cost))).await,
        [Ok(()); 4]
    );
    assert!(clock.now() - start >= ms(30));
}

pub async fn timeouts_fire_no_sooner_than_asked<R: Runtime>() {
    let clock = R::Clock::default();
    let (pool, start) = (
        Pool::builder(1).clock(R::Clock::default()).build().shared(),
        clock.now(),
    );
    let slot = pool.job().timeout(ms(20)).reserve().await.unwrap();
    assert_eq!(
        R::spawn(pool.job().queue_timeout(ms(10)).spawn_limited(ready(()))).await,
        Err(PoolError::QueueTimeout)
    );
    assert_eq!(
        R::spawn(slot.run(pending::<()>())).await,
        Err(PoolError::Timeout)
    );
    assert!(clock.now() - start >= ms(30));
    let far = std::time::Duration::MAX - ms(1);
    assert_eq!(
        pool.job().timeout(far / 2).spawn_limited(nap::<R>(1)).await,
        Ok(())
    );
}

pub async fn retries_back_off<R: Runtime>() {
    let clock = R::Clock::default();
    let (pool, start) = (
        Pool::builder(1).clock(R::Clock::default()).build().shared(),
        clock.now(),
    );
    let retry = Retry::new(Backoff::exponential(ms(5)).jitter(false));
    let mut replies = [Err(1), Err(2), Ok(3)].into_iter();
    assert_eq!(
        R::spawn(pool.retry(retry, move || ready(replies.next().unwrap()))).await,
        Ok(Ok(3))
    );
    assert_eq!(
        pool.map([7], |n| ready(Err::<(), _>(n))).retry(retry).await,
        [Ok(Err(7))]
    );
    assert!(clock.now() - start >= ms(30));
}
