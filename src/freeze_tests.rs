//! Freezes a thread at each atomic step of a call, and has another make every call that must not
//! wait. These are unit tests because only they get atomics with a hook.

mod admission;
mod cancel;
mod polls;
mod streams;

use core::{
    future::ready,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};
use std::{
    boxed::Box,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    task::Wake,
    thread,
};

use crate::{Pool, PoolError, Quota, RateLimiter, Semaphore, clock::ManualClock, sync::steps};

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Task<F>(Pin<Box<F>>, Arc<Flag>);

impl<F: Future> Task<F> {
    /// Polls once. A future that is ready has its output dropped, and gives `None`.
    fn start(future: F) -> Option<Self> {
        let mut task = Self(Box::pin(future), Arc::default());
        task.poll().is_pending().then_some(task)
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.1 = Arc::default();
        self.0
            .as_mut()
            .poll(&mut Context::from_waker(&Waker::from(self.1.clone())))
    }

    /// Polls only if it was woken, so that a lost wake-up shows.
    fn settle(&mut self) -> Option<F::Output> {
        while self.1.0.load(SeqCst) {
            if let Poll::Ready(output) = self.poll() {
                return Some(output);
            }
        }
        None
    }
}

/// What `meanwhile` did while the other thread was frozen.
enum Meanwhile<T> {
    /// The call had no step of that number.
    TooLate,
    Returned(T),
    /// It returned only after the thaw.
    Waited,
}

fn freeze<A: Send, B: Send>(
    step: usize,
    patience: Duration,
    frozen: impl FnOnce() -> A + Send,
    meanwhile: impl FnOnce() -> B + Send,
) -> (A, Meanwhile<B>) {
    let ((has_frozen, on_freeze), (thaw, on_thaw)) = (mpsc::channel(), mpsc::channel::<()>());
    let mut steps = 0..;
    let hook = move || {
        if steps.next() == Some(step) {
            has_frozen.send(()).unwrap();
            on_thaw.recv().unwrap_err();
        }
    };
    thread::scope(|scope| {
        let frozen = scope.spawn(|| steps::before_each(hook, frozen));
        let mut outcome = Meanwhile::TooLate;
        if on_freeze.recv().is_ok() {
            let (done, on_done) = mpsc::channel();
            scope.spawn(move || drop(done.send(meanwhile())));
            outcome = on_done
                .recv_timeout(patience)
                .map_or(Meanwhile::Waited, Meanwhile::Returned);
        }
        drop(thaw);
        (frozen.join().unwrap(), outcome)
    })
}

/// Runs `trial` for step 0, 1, ... until it says that there was no such step.
fn at_every_step(mut trial: impl FnMut(usize) -> Option<()>) {
    assert!(
        (0..).map_while(&mut trial).count() > 0,
        "the call has no atomic step"
    );
}

/// `meanwhile` must return while the other thread is frozen.
fn without_waiting<A: Send, B: Send>(
    step: usize,
    frozen: impl FnOnce() -> A + Send,
    meanwhile: impl FnOnce() -> B + Send,
) -> Option<(A, B)> {
    match freeze(step, Duration::from_secs(20), frozen, meanwhile) {
        (_, Meanwhile::TooLate) => None,
        (_, Meanwhile::Waited) => panic!("a call waited for a thread frozen at step {step}"),
        (a, Meanwhile::Returned(b)) => Some((a, b)),
    }
}

