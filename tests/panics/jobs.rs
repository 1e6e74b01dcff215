//! The ways in for one job.

use std::{
    future::{poll_fn, ready},
    panic::{AssertUnwindSafe, catch_unwind},
};

use futures_util::{FutureExt, TryFutureExt};
use permit_pool::{Outcome, PerKey, Pool, tower::PoolLayer};
use tower::{Layer, Service, service_fn};

use crate::{
    executor::{Executor, boxed},
    foreign::*,
    story::{Pools, Way},
    support::*,
    world::*,
};

/// A slot has used its tokens once it is handed out, even if dropping `reserve` then panics.
fn noting_start<S, E>(
    world: &World,
    key: Option<usize>,
    reserve: impl Future<Output = Result<S, E>>,
) -> impl Future<Output = Result<S, E>> {
    let mut reserve = Box::pin(reserve);
    poll_fn(move |cx| {
        let note = |slot: Result<S, E>| slot.inspect(|_| world.note_start(key));
        reserve.as_mut().poll(cx).map(note)
    })
}

/// `$job` makes a job of a `World`, and `$calls` are those that finding its key makes.
macro_rules! ways {
    ($name:ident, $pools:expr, $key:expr, |$world:ident| $job:expr, [$($calls:literal),*]) => {
        mod $name {
            use super::*;

            #[test]
            fn spawn_limited() {
                Way {
                    enter: |$world| {
                        let job = $world.options($job).report($world.reporter());
                        boxed(job.spawn_limited($world.work($key)))
                    },
                    starts: 1,
                    calls: &["Job::drop", "Job::poll", "Signal::poll", "report", $($calls),*],
                }
                .survives($pools);
            }

            #[test]
            fn reserve_and_run() {
                Way {
                    enter: |$world| {
                        let job = $world.options($job).outcome(|_: &Result<(), ()>| {
                            call("outcome");
                            Outcome::Success
                        });
                        let run = |slot: permit_pool::Slot<_, permit_pool::job::Watched<_>>| {
                            slot.run($world.make_work(Ok(())))
                        };
                        boxed(noting_start($world, $key, job.reserve()).and_then(run))
                    },
                    starts: 1,
                    calls: &["Signal::poll", "outcome", $($calls),*],
                }
                .survives($pools);
            }

            #[test]
            fn reserve_and_finish() {
                Way {
                    enter: |$world| {
                        let reserve = noting_start($world, $key, $world.options($job).reserve());
                        boxed(reserve.and_then(|slot| {
                            let work = $world.make_work(Ok(()));
                            async {
                                work.await.unwrap();
                                slot.finish($world.report())
                            }
                        }))
                    },
                    starts: 1,
                    calls: &["Signal::poll", $($calls),*],
                }
                .survives($pools);
            }

            #[test]
            fn try_reserve() {
                Way {
                    enter: |$world| match $job.cost(BYTES, ESTIMATE).try_reserve() {
                        Ok(slot) => boxed(slot.run($world.start_work($key, Ok(())))),
                        Err(_) => boxed(ready(())),
                    },
                    starts: 1,
                    calls: &["make", $($calls),*],
                }
                .survives($pools);
            }

            #[test]
            fn try_admit() {
                Way {
                    enter: |$world| {
                        let slot = $job.cost(BYTES, ESTIMATE).try_admit();
                        boxed(ready(slot.inspect(|_| $world.note_start($key))))
                    },
                    starts: 1,
                    calls: &[$($calls),*],
                }
                .survives($pools);
            }

            #[test]
            fn retry() {
                Way {
                    enter: |$world| {
                        let job = $world.options($job).report($world.reporter());
                        boxed(job.retry(twice(), || $world.start_work($key, Err(()))))
                    },
                    starts: 2,
                    calls: &["Signal::poll", "make", "report", "when", $($calls),*],
                }
                .survives($pools);
            }
        }
    };
}

ways!(
    without_a_key,
    Pools::Both,
    None,
    |world| world.pool().job(),
    []
);
ways!(
    of_a_busy_key,
    Pools::Keyed,
    Some(0),
    |world| world.keyed().job().key(&KEYS[0]),
    ["BuildHasher::build_hasher", "Key::eq", "Key::hash"]
);
ways!(
    of_a_new_key,
    Pools::Keyed,
    Some(1),
    |world| world.keyed().job().key(&KEYS[1]),
    ["Key::drop", "Key::to_owned"]
);

#[test]
fn tower() {
    Way {
        enter: |world| {
            let layer = PoolLayer::new(world.pool().clone()).job(|_: &(), job| {
                call("describe");
                world.options(job).report(world.reporter())
            });
            let inner = service_fn(|()| world.start_work(None, Ok(())).map_err(|()| "failed"));
            layer.layer(inner).call(()).map(drop).boxed_local()
        },
        starts: 1,
        calls: &["Signal::poll", "describe", "make", "report"],
    }
    .survives(Pools::Both);
}

#[test]
fn a_reserve_whose_clock_panics_gives_its_slot_back_at_once() {
    let panicked_in = panic_in_turn(|| {
        let pool = Pool::builder(1).clock(ForeignClock::default()).latency();
        let pool = pool.build();
        let mut reserve = Task::new(pool.reserve());
        let slot = attempt(|| reserve.poll());
        safely(|| {
            assert_eq!(pool.stats().in_use, usize::from(slot.is_some()));
            drop(slot);
            assert!(catch_unwind(AssertUnwindSafe(|| reserve.poll())).is_err());
            drop(reserve);
            assert_idle(&pool);
            assert!(pool.try_reserve().is_ok());
        });
    });
    assert!(panicked_in.contains(&"Clock::now"));
}

#[test]
fn a_panic_as_a_pool_is_given_keys_strands_no_waiter() {
    let panicked_in = panic_in_turn(|| {
        let pool = Pool::builder(1).clock(ForeignClock::default());
        let pool = pool.build().shared();
        let (running, mut executor) = (safely(|| pool.try_reserve().unwrap()), Executor::default());
        for name in ["first", "second"] {
            safely(|| executor.spawn(name, || boxed(pool.spawn_limited(ready(())))));
        }
        attempt(|| pool.keyed::<u8>(PerKey::new(1)));
        safely(|| {
            drop(running);
            executor.settle();
            assert_eq!((executor.waiting().len(), pool.stats().completed), (0, 3));
            let keyed = pool.keyed::<u8>(PerKey::new(1));
            assert!(keyed.job().key(&0).try_reserve().is_ok());
            assert_idle(&pool);
        });
    });
    assert_eq!(panicked_in, ["Clock::now", "Timer::tick", "Waker::wake"]);
}
