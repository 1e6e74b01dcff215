//! Code as a library writes it, which does not know what kind of pool it will be given.

#![cfg(not(loom))]

mod support;

use std::future::ready;

use permit_pool::{PerKey, Pool, PoolError, clock::TokioClock};
use support::{Sim, ms, now};

mod library {
    use std::{future::ready, time::Duration};

    use futures_util::{future::BoxFuture, stream};
    use permit_pool::{
        Backoff, Job, Pool, PoolError, Retry, SendClock, SharedPool,
        clock::Timer,
        ext::PoolHandleExt,
        job::{IsResult, PoolHandle, Watched},
    };

    pub fn in_background<C: SendClock>(
        pool: &SharedPool<C>,
    ) -> BoxFuture<'static, Result<u8, PoolError>> {
        Box::pin(pool.spawn_limited(async { 7 }))
    }

    pub fn every_way_in<P>(pool: P) -> BoxFuture<'static, Result<(), PoolError>>
    where
        P: PoolHandle<Clock: SendClock> + Send + Sync + 'static,
    {
        Box::pin(async move {
            pool.spawn_limited(async {}).await?;
            pool.job().weight(2).spawn_limited(async {}).await?;
            pool.reserve().await?.run(async {}).await;
            drop(pool.try_reserve()?);
            drop(pool.try_admit().unwrap());
            assert_eq!(pool.map([1], ready).await, [Ok(1)]);
            assert_eq!(pool.map_stream(stream::iter([2]), ready).await, [Ok(2)]);
            Ok(())
        })
    }

    pub fn retried<P, C>(pool: &P) -> BoxFuture<'static, Result<Result<(), u8>, PoolError>>
    where
        P: PoolHandle<Clock = C> + Send + 'static,
        C: SendClock + Timer,
    {
        let retry = Retry::new(Backoff::exponential(Duration::from_millis(1)));
        Box::pin(pool.retry(retry, || ready(Err(9))))
    }

    pub async fn all<O: IsResult>(pool: &Pool, outputs: Vec<O>) -> Result<Vec<O::Value>, O::Error> {
        pool.map(outputs, ready).fail_fast().await.unwrap()
    }

    pub struct Client<P: PoolHandle> {
        pub job: Job<P, permit_pool::job::NoSignal, Watched>,
    }

    impl<P: PoolHandle<Clock: Timer>> Client<P> {
        pub fn new(pool: P, timeout: Option<Duration>) -> Self {
            let job = pool.job().maybe_timeout(timeout);
            Self { job }
        }
    }
}

#[test]
fn one_bound_spawns_jobs_with_a_clock_or_without() {
    let timed = Pool::builder(1).clock(TokioClock::new()).build().shared();
    let jobs = [
        library::in_background(&Pool::new(1).shared()),
        library::in_background(&timed),
    ];
    assert_eq!(
        std::thread::spawn(|| jobs.map(now)).join().unwrap(),
        [Ok(7); 2]
    );
}

#[test]
fn every_handle_has_every_way_in() {
    static FIXED: Pool = Pool::new(2);
    let (sim, shared) = (Sim::default(), Pool::new(2).shared());
    let keyed = sim.pool(2).keyed::<u8>(PerKey::new(1));
    sim.run(library::every_way_in(&FIXED)).unwrap();
    sim.run(library::every_way_in(shared.clone())).unwrap();
    sim.run(library::every_way_in(keyed.clone())).unwrap();
    let completed = [FIXED.stats(), shared.stats(), keyed.stats()].map(|stats| stats.completed);
    assert_eq!(completed, [7; 3]);
    assert_eq!(
        (sim.run(library::retried(&keyed)), keyed.stats().retries),
        (Ok(Err(9)), 2)
    );
}

#[test]
fn the_bound_of_fail_fast_can_be_passed_on() {
    let all = |outputs| Sim::default().run(library::all(&Pool::new(2), outputs));
    assert_eq!(all(vec![Ok(1), Ok(2)]), Ok(vec![1, 2]));
    assert_eq!(all(vec![Ok(1), Err("no")]), Err("no"));
}

#[test]
fn a_job_has_one_type_with_a_timeout_or_without() {
    let sim = Sim::default();
    let pool = sim.pool(1);
    let clients = [Some(ms(10)), None].map(|timeout| library::Client::new(&pool, timeout));
    let results =
        clients.map(|client| sim.run(client.job.spawn_limited(sim.work(1_000))).map(drop));
    assert_eq!(
        (results, sim.millis()),
        ([Err(PoolError::Timeout), Ok(())], 1_010)
    );
}

/// A program that filled these gaps for itself, under the same names, and imports all that it can.
mod with_its_own_traits {
    use permit_pool::{job::*, *};

    #[rustfmt::skip]
    trait Ways: Sized {
        fn job(&self) -> u8 { 1 }
        fn spawn_limited(&self) -> u8 { 1 }
        fn reserve(&self) -> u8 { 1 }
        fn try_reserve(&self) -> u8 { 1 }
        fn try_admit(&self) -> u8 { 1 }
        fn retry(&self) -> u8 { 1 }
        fn map(&self) -> u8 { 1 }
        fn map_stream(&self) -> u8 { 1 }
    }
    impl<P: PoolHandle> Ways for P {}

    trait Unwrap: Sized {
        fn into_result(self) -> u8 {
            1
        }
    }
    impl<T, E> Unwrap for Result<T, E> {}

    #[test]
    fn its_calls_still_reach_them() {
        fn calls(pool: impl PoolHandle) -> [u8; 8] {
            [
                pool.job(),
                pool.spawn_limited(),
                pool.reserve(),
                pool.try_reserve(),
                pool.try_admit(),
                pool.retry(),
                pool.map(),
                pool.map_stream(),
            ]
        }
        assert_eq!(calls(&Pool::new(1)), [1; 8]);
        assert_eq!(Ok::<(), ()>(()).into_result(), 1);
    }
}

#[test]
fn importing_the_ways_in_leaves_calls_on_a_known_pool_as_they_were() {
    use permit_pool::{Job, SharedPool, ext::PoolHandleExt};

    let (pool, shared) = (Pool::new(1), Pool::new(1).shared());
    let (borrowed, in_arc) = (&pool, std::sync::Arc::new(Pool::new(1)));
    let _: [Job<&Pool>; 4] = [pool.job(), borrowed.job(), in_arc.job(), (*shared).job()];
    let _: [Job<SharedPool>; 2] = [shared.job(), PoolHandleExt::job(&shared)];
    assert_eq!(now(borrowed.spawn_limited(ready(1))), Ok(1));
}