#[test]
fn no_semaphore_call_waits_for_a_frozen_thread_and_nothing_is_lost() {
    let calls = [
        "enqueue",
        "release",
        "cancel",
        "swap waker",
        "add",
        "reduce",
        "close",
    ];
    for (call, closes) in calls
        .into_iter()
        .flat_map(|call| [(call, false), (call, true)])
    {
        at_every_step(|step| {
            let semaphore = &Semaphore::new(2);
            let (mut theirs, ours) = (semaphore.try_acquire().ok(), semaphore.try_acquire().ok());
            let mut their_waiter = Task::start(semaphore.acquire_many(2));
            let mut our_waiter = Task::start(semaphore.acquire());
            let frozen = || {
                match call {
                    "enqueue" => return Task::start(semaphore.acquire()),
                    "release" => theirs = None,
                    "cancel" => their_waiter = None,
                    "swap waker" => drop(their_waiter.take_if(|waiter| waiter.poll().is_ready())),
                    "add" => semaphore.add_permits(1),
                    "reduce" => semaphore.reduce_permits(1),
                    _ => semaphore.close(),
                }
                None
            };
            let meanwhile = || {
                drop((ours, semaphore.try_acquire()));
                our_waiter.take_if(|waiter| waiter.poll().is_ready());
                let newcomer = Task::start(semaphore.acquire());
                semaphore.add_permits(3);
                semaphore.reduce_permits(1);
                if closes {
                    semaphore.close();
                }
                newcomer
            };
            let (latecomer, newcomer) = without_waiting(step, frozen, meanwhile)?;
            drop(theirs);
            let mut waiters = [their_waiter, our_waiter, latecomer, newcomer];
            for _ in 0..waiters.len() {
                waiters
                    .iter_mut()
                    .for_each(|task| _ = task.take_if(|task| task.settle().is_some()));
            }
            assert!(waiters.iter().all(Option::is_none), "{call}, step {step}");
            let permits = 4 + usize::from(call == "add") - usize::from(call == "reduce");
            assert_eq!(
                semaphore.available_permits(),
                permits,
                "{call}, step {step}"
            );
            Some(())
        });
    }
}

#[test]
fn permits_that_no_waiter_asked_for_stay_acquirable() {
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let waiter = Task::start(semaphore.acquire());
        let meanwhile = || {
            semaphore.add_permits(3);
            let tried = semaphore.try_acquire_many(2).is_ok();
            (tried, Task::start(semaphore.acquire_many(2)).is_none())
        };
        assert_eq!(
            without_waiting(step, || drop(waiter), meanwhile)?.1,
            (true, true)
        );
        Some(())
    });
}

#[test]
fn a_frozen_owner_grants_nothing_that_was_reduced_meanwhile() {
    at_every_step(|step| {
        let semaphore = &Semaphore::new(1);
        let too_large = Task::start(semaphore.acquire_many(2));
        let meanwhile = || {
            semaphore.reduce_permits(1);
            Task::start(semaphore.acquire())
        };
        let ((), later) = without_waiting(step, || drop(too_large), meanwhile)?;
        assert!(
            later.expect("it has to wait").poll().is_pending(),
            "step {step}"
        );
        Some(())
    });
}

#[test]
fn a_frozen_owner_lets_nobody_overtake_an_urgent_waiter_whose_demand_was_deferred() {
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [mut normal, cancelled] = [(); 2].map(|()| Task::start(semaphore.acquire()).unwrap());
        let meanwhile = || {
            semaphore.reduce_permits(Semaphore::MAX_PERMITS);
            let urgent = Task::start(semaphore.acquire().priority(crate::Priority::High));
            semaphore.add_permits(Semaphore::MAX_PERMITS);
            semaphore.add_permits(1);
            urgent.expect("it has to wait")
        };
        let ((), mut urgent) = without_waiting(step, || drop(cancelled), meanwhile)?;
        let granted = (urgent.settle(), normal.settle());
        assert!(matches!(granted, (Some(_), None)), "step {step}");
        Some(())
    });
}

#[test]
fn no_pool_call_waits_for_a_frozen_thread_and_nothing_is_lost() {
    for call in [
        "enqueue", "finish", "cancel", "grow", "shrink", "pause", "clear", "close",
    ] {
        at_every_step(|step| {
            let pool = &Pool::builder(2).max_queued(9).build();
            let (mut theirs, ours) = (pool.try_reserve().ok(), pool.try_reserve().ok());
            let job = |weight| Task::start(pool.job().weight(weight).spawn_limited(ready(())));
            let (mut their_job, mut our_job) = (job(2), job(1));
            let frozen = || {
                match call {
                    "enqueue" => return job(1),
                    "finish" => theirs = None,
                    "cancel" => their_job = None,
                    "grow" => pool.set_limit(5),
                    "shrink" => pool.set_limit(1),
                    "pause" => {
                        pool.pause();
                        pool.resume();
                    }
                    "clear" => pool.clear(),
                    _ => pool.close(),
                }
                None
            };
            let meanwhile = || {
                drop((ours, pool.try_reserve()));
                our_job.take_if(|job| job.poll().is_ready());
                pool.pause();
                pool.set_limit(3);
                pool.clear();
                let newcomer = job(1);
                pool.resume();
                pool.close();
                (newcomer, pool.stats())
            };
            let (latecomer, (newcomer, _)) = without_waiting(step, frozen, meanwhile)?;
            drop(theirs);
            let mut jobs = [their_job, our_job, latecomer, newcomer];
            for _ in 0..jobs.len() {
                jobs.iter_mut()
                    .for_each(|job| _ = job.take_if(|job| job.settle().is_some()));
            }
            let stats = pool.stats();
            assert_eq!(
                (stats.running, stats.in_use, stats.queued),
                (0, 0, 0),
                "{call}, step {step}"
            );
            assert!(jobs.iter().all(Option::is_none) && Task::start(pool.drain()).is_none());
            Some(())
        });
    }
}

