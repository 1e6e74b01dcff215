//! Jobs that borrow their keyed pool, beside those that hold a clone of it.

use std::future::ready;

use futures_util::{StreamExt, future::join4};
use permit_pool::{KeyedPool, PerKey, Pool, PoolError, clock::TokioClock};

use crate::{AT_ONCE, keys::Keyed, support::*};

#[test]
fn both_kinds_of_job_share_a_key_and_a_drain() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(1));
    let (owning, borrowing) = (pool.job().key(&'A'), pool.job_by_ref().key(&'A'));
    let map = pool.job_by_ref().map(['A', 'B'], |_| async {
        sim.work(10).await;
        sim.millis()
    });
    let (first, second, mapped, drained) = sim.run(join4(
        sim.timed(owning.spawn_limited(sim.work(100))),
        sim.timed(borrowing.spawn_limited(sim.work(100))),
        map.key_by(|&key| key).into_future(),
        sim.timed(pool.drain()),
    ));
    assert_eq!((first.1, second.1), (100, 200));
    assert_eq!(mapped, [Ok(210), Ok(10)]);
    assert_eq!(drained.1, 210);
    assert_eq!(pool.stats().completed, 4);

    pool.pool().close();
    let late = pool.job_by_ref().key(&'A').try_reserve();
    assert_eq!(late.err(), Some(PoolError::Closed));
}

/// A key that is itself a reference gives the compiler a second lifetime to be general over.
#[tokio::test]
async fn a_task_that_owns_the_pool_is_send() {
    let pool = Pool::builder(2).clock(TokioClock::new()).build();
    let pool: KeyedPool<&'static str, _> = pool.keyed(PerKey::new(1));
    let task = tokio::spawn(async move {
        let job = || pool.job_by_ref().key(&"a");
        assert_eq!(job().spawn_limited(ready(1)).await, Ok(1));
        assert_eq!(job().reserve().await.unwrap().run(ready(2)).await, 2);
        let retried = job().retry(AT_ONCE, || ready(Ok::<_, ()>(3)));
        assert_eq!(retried.await, Ok(Ok(3)));
        let map = || {
            let map = pool.job_by_ref().map([0, 1], ready);
            map.key_by(|&index: &usize| ["a", "b"][index])
        };
        assert_eq!(map().await, [Ok(0), Ok(1)]);
        map().unordered().count().await
    });
    assert_eq!(task.await.unwrap(), 2);
}
