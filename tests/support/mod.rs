//! Futures that are polled by hand, and an executor on virtual time.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use permit_pool::{
    Pool,
    clock::{Clock, ManualClock, Timer},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Fewer under Miri, which is a thousand times slower.
pub const fn many(count: usize) -> usize {
    if cfg!(miri) {
        count.div_ceil(1000)
    } else {
        count
    }
}

#[derive(Default)]
pub struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Wakes {
    /// How many clones of the waker exist.
    pub fn clones(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }
}

/// A future with a waker of its own.
pub struct Task<F> {
    pub future: Pin<Box<F>>,
    pub wakes: Arc<Wakes>,
}

impl<F: Future> Task<F> {
    pub fn new(future: impl IntoFuture<IntoFuture = F>) -> Self {
        Self {
            future: Box::pin(future.into_future()),
            wakes: Arc::default(),
        }
    }

    /// Polls once, and expects it to wait.
    #[track_caller]
    pub fn waiting(future: impl IntoFuture<IntoFuture = F>) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending(), "it did not wait");
        task
    }

    pub fn poll(&mut self) -> Poll<F::Output> {
        self.wakes.0.store(0, SeqCst);
        self.future
            .as_mut()
            .poll(&mut Context::from_waker(&self.wakes.clone().into()))
    }

    /// Since the start of the last poll.
    pub fn is_woken(&self) -> bool {
        self.wakes.0.load(SeqCst) > 0
    }

    /// Polls for as long as it is woken, as an executor would.
    pub fn settle(&mut self) -> Option<F::Output> {
        while self.is_woken() {
            if let Poll::Ready(output) = self.poll() {
                return Some(output);
            }
        }
        None
    }

    /// Expects it to have been woken, and to finish.
    #[track_caller]
    pub fn finish(&mut self) -> F::Output {
        self.settle().expect("it was not woken, or did not finish")
    }

    /// Expects it to wait still, even if polled without cause.
    #[track_caller]
    pub fn assert_waiting(&mut self) {
        assert!(self.poll().is_pending(), "it did not wait");
    }
}

/// The output of a future that must not wait.
#[track_caller]
pub fn now<F: IntoFuture>(future: F) -> F::Output {
    match Task::new(future).poll() {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("it waited"),
    }
}

pub fn poll_with<F: Future>(future: Pin<&mut F>, waker: &Waker) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(waker))
}

#[track_caller]
pub fn panic_message<T>(call: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(call))
        .err()
        .expect("it did not panic");
    let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
    text.or_else(|| payload.downcast_ref().cloned())
        .expect("the panic has a message")
}

/// Virtual time, which jumps to the next deadline whenever nothing can run.
#[derive(Clone, Default)]
pub struct Sim(pub ManualClock);

impl Sim {
    pub fn clock(&self) -> ManualClock {
        self.0.clone()
    }

    pub fn pool(&self, limit: usize) -> Pool<ManualClock> {
        Pool::builder(limit).clock(self.clock()).build()
    }

    pub fn millis(&self) -> u64 {
        self.0.now().as_millis() as u64
    }

    /// Sleeps from the first poll on, and returns the time of that poll.
    pub async fn work(&self, millis: u64) -> u64 {
        let started = self.millis();
        self.0.sleep_until(self.0.now() + ms(millis)).await;
        started
    }

    #[track_caller]
    pub fn run<F: IntoFuture>(&self, future: F) -> F::Output {
        let mut task = Task::new(future);
        loop {
            if let Poll::Ready(output) = task.poll() {
                return output;
            }
            while !task.is_woken() {
                let deadline = self
                    .0
                    .next_deadline()
                    .expect("deadlock: nothing is left to wake it");
                self.0.advance(deadline - self.0.now());
            }
        }
    }
}

/// Counts how much is inside at once.
#[derive(Default)]
pub struct Gauge {
    inside: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    pub fn enter(&self, weight: usize) -> impl Drop + Send + use<'_> {
        self.peak
            .fetch_max(self.inside.fetch_add(weight, SeqCst) + weight, SeqCst);
        scopeguard::guard((), move |()| _ = self.inside.fetch_sub(weight, SeqCst))
    }

    pub fn inside(&self) -> usize {
        self.inside.load(SeqCst)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }
}

/// Nothing is running, queued or outstanding, and the whole limit can be had.
#[track_caller]
pub fn assert_idle<C: permit_pool::PoolClock>(pool: &Pool<C>) {
    let stats = pool.stats();
    assert_eq!((stats.running, stats.in_use, stats.queued), (0, 0, 0));
    now(pool.drain());
}
