//! Polls only what was woken, with foreign wakers, and keeps the futures that panic.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
};

use futures_util::{FutureExt, future::LocalBoxFuture};

use crate::foreign::*;

pub type Boxed<'a> = LocalBoxFuture<'a, ()>;

/// Not an `async` block, which would drop the future as the panic passed through it.
pub fn boxed<'a>(future: impl IntoFuture<IntoFuture: 'a, Output: 'a>) -> Boxed<'a> {
    future.into_future().map(drop).boxed_local()
}

struct Task<'a> {
    name: &'static str,
    future: Boxed<'a>,
    is_woken: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Executor<'a> {
    waiting: Vec<Task<'a>>,
    panicked: Option<Task<'a>>,
}

impl<'a> Executor<'a> {
    pub fn spawn(&mut self, name: &'static str, make: impl FnOnce() -> Boxed<'a>) {
        if let Some(future) = attempt(make) {
            self.poll(name, future);
        }
    }

    /// Each poll has a new waker.
    fn poll(&mut self, name: &'static str, future: Boxed<'a>) {
        let is_woken = Arc::default();
        let waker = foreign_waker(&is_woken);
        let mut task = Task {
            name,
            future,
            is_woken,
        };
        match attempt(|| task.future.poll_unpin(&mut Context::from_waker(&waker))) {
            Some(Poll::Pending) => self.waiting.push(task),
            Some(Poll::Ready(())) => _ = attempt(|| drop(task)),
            None => self.panicked = Some(task),
        }
        safely(|| drop(waker));
    }

    /// Woken or not.
    pub fn poll_all(&mut self) {
        for task in std::mem::take(&mut self.waiting) {
            self.poll(task.name, task.future);
        }
    }

    pub fn settle(&mut self) {
        for _ in 0..1000 {
            let is_woken = |task: &Task<'_>| task.is_woken.load(SeqCst);
            let Some(index) = self.waiting.iter().position(is_woken) else {
                return;
            };
            let task = self.waiting.remove(index);
            self.poll(task.name, task.future);
        }
        panic!("{:?} keep waking", self.waiting());
    }

    pub fn cancel(&mut self, name: &str) {
        if let Some(index) = self.waiting.iter().position(|task| task.name == name) {
            let task = self.waiting.remove(index);
            attempt(|| drop(task));
        }
    }

    pub fn waiting(&self) -> Vec<&'static str> {
        self.waiting.iter().map(|task| task.name).collect()
    }

    /// Polls the future that panicked once more, which may panic again, and drops it.
    pub fn poll_and_drop_the_panicked(&mut self) {
        if let Some(mut task) = self.panicked.take() {
            let cx = &mut Context::from_waker(Waker::noop());
            drop(catch_unwind(AssertUnwindSafe(|| {
                task.future.poll_unpin(cx)
            })));
        }
    }
}
