//! Leaving the queue while another thread is frozen.

use core::{
    cell::Cell,
    future::ready,
    panic::AssertUnwindSafe,
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};
use std::{
    boxed::Box,
    panic::catch_unwind,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    task::Wake,
    thread::{self, Scope, ScopedJoinHandle},
    time::Instant,
};

use super::{Meanwhile, Task, at_every_step, freeze, without_waiting};
use crate::{
    AcquireOwned, Pool, Priority, Semaphore,
    queue::{Request, Waiter},
    sync::steps,
};

/// Only a test that is failing waits this long.
const FOR_EVER: Duration = Duration::from_secs(10);
const BRIEFLY: Duration = Duration::from_millis(50);

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

fn queued_with(semaphore: &Semaphore, on_wake: impl Fn() + Send + Sync + 'static) -> impl Sized {
    let mut waiter = Box::pin(semaphore.acquire());
    let waker = Arc::new(OnWake(on_wake)).into();
    let cx = &mut Context::from_waker(&waker);
    assert!(waiter.as_mut().poll(cx).is_pending());
    waiter
}

/// A thread that has returned, or is frozen just before it parks.
struct Dropper<'scope> {
    is_parking: bool,
    thaw: mpsc::Sender<()>,
    thread: ScopedJoinHandle<'scope, ()>,
}

impl<'scope> Dropper<'scope> {
    fn start(scope: &'scope Scope<'scope, '_>, call: impl FnOnce() + Send + 'scope) -> Self {
        let ((parks, on_park), (thaw, on_thaw)) = (mpsc::channel(), mpsc::channel());
        let hook = move || {
            parks.send(()).unwrap();
            // Not `recv`, which would use the thread's park token.
            while on_thaw.try_recv() == Err(mpsc::TryRecvError::Empty) {
                thread::yield_now();
            }
        };
        let thread = scope.spawn(|| steps::before_parking(hook, call));
        let is_parking = on_park.recv().is_ok();
        Self {
            is_parking,
            thaw,
            thread,
        }
    }

    /// Says whether the thread had to park.
    fn finish(self) -> bool {
        drop(self.thaw);
        self.thread.join().unwrap();
        self.is_parking
    }
}

fn queued(semaphore: &Semaphore) -> Pin<Box<Waiter<&Semaphore>>> {
    let request = Request {
        need: 1,
        priority: Priority::Normal,
        mark: (),
    };
    let mut waiter = Box::pin(Waiter::new(semaphore));
    let cx = &mut Context::from_waker(Waker::noop());
    assert!(waiter.as_mut().poll_to_end(request, cx).is_pending());
    waiter
}

#[test]
fn trying_to_cancel_never_waits_and_says_whether_the_waiter_has_left() {
    for added in [1, 2] {
        let mut seen = [false; 2];
        at_every_step(|step| {
            let semaphore = &Semaphore::new(0);
            let mut first = Task::start(semaphore.acquire()).unwrap();
            let mut second = queued(semaphore);
            let try_cancel = || second.as_mut().try_cancel();
            let ((), has_left) =
                without_waiting(step, || semaphore.add_permits(added), try_cancel)?;
            seen[usize::from(has_left)] = true;
            assert_eq!(second.is_waiting(), !has_left, "step {step}");
            assert!(second.as_mut().try_cancel(), "step {step}");
            assert!(first.settle().is_some(), "step {step}");
            assert_eq!(semaphore.available_permits(), added, "step {step}");
            Some(())
        });
        assert_eq!(seen, [true; 2]);
    }
}

#[test]
fn the_newest_waiter_leaves_without_owning_the_lists() {
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [oldest, mut middle, newest] =
            [(); 3].map(|()| Task::start(semaphore.acquire()).unwrap());
        let meanwhile = || {
            drop(oldest);
            semaphore.add_permits(1);
        };
        without_waiting(step, || drop(newest), meanwhile)?;
        assert!(middle.settle().is_some(), "step {step}");
        assert_eq!(semaphore.available_permits(), 1, "step {step}");
        Some(())
    });
}

#[test]
fn the_owner_unlinks_the_nodes_of_parked_drops_and_does_not_wait_for_them() {
    let mut parked = 0;
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [large, larger, mut small] =
            [2, 3, 1].map(|need| Task::start(semaphore.acquire_many(need)).unwrap());
        thread::scope(|scope| {
            // The last one's node is still in the inbox, under its request.
            let meanwhile = || {
                [large, larger, Task::start(semaphore.acquire()).unwrap()]
                    .map(|waiter| Dropper::start(scope, || drop(waiter)))
            };
            let ((), droppers) = without_waiting(step, || semaphore.add_permits(1), meanwhile)?;
            assert!(small.settle().is_some(), "step {step}");
            assert_eq!(semaphore.available_permits(), 1, "step {step}");
            parked = parked.max(droppers.map(Dropper::finish).map(u32::from).iter().sum());
            Some(())
        })
    });
    assert_eq!(parked, 3);
}

#[test]
fn a_parked_drop_gives_back_what_the_owner_granted_it() {
    let mut has_parked = false;
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [first, mut second] = [(); 2].map(|()| Task::start(semaphore.acquire()).unwrap());
        thread::scope(|scope| {
            let meanwhile = || Dropper::start(scope, || drop(first));
            let ((), dropper) = without_waiting(step, || semaphore.add_permits(1), meanwhile)?;
            has_parked |= dropper.finish();
            assert!(second.settle().is_some(), "step {step}");
            assert_eq!(semaphore.available_permits(), 1, "step {step}");
            Some(())
        })
    });
    assert!(has_parked);
}

