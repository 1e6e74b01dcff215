//! A clock, a waker, a hasher and a key, of which any one call can be made to panic.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    hash::{BuildHasher, DefaultHasher, Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, RawWaker, RawWakerVTable, Waker},
    time::Duration,
};

use permit_pool::clock::{Clock, ManualClock, ManualSleep, Timer};

thread_local! {
    /// How many more calls return before one panics.
    static FUSE: Cell<Option<usize>> = const { Cell::new(None) };
    static PANICKED_IN: RefCell<BTreeSet<&'static str>> = const { RefCell::new(BTreeSet::new()) };
}

struct Planted;

/// Marks a call into foreign code.
pub fn call(name: &'static str) {
    match FUSE.get() {
        Some(0) => {
            FUSE.set(None);
            PANICKED_IN.with_borrow_mut(|names| names.insert(name));
            resume_unwind(Box::new(Planted));
        }
        left => FUSE.set(left.map(|left| left - 1)),
    }
}

/// Runs `story` with a panic in its first foreign call, then in its second, and so on to the last.
/// Returns the kinds of call that panicked.
pub fn panic_in_turn(story: impl Fn()) -> Vec<&'static str> {
    for calls in 0.. {
        FUSE.set(Some(calls));
        story();
        if FUSE.take().is_some() {
            break;
        }
    }
    PANICKED_IN.take().into_iter().collect()
}

/// Whether the panic has come. It is also true under `safely`.
pub fn has_panicked() -> bool {
    FUSE.get().is_none()
}

/// `None` if the planted panic came in it. Any other panic fails the test.
pub fn attempt<T>(step: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(step)) {
        Ok(value) => Some(value),
        Err(payload) if payload.is::<Planted>() => None,
        Err(payload) => resume_unwind(payload),
    }
}

/// Its calls are not counted, and do not panic.
pub fn safely<T>(step: impl FnOnce() -> T) -> T {
    let fuse = FUSE.take();
    let value = step();
    FUSE.set(fuse);
    value
}

#[derive(Clone, Default)]
pub struct ForeignClock(pub ManualClock);

impl Clock for ForeignClock {
    fn now(&self) -> Duration {
        call("Clock::now");
        self.0.now()
    }
}

impl Timer for ForeignClock {
    type Sleep = ForeignSleep;

    fn sleep_until(&self, at: Duration) -> ForeignSleep {
        call("Timer::sleep_until");
        ForeignSleep(self.0.sleep_until(at))
    }

    fn tick(&self) -> Duration {
        call("Timer::tick");
        self.0.tick()
    }
}

pub struct ForeignSleep(ManualSleep);

impl Future for ForeignSleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        call("Sleep::poll");
        Pin::new(&mut self.0).poll(cx)
    }
}

impl Drop for ForeignSleep {
    fn drop(&mut self) {
        call("Sleep::drop");
    }
}

/// A waker that sets `is_woken`, even if it then panics.
pub fn foreign_waker(is_woken: &Arc<AtomicBool>) -> Waker {
    static VTABLE: RawWakerVTable = RawWakerVTable::new(
        |flag| {
            call("Waker::clone");
            // SAFETY: each waker owns one count of the `Arc` that it points to.
            unsafe { Arc::increment_strong_count(flag.cast::<AtomicBool>()) };
            RawWaker::new(flag, &VTABLE)
        },
        |flag| {
            // SAFETY: this waker's count is given up here.
            unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, SeqCst);
            call("Waker::wake");
        },
        |flag| {
            // SAFETY: this waker's count keeps the flag alive.
            unsafe { &*flag.cast::<AtomicBool>() }.store(true, SeqCst);
            call("Waker::wake");
        },
        |flag| {
            // SAFETY: this waker's count is given up here.
            unsafe { Arc::decrement_strong_count(flag.cast::<AtomicBool>()) };
            call("Waker::drop");
        },
    );
    // SAFETY: the functions above keep a waker's contract for a pointer from `Arc::into_raw`.
    unsafe { Waker::new(Arc::into_raw(is_woken.clone()).cast(), &VTABLE) }
}

pub struct ForeignHasher;

impl BuildHasher for ForeignHasher {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        call("BuildHasher::build_hasher");
        DefaultHasher::new()
    }
}

/// All have one hash, so they meet in one shard, which has to compare them and to grow.
pub struct ForeignKey(pub usize);

impl Hash for ForeignKey {
    fn hash<H: Hasher>(&self, _: &mut H) {
        call("Key::hash");
    }
}

impl PartialEq for ForeignKey {
    fn eq(&self, other: &Self) -> bool {
        call("Key::eq");
        self.0 == other.0
    }
}

impl Eq for ForeignKey {}

impl Clone for ForeignKey {
    fn clone(&self) -> Self {
        call("Key::to_owned");
        Self(self.0)
    }
}

impl Drop for ForeignKey {
    fn drop(&mut self) {
        call("Key::drop");
    }
}
