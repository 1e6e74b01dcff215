//! Wakers that call back in, or panic.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{RawWaker, RawWakerVTable, Waker},
};

use permit_pool::{Pool, Semaphore};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Clone,
    Wake,
    Drop,
}

/// Runs a closure at the first event of one kind. `std::task::Wake` has no hook for `clone`.
struct Hook {
    on: Event,
    action: std::sync::Mutex<Option<Box<dyn FnOnce() + Send>>>,
    wakes: AtomicUsize,
}

impl Hook {
    fn new(on: Event, action: impl FnOnce() + Send + 'static) -> Arc<Self> {
        let action: Box<dyn FnOnce() + Send> = Box::new(action);
        Arc::new(Self {
            on,
            action: Some(action).into(),
            wakes: AtomicUsize::new(0),
        })
    }

    fn fire(&self, event: Event) {
        self.wakes
            .fetch_add(usize::from(event == Event::Wake), SeqCst);
        let action = self.action.lock().unwrap().take_if(|_| event == self.on);
        action.into_iter().for_each(|action| action());
    }

    fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Option<F::Output> {
        fn borrow<'a>(hook: *const ()) -> &'a Hook {
            // SAFETY: a waker's data is an `Arc<Hook>` that is alive during the call.
            unsafe { &*hook.cast() }
        }
        fn own(hook: *const ()) -> Arc<Hook> {
            // SAFETY: each clone holds one count, and is consumed once.
            unsafe { Arc::from_raw(hook.cast()) }
        }
        static VTABLE: RawWakerVTable = RawWakerVTable::new(
            |hook| {
                borrow(hook).fire(Event::Clone);
                // SAFETY: as in `borrow`.
                unsafe { Arc::increment_strong_count(hook.cast::<Hook>()) };
                RawWaker::new(hook, &VTABLE)
            },
            |hook| own(hook).fire(Event::Wake),
            |hook| borrow(hook).fire(Event::Wake),
            |hook| own(hook).fire(Event::Drop),
        );
        // SAFETY: the vtable keeps the contract, and this waker, which holds no count, is not dropped.
        let waker =
            std::mem::ManuallyDrop::new(unsafe { Waker::new(Arc::as_ptr(self).cast(), &VTABLE) });
        match poll_with(future, &waker) {
            std::task::Poll::Ready(output) => Some(output),
            std::task::Poll::Pending => None,
        }
    }
}

#[test]
fn a_replaced_waker_whose_drop_adds_a_permit_wakes_its_successor() {
    static SEMAPHORE: Semaphore = Semaphore::new(0);
    let mut task = Task::new(SEMAPHORE.acquire());
    let hook = Hook::new(Event::Drop, || SEMAPHORE.add_permits(1));
    assert!(hook.poll(task.future.as_mut()).is_none());
    assert!(task.poll().is_ready() || task.finish().is_ok());
    assert_eq!((Arc::strong_count(&hook), hook.wakes.load(SeqCst)), (1, 0));
}

#[test]
fn wakers_may_call_back_in_at_any_event() {
    type Call = fn(&Semaphore);
    let calls: [(Call, usize); 4] = [
        (|s| drop(s.try_acquire()), 0),
        (|s| s.add_permits(1), 1),
        (|s| s.close(), 0),
        (|s| drop(Task::new(s.acquire()).poll()), 0),
    ];
    for (event, (call, added)) in [Event::Clone, Event::Wake, Event::Drop]
        .into_iter()
        .flat_map(|e| calls.map(|c| (e, c)))
    {
        let semaphore = Arc::new(Semaphore::new(0));
        let inner = semaphore.clone();
        let hook = Hook::new(event, move || call(&inner));
        let mut hooked = Box::pin(semaphore.acquire());
        let early = hook.poll(hooked.as_mut());
        let mut behind = Task::new(semaphore.acquire());
        let behind_waits = behind.poll().is_pending();
        if early.is_none() && event != Event::Drop {
            semaphore.add_permits(1);
            assert_eq!(hook.wakes.load(SeqCst), 1, "{event:?}");
            assert!(hook.poll(hooked.as_mut()).is_some());
        } else {
            semaphore.add_permits(usize::from(early.is_some()));
        }
        let still_to_add = usize::from(early.is_none() && event == Event::Drop);
        drop((early, hooked));
        semaphore.add_permits(still_to_add);
        assert!(
            hook.action.lock().unwrap().is_none(),
            "the hook did not run"
        );
        if behind_waits {
            drop(behind.finish());
        }
        assert_eq!(semaphore.available_permits(), 1 + added, "{event:?}");
        assert_eq!(Arc::strong_count(&hook), 1);
    }
}