#[test]
fn a_close_or_a_clear_finds_a_map_that_is_on_its_way_into_the_queue() {
    for error in [PoolError::Closed, PoolError::Cleared] {
        at_every_step(|step| {
            let pool = &Pool::new(1);
            let _running = pool.try_reserve();
            // The input comes after the first poll, because a map ignores earlier clears.
            let (send, inputs) = smol::channel::bounded(1);
            let mut map = Task::start(pool.map_stream(inputs, ready).into_future()).unwrap();
            send.try_send(()).unwrap();
            drop(send);
            let stop = || match error {
                PoolError::Closed => pool.close(),
                _ => pool.clear(),
            };
            let (results, ()) = without_waiting(step, || map.settle(), stop)?;
            let results = results.or_else(|| map.settle());
            assert_eq!(results, Some([Err(error)].into()), "step {step}");
            Some(())
        });
    }
}

#[test]
fn a_rate_check_does_not_wait_for_a_frozen_change_of_quota() {
    at_every_step(|step| {
        let limiter = &RateLimiter::new(Quota::per_second(1).burst(3), ManualClock::new());
        let change = || limiter.set_quota(Quota::per_second(7).burst(5));
        assert_eq!(
            without_waiting(step, change, || limiter.try_acquire(1))?.1,
            Ok(())
        );
        assert_eq!(limiter.available(), 2);
        Some(())
    });
}

#[test]
fn a_half_written_change_of_quota_shows_no_tokens_that_are_not_there() {
    at_every_step(|step| {
        let limiter = &RateLimiter::new(Quota::per_second(1).burst(3), ManualClock::new());
        limiter.try_acquire(2).unwrap();
        let change = || limiter.set_quota(Quota::per_second(7).burst(5));
        let ((), available) = without_waiting(step, change, || limiter.available())?;
        assert_eq!(available, 1, "step {step}");
        Some(())
    });
}

/// The stated limits. They also show that the harness can tell a call that waits.
#[test]
fn a_frozen_owner_delays_a_queued_drop_and_a_grant() {
    const BRIEFLY: Duration = Duration::from_millis(50);
    let mut delayed = [false; 2];
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [_first, second] = [(); 2].map(|()| Task::start(semaphore.acquire()));
        let (_, dropping) = freeze(step, BRIEFLY, || semaphore.add_permits(1), || drop(second));
        delayed[0] |= matches!(dropping, Meanwhile::Waited);

        let semaphore = &Semaphore::new(0);
        let [mut first, second] = [(); 2].map(|()| Task::start(semaphore.acquire()).unwrap());
        let meanwhile = || {
            semaphore.add_permits(1);
            first.1.0.load(SeqCst)
        };
        delayed[1] |= !without_waiting(step, || drop(second), meanwhile)?.1;
        // The thawed thread does the work that was left for it.
        assert!(first.settle().is_some());
        Some(())
    });
    assert_eq!(delayed, [true; 2]);
}

#[test]
fn a_queued_drop_outwaits_the_owner_even_if_the_system_refuses_it_sleep() {
    let mut refusals = 0;
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [mut first, second, mut last] =
            [(); 3].map(|()| Task::start(semaphore.acquire()).expect("it has to wait"));
        let cancel = || refusals += steps::refusing_sleep(|| drop(second));
        let brief = Duration::from_millis(50);
        let ((), cancelled) = freeze(step, brief, || semaphore.close(), cancel);
        assert!(matches!(
            (first.settle(), last.settle()),
            (Some(Err(_)), Some(Err(_)))
        ));
        (!matches!(cancelled, Meanwhile::TooLate)).then_some(())
    });
    assert!(refusals > 0, "no drop had to wait");
}
