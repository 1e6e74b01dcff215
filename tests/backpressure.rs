//! The layer whose `poll_ready` waits for the slot, under tower's own middleware.
#![cfg(not(loom))]

use std::{
    cell::Cell,
    convert::Infallible,
    future::{Ready, ready},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream};
use permit_pool::{Pool, PoolError, clock::TokioClock, tower::BackpressureLayer};
use tokio::time::{Instant, sleep};
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt, load_shed::error::Overloaded, service_fn,
};

const WORK: Duration = Duration::from_millis(10);

async fn work(n: u32) -> Result<u32, Infallible> {
    sleep(WORK).await;
    Ok(n)
}

fn pool_error(error: BoxError) -> PoolError {
    *error.downcast().unwrap()
}

#[tokio::test(start_paused = true)]
async fn call_all_pulls_only_what_can_run() {
    let (pool, pulled, start) = (Pool::new(4), Cell::new(0), Instant::now());
    let inputs = stream::iter(0..5_000).inspect(|_| pulled.set(pulled.get() + 1));
    let service = BackpressureLayer::new(&pool).layer(service_fn(work));
    let mut replies = service.call_all(inputs).map(Result::unwrap);
    assert_eq!(replies.next().await, Some(0));
    assert!((4..=5).contains(&pulled.get()), "{pulled:?}");
    assert_eq!(replies.collect::<Vec<_>>().await, Vec::from_iter(1..5_000));
    assert_eq!(
        (start.elapsed(), pool.stats().succeeded),
        (1_250 * WORK, 5_000)
    );
}

#[tokio::test(start_paused = true)]
async fn load_shed_sheds_while_the_pool_is_full() {
    let layers = ServiceBuilder::new().load_shed();
    let mut service = layers
        .layer(BackpressureLayer::new(Pool::new(1).shared()))
        .service_fn(work);
    for n in 0..3 {
        let running = service.ready().await.unwrap().call(n);
        let shed = service.ready().await.unwrap().call(9).await;
        assert!(shed.unwrap_err().is::<Overloaded>());
        assert_eq!(running.await.unwrap(), n);
    }
}

#[tokio::test(start_paused = true)]
async fn a_buffer_outlives_refusals_and_holds_no_slot_while_idle() {
    let pool = Pool::builder(1).max_queued(0).build().shared();
    let layers = ServiceBuilder::new().buffer(8);
    let service = layers
        .layer(BackpressureLayer::new(pool.clone()))
        .service_fn(work);
    let slot = pool.try_reserve().unwrap();
    let refused = service.clone().oneshot(1).await.unwrap_err();
    assert_eq!(pool_error(refused), PoolError::QueueFull);
    drop(slot);
    assert_eq!(service.clone().oneshot(2).await.unwrap(), 2);
    pool.drain().await;
}

#[test]
fn a_ready_service_holds_one_slot_and_its_clone_none() {
    let pool = Pool::new(1);
    let mut first = BackpressureLayer::new(&pool).layer(service_fn(work));
    for _ in 0..2 {
        assert!(first.ready().now_or_never().is_some());
    }
    let mut second = first.clone();
    assert!(second.ready().now_or_never().is_none());
    drop(first);
    assert!(second.ready().now_or_never().is_some());
    let stats = pool.stats();
    assert_eq!((stats.running, stats.completed, stats.cancelled), (1, 0, 1));
}

#[test]
fn a_closed_pool_ends_the_service() {
    let pool = Pool::new(1);
    let mut service = BackpressureLayer::new(&pool).layer(service_fn(work));
    pool.close();
    let error = service.ready().now_or_never().unwrap().unwrap_err();
    assert_eq!(pool_error(error), PoolError::Closed);
}

#[test]
fn an_inner_service_that_fails_keeps_no_slot() {
    #[derive(Debug)]
    struct Broken;

    impl Service<()> for Broken {
        type Response = ();
        type Error = &'static str;
        type Future = Ready<Result<(), &'static str>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
            Poll::Ready(Err("broken"))
        }

        fn call(&mut self, (): ()) -> Self::Future {
            ready(Ok(()))
        }
    }

    let pool = Pool::new(1);
    let mut service = BackpressureLayer::new(&pool).layer(Broken);
    let error = service.ready().now_or_never().unwrap().unwrap_err();
    assert_eq!(
        (error.to_string(), pool.stats().running),
        ("broken".into(), 0)
    );
}

#[tokio::test(start_paused = true)]
async fn time_spent_ready_is_neither_latency_nor_part_of_the_timeout() {
    let pool = Pool::builder(1).clock(TokioClock::new()).latency().build();
    let layer = BackpressureLayer::new(&pool).job(|job| job.timeout(2 * WORK));
    let mut service = layer.layer(service_fn(async |rounds| {
        sleep(rounds * WORK).await;
        Err::<(), _>("failed")
    }));
    service.ready().await.unwrap();
    sleep(100 * WORK).await;
    assert_eq!(service.call(1).await.unwrap_err().to_string(), "failed");
    assert_eq!(
        pool_error(service.oneshot(3).await.unwrap_err()),
        PoolError::Timeout
    );
    assert_eq!((pool.stats().failed, pool.stats().overloaded), (1, 1));
    assert_eq!(pool.latency_histograms().unwrap().running().sum(), 3 * WORK);
}