#[test]
fn wakers_that_panic_in_wake_cost_the_others_nothing() {
    for (count, panicking) in [(3, vec![1]), (100, vec![1]), (100, vec![0, 15, 16, 99])] {
        let semaphore = Semaphore::new(0);
        let hook = |n| {
            Hook::new(
                Event::Wake,
                if panicking.contains(&n) {
                    || panic!("in wake")
                } else {
                    || ()
                },
            )
        };
        let mut waiters: Vec<_> = (0..count)
            .map(|n| (hook(n), Box::pin(semaphore.acquire())))
            .collect();
        assert!(
            waiters
                .iter_mut()
                .all(|(hook, future)| hook.poll(future.as_mut()).is_none())
        );
        assert_eq!(panic_message(|| semaphore.add_permits(count)), "in wake");
        for (hook, future) in &mut waiters {
            assert_eq!((hook.wakes.load(SeqCst), Arc::strong_count(hook)), (1, 1));
            assert!(hook.poll(future.as_mut()).unwrap().is_ok());
        }
        assert_eq!(semaphore.available_permits(), count);
    }
}

#[test]
fn a_waker_that_panics_in_clone_takes_no_permit_or_place() {
    let semaphore = Semaphore::new(1);
    let hook = Hook::new(Event::Clone, || panic!("in clone"));
    let mut task = Task::new(semaphore.acquire_many(2));
    assert_eq!(
        panic_message(|| hook.poll(task.future.as_mut())),
        "in clone"
    );
    assert_eq!(semaphore.available_permits(), 1);

    // And when it was to replace another waker, that one stands.
    task.assert_waiting();
    let hook = Hook::new(Event::Clone, || panic!("in clone"));
    assert_eq!(
        panic_message(|| hook.poll(task.future.as_mut())),
        "in clone"
    );
    semaphore.add_permits(1);
    assert!(task.finish().is_ok());

    let pool = Pool::builder(1).max_queued(1).build();
    let slot = pool.try_reserve().unwrap();
    let hook = Hook::new(Event::Clone, || panic!("in clone"));
    assert_eq!(
        panic_message(|| hook.poll(pin!(pool.spawn_limited(async {})))),
        "in clone"
    );
    drop(slot);
    assert_idle(&pool);
}

#[test]
fn a_waker_that_panics_in_drop_still_leaves_the_queue() {
    let semaphore = Semaphore::new(1);
    let hook = Hook::new(Event::Drop, || panic!("in drop"));
    let mut large = Box::pin(semaphore.acquire_many(2));
    assert!(hook.poll(large.as_mut()).is_none());
    let mut small = Task::waiting(semaphore.acquire());
    assert_eq!(panic_message(|| drop(large)), "in drop");
    assert!(small.finish().is_ok());
}

#[test]
fn only_the_latest_waker_is_woken_and_the_same_one_is_not_cloned_again() {
    let semaphore = Semaphore::new(0);
    let mut task = Task::waiting(semaphore.acquire());
    let hook = Hook::new(Event::Wake, || ());
    assert!(hook.poll(task.future.as_mut()).is_none());
    assert_eq!(task.wakes.clones(), 0);
    assert!(hook.poll(task.future.as_mut()).is_none());
    assert_eq!(Arc::strong_count(&hook), 2);
    semaphore.add_permits(1);
    assert_eq!((task.is_woken(), hook.wakes.load(SeqCst)), (false, 1));
}