#[test]
fn a_pool_judges_by_its_latest_clear_the_jobs_that_arrive_with_a_parked_drop() {
    let mut has_parked = false;
    at_every_step(|step| {
        let pool = &Pool::new(1);
        let running = pool.try_reserve();
        let job = || Task::start(pool.spawn_limited(ready(()))).unwrap();
        thread::scope(|scope| {
            let meanwhile = || {
                pool.clear();
                let (dropped, kept) = (job(), job());
                (Dropper::start(scope, || drop(dropped)), kept)
            };
            let ((), (dropper, mut kept)) = without_waiting(step, || pool.resume(), meanwhile)?;
            assert_eq!(pool.stats().queued, 1, "step {step}");
            has_parked |= dropper.finish();
            drop(running);
            assert_eq!(kept.settle(), Some(Ok(())), "step {step}");
            Some(())
        })
    });
    assert!(has_parked);
}

#[test]
fn a_parked_drop_leaves_the_park_token_to_its_caller() {
    let mut has_parked = false;
    at_every_step(|step| {
        let semaphore = &Semaphore::new(0);
        let [_first, second] = [(); 2].map(|()| Task::start(semaphore.acquire()));
        let drop_inside_block_on = || {
            thread::current().unpark();
            drop(second);
            let start = Instant::now();
            thread::park_timeout(FOR_EVER);
            assert!(start.elapsed() < FOR_EVER, "the wake-up was lost");
        };
        thread::scope(|scope| {
            let meanwhile = || Dropper::start(scope, drop_inside_block_on);
            let ((), dropper) = without_waiting(step, || semaphore.add_permits(1), meanwhile)?;
            has_parked |= dropper.finish();
            Some(())
        })
    });
    assert!(has_parked);
}

/// The waker may need a lock that the dropping thread holds.
#[test]
fn a_parked_drop_is_woken_before_any_waker_runs() {
    std::thread_local! {
        static ON_DROP: Cell<Option<mpsc::Receiver<()>>> = const { Cell::new(None) };
    }
    let wait_for_the_drop = || {
        if let Some(on_drop) = ON_DROP.take() {
            assert_eq!(on_drop.recv_timeout(FOR_EVER), Ok(()));
        }
    };
    let has_waited = (0..20).any(|step| {
        let semaphore = &Semaphore::new(0);
        let _first = queued_with(semaphore, wait_for_the_drop);
        let second = Task::start(semaphore.acquire());
        let (dropped, on_drop) = mpsc::channel();
        let add = || {
            ON_DROP.set(Some(on_drop));
            semaphore.add_permits(1);
        };
        let meanwhile = || {
            drop(second);
            _ = dropped.send(());
        };
        matches!(freeze(step, BRIEFLY, add, meanwhile).1, Meanwhile::Waited)
    });
    assert!(has_waited);
}

#[test]
fn a_drop_can_wait_in_the_destructor_of_a_thread_local() {
    std::thread_local! {
        static WAITER: Cell<Option<Task<AcquireOwned>>> = const { Cell::new(None) };
    }
    let mut has_waited = false;
    at_every_step(|step| {
        let semaphore = &Arc::new(Semaphore::new(0));
        let [mut first, second] = [(); 2].map(|()| Task::start(semaphore.clone().acquire_owned()));
        let end_a_thread = || thread::spawn(|| WAITER.set(second)).join().unwrap();
        let ((), outcome) = freeze(step, BRIEFLY, || semaphore.add_permits(1), end_a_thread);
        has_waited |= matches!(outcome, Meanwhile::Waited);
        assert!(first.as_mut().unwrap().settle().is_some(), "step {step}");
        assert_eq!(semaphore.available_permits(), 1, "step {step}");
        (!matches!(outcome, Meanwhile::TooLate)).then_some(())
    });
    assert!(has_waited);
}

/// The drop finds its node granted only once it owns the lists, and then wakes a waker that panics.
#[test]
fn a_drop_that_is_granted_at_the_last_moment_survives_the_panic_of_another_waker() {
    let mut has_panicked = false;
    at_every_step(|step| {
        let semaphore = Arc::new(Semaphore::new(0));
        let first = Task::start(semaphore.acquire());
        let second = queued_with(&semaphore, || panic!("a faulty waker"));
        let (adder, added) = (semaphore.clone(), Arc::new(AtomicUsize::new(0)));
        let (count, mut steps) = (added.clone(), 0_usize..);
        let add_twice = move || {
            if steps
                .next()
                .is_some_and(|now| now == step || now == step + 1)
            {
                count.fetch_add(1, SeqCst);
                drop(catch_unwind(|| adder.add_permits(1)));
            }
        };
        let drop_first = || catch_unwind(AssertUnwindSafe(|| drop(first))).is_err();
        has_panicked |= steps::before_each(add_twice, drop_first);
        drop(second);
        let added = added.load(SeqCst);
        assert_eq!(semaphore.available_permits(), added, "step {step}");
        (added > 0).then_some(())
    });
    assert!(has_panicked);
}
