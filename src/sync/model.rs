//! loom's stand-ins for `native.rs`.

use core::{
    cell::{Cell, RefCell},
    mem,
    ops::Deref,
    task::Waker,
};
use std::{rc::Rc, vec::Vec};

pub(crate) use loom::sync::atomic::fence;
pub(super) use loom::thread;
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize,
    },
};

/// Small, so that three waiters overflow it.
pub(crate) const WAKE_BATCH: usize = 2;

/// Small, so that three jobs need two pages.
pub(crate) const PAGE_ENTRIES: usize = 2;

/// loom treats SeqCst accesses as AcqRel, and only a fence as SeqCst.
pub(crate) fn between_seq_cst_accesses() {
    loom::sync::atomic::fence(super::Ordering::SeqCst);
}

/// A guess only saves a failed exchange, and loom would explore each stale value that it could have.
pub(crate) fn hint<T>(_: impl FnOnce() -> T) -> Option<T> {
    None
}

/// loom reports a failed model by a panic, which must reach the test harness.
pub(crate) fn abort_on_panic<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// loom does not see memory being freed. So dropping this cell writes to it, and a use of a node
/// that is not ordered before the node's end shows as a data race.
pub(crate) struct NodeUnsafeCell<T>(UnsafeCell<T>);

impl<T> NodeUnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }
}

impl<T> Deref for NodeUnsafeCell<T> {
    type Target = UnsafeCell<T>;

    fn deref(&self) -> &UnsafeCell<T> {
        &self.0
    }
}

impl<T> Drop for NodeUnsafeCell<T> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.with_mut(|_| ());
        }
    }
}

/// A `Cell` with the same check.
pub(crate) struct NodeCell<T>(NodeUnsafeCell<T>);

impl<T> NodeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(NodeUnsafeCell::new(value))
    }

    #[track_caller]
    pub(crate) fn take(&self) -> T
    where
        T: Default,
    {
        // SAFETY: the pointer is to our own value, and loom panics if another thread may be using it.
        self.0.with_mut(|value| mem::take(unsafe { &mut *value }))
    }
}

impl<T: Copy> NodeCell<T> {
    #[track_caller]
    pub(crate) fn get(&self) -> T {
        // SAFETY: the pointer is to our own value, and loom panics if another thread may be writing.
        self.0.with(|value| unsafe { *value })
    }

    #[track_caller]
    pub(crate) fn set(&self, new: T) {
        // SAFETY: the pointer is to our own value, and loom panics if another thread may be using it.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// loom cannot see inside the atomic-waker crate.
pub(crate) struct AtomicWaker(loom::future::AtomicWaker);

impl AtomicWaker {
    pub(crate) fn new() -> Self {
        Self(loom::future::AtomicWaker::new())
    }

    pub(crate) fn register(&self, waker: &Waker) {
        self.0.register_by_ref(waker);
    }

    pub(crate) fn wake(&self) {
        self.0.wake();
    }

    pub(crate) fn take(&self) -> Option<Waker> {
        self.0.take_waker()
    }
}

std::thread_local! {
    // A model's threads share one real thread. loom does not see this list, so it adds no
    // ordering to the executions in which nobody waits.
    static PARKED: RefCell<Vec<thread::Thread>> = const { RefCell::new(Vec::new()) };
}

/// Parks instead of spinning, because a model with two spinning threads never ends.
pub(crate) struct SpinWait;

impl SpinWait {
    pub(crate) fn new() -> Self {
        Self
    }

    /// So a drop goes straight to its request.
    pub(crate) fn is_spinning(&self) -> bool {
        false
    }

    /// Must directly follow the failed attempt on the list: loom switches threads only at atomic
    /// operations, so `relieve` cannot then slip in between.
    pub(crate) fn wait(&mut self) {
        let id = thread::current().id();
        PARKED.with_borrow_mut(|parked| parked.push(thread::current()));
        thread::park();
        PARKED.with_borrow_mut(|parked| parked.retain(|thread| thread.id() != id));
    }

    pub(crate) fn relieve() {
        PARKED.take().iter().for_each(thread::Thread::unpark);
    }
}

/// loom's `unpark` orders memory, even for a thread that never parks, and so would hide a missing
/// ordering. This one is called only for a thread that is parked.
#[derive(Clone)]
pub(crate) struct Parker(Rc<Cell<Option<thread::Thread>>>);

pub(crate) type Unparker = Parker;

impl Parker {
    pub(crate) const CAN_PARK: bool = true;

    pub(crate) fn new() -> Option<Self> {
        Some(Self(Rc::default()))
    }

    pub(crate) fn unparker(&self) -> Option<Unparker> {
        Some(self.clone())
    }

    pub(crate) fn park_until(self, is_over: impl Fn() -> bool) {
        while !is_over() {
            // `unpark` consumes the other clone. If that is gone, the unpark has already happened, and
            // this thread must not park.
            if Rc::strong_count(&self.0) == 1 {
                thread::yield_now();
            } else {
                self.0.set(Some(thread::current()));
                thread::park();
            }
        }
    }

    pub(crate) fn unpark(self) {
        self.0.take().iter().for_each(thread::Thread::unpark);
    }
}

pub(super) fn thread_waker(make: fn() -> Waker) -> Waker {
    make()
}
