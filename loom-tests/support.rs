use std::{
    pin::Pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release, SeqCst},
        },
    },
    task::{Context, Poll, Wake, Waker},
};

use loom::{cell::Cell, thread};

/// Explores every execution of `body` with up to `preemptions` of them.
pub fn model(preemptions: usize, body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 5_000;
    builder.check(body);
}

/// loom's threads share one real thread, so an `Rc` can carry state and adds no ordering.
pub fn spawn<S: 'static, T: 'static>(
    shared: &Rc<S>,
    work: impl FnOnce(&S) -> T + 'static,
) -> thread::JoinHandle<T> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

/// Plain memory. loom fails the model if two uses of it are not ordered.
pub struct Data(Cell<usize>);

impl Data {
    pub fn new() -> Self {
        Self(Cell::new(0))
    }

    pub fn touch(&self) -> usize {
        self.0.replace(self.0.get() + 1)
    }
}

/// Orders a wake-up before the poll that it causes, as executors do, and nothing else: loom does
/// not see std's types.
#[derive(Default)]
struct Signal {
    ordering: loom::sync::atomic::AtomicUsize,
    woken: AtomicBool,
    parked: std::sync::Mutex<Option<thread::Thread>>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.ordering.fetch_add(1, Release);
        self.woken.store(true, SeqCst);
        let parked = self.parked.lock().unwrap().take();
        parked.iter().for_each(thread::Thread::unpark);
    }
}

pub struct Task<F> {
    future: Pin<Box<F>>,
    signal: Arc<Signal>,
    waker: Waker,
}

impl<F: Future> Task<F> {
    pub fn new(future: impl IntoFuture<IntoFuture = F>) -> Self {
        let signal = Arc::new(Signal::default());
        Self {
            future: Box::pin(future.into_future()),
            waker: signal.clone().into(),
            signal,
        }
    }

    pub fn waiting(future: impl IntoFuture<IntoFuture = F>) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending());
        task
    }

    pub fn change_waker(&mut self) {
        self.signal = Arc::default();
        self.waker = self.signal.clone().into();
    }

    pub fn poll(&mut self) -> Poll<F::Output> {
        if self.signal.woken.swap(false, SeqCst) {
            self.signal.ordering.fetch_add(0, Acquire);
        }
        self.future
            .as_mut()
            .poll(&mut Context::from_waker(&self.waker))
    }

    pub fn is_woken(&self) -> bool {
        self.signal.woken.load(SeqCst)
    }

    /// Polls only when woken, and parks in between.
    pub fn wait(mut self) -> F::Output {
        loop {
            while !self.is_woken() {
                *self.signal.parked.lock().unwrap() = Some(thread::current());
                thread::park();
            }
            if let Poll::Ready(output) = self.poll() {
                return output;
            }
        }
    }

    /// Polls at once, woken or not, and then waits.
    pub fn finish(mut self) -> F::Output {
        match self.poll() {
            Poll::Ready(output) => output,
            Poll::Pending => self.wait(),
        }
    }
}

pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    Task::new(future).finish()
}

/// Polls for as long as the task is woken, and does not park.
pub fn settle<F: Future>(task: &mut Task<F>) -> Option<F::Output> {
    while task.is_woken() {
        if let Poll::Ready(output) = task.poll() {
            return Some(output);
        }
    }
    None
}
