//! One suite of behaviour, run under each runtime with its own tasks and timers. Times are real, so
//! only lower bounds are asserted.

#![cfg(not(loom))]

mod admission;
mod suite;
#[path = "../support/mod.rs"]
mod support;

use std::{sync::Arc, thread};

use futures_util::{
    FutureExt,
    future::{BoxFuture, RemoteHandle, join_all},
};
use permit_pool::{
    Pool,
    clock::{AsyncIoClock, Timer, TokioClock},
};
use support::{Gauge, assert_idle, ms};

trait Runtime: 'static {
    type Clock: Timer<Sleep: Send> + Default + Send + Sync + 'static;

    fn block_on(future: impl Future<Output = ()>);
    fn detach(task: BoxFuture<'static, ()>);

    /// Dropping the handle cancels the task, and awaiting it passes a panic on.
    fn spawn<F: Future<Output: Send> + Send + 'static>(future: F) -> RemoteHandle<F::Output> {
        let (task, handle) = future.remote_handle();
        Self::detach(task.boxed());
        handle
    }
}

struct Tokio<const THREADS: bool>;

impl<const THREADS: bool> Runtime for Tokio<THREADS> {
    type Clock = TokioClock;

    fn block_on(future: impl Future<Output = ()>) {
        use tokio::runtime::Builder;
        let mut builder = if THREADS {
            Builder::new_multi_thread()
        } else {
            Builder::new_current_thread()
        };
        builder.enable_time().build().unwrap().block_on(future);
    }

    fn detach(task: BoxFuture<'static, ()>) {
        tokio::spawn(task);
    }
}

struct Smol;

impl Runtime for Smol {
    type Clock = AsyncIoClock;

    fn block_on(future: impl Future<Output = ()>) {
        smol::block_on(future);
    }

    fn detach(task: BoxFuture<'static, ()>) {
        smol::spawn(task).detach();
    }
}

struct AsyncStd;

impl Runtime for AsyncStd {
    type Clock = AsyncIoClock;

    fn block_on(future: impl Future<Output = ()>) {
        async_std::task::block_on(future);
    }

    fn detach(task: BoxFuture<'static, ()>) {
        async_std::task::spawn(task);
    }
}

/// No executor: each task is a thread that parks.
struct Bare;

impl Runtime for Bare {
    type Clock = AsyncIoClock;

    fn block_on(future: impl Future<Output = ()>) {
        smol::future::block_on(future);
    }

    fn detach(task: BoxFuture<'static, ()>) {
        thread::spawn(|| Self::block_on(task));
    }
}

macro_rules! under_each_runtime {
    ($($test:ident),*) => {
        under_each_runtime!(@ tokio_current_thread, Tokio<false>, $($test)*);
        under_each_runtime!(@ tokio_multi_thread, Tokio<true>, $($test)*);
        under_each_runtime!(@ under_smol, Smol, $($test)*);
        under_each_runtime!(@ under_async_std, AsyncStd, $($test)*);
        under_each_runtime!(@ bare_block_on, Bare, $($test)*);
    };
    (@ $module:ident, $runtime:ty, $($test:ident)*) => {
        mod $module {
            use super::*;
            $(
                #[test]
                fn $test() {
                    <$runtime>::block_on(suite::$test::<$runtime>());
                }
            )*
        }
    };
}

under_each_runtime!(
    a_semaphore_excludes_and_closes,
    the_limit_holds_and_results_reach_their_callers,
    failures_panics_and_drops_free_their_slots,
    reserving_holds_a_producer_back,
    every_form_of_a_map_shares_the_limit,
    a_resize_starts_and_refuses_the_right_jobs,
    a_full_queue_sheds_and_clear_empties_it,
    close_and_drain_lose_no_job,
    a_signal_cancels,
    a_rate_spaces_starts,
    timeouts_fire_no_sooner_than_asked,
    retries_back_off
);

#[test]
fn one_pool_serves_three_runtimes_at_once() {
    let (pool, gauge) = (Pool::new(3).shared(), Arc::new(Gauge::default()));
    fn serve<R: Runtime>(pool: &permit_pool::SharedPool, gauge: &Arc<Gauge>) {
        let job = |n: u32| {
            let gauge = gauge.clone();
            async move {
                let _inside = gauge.enter(1);
                smol::future::yield_now().await;
                n
            }
        };
        R::block_on(async {
            let results = join_all((0..300).map(|n| R::spawn(pool.spawn_limited(job(n))))).await;
            assert!(results.into_iter().eq((0..300).map(Ok)));
        });
    }
    // Paused until all three have queued, so that they do overlap.
    pool.pause();
    thread::scope(|scope| {
        for serve in [serve::<Tokio<true>>, serve::<Smol>, serve::<AsyncStd>] {
            let (pool, gauge) = (&pool, &gauge);
            scope.spawn(move || serve(pool, gauge));
        }
        while pool.stats().queued < 900 {
            thread::sleep(ms(1));
        }
        pool.resume();
    });
    assert!(gauge.peak() <= 3);
    assert_eq!(pool.stats().completed, 900);
    assert_idle(&pool);
}
