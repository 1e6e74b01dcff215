//! A pool with every condition, and a record of what its jobs have used.

use std::{
    cell::Cell,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use permit_pool::{
    clock::{Clock, ManualSleep, Timer},
    job::{PoolHandle, Watched},
    *,
};

use crate::{foreign::*, support::*};

pub const SECOND: Duration = ms(1000);
pub const HOUR: Duration = ms(3_600_000);
const LIMIT: usize = 2;

/// A job costs one of these, and `ESTIMATE` bytes.
const CALLS: Meter = Meter::new("calls");
pub const BYTES: Meter = Meter::new("bytes");
pub const ESTIMATE: u32 = 3;

/// It never fills in a story, so that every token can be accounted for.
const fn quota(per_second: u32) -> Quota {
    Quota::per_second(per_second).burst(1000).starting_empty()
}

/// The first has a rate of its own, and stays. The others come and go.
pub static KEYS: [ForeignKey; 3] = [ForeignKey(0), ForeignKey(1), ForeignKey(2)];

static HISTOGRAMS: LatencyHistograms = LatencyHistograms::new();

pub type Keyed = KeyedPool<ForeignKey, ForeignClock, ForeignHasher>;

pub struct World {
    pub clock: ForeignClock,
    pub keyed: Keyed,
    pub cancels_at: Duration,
    pub queue_timeout: Duration,
    starts: Cell<u32>,
    starts_of_first_key: Cell<u32>,
    refunds: Cell<u32>,
}

impl World {
    /// Its buckets are empty, and its table is full of idle keys.
    pub fn new() -> Self {
        let clock = ForeignClock::default();
        let pool = Pool::builder(LIMIT)
            .max_queued(50)
            .clock(clock.clone())
            .rate(quota(1))
            .meter(CALLS, quota(1))
            .meter(BYTES, quota(ESTIMATE))
            .adaptive(Adaptive::aimd(LIMIT..=LIMIT))
            .latency_in(&HISTOGRAMS)
            .build();
        let keyed = Keyed::with_hasher(pool, PerKey::new(1), ForeignHasher);
        keyed.set_max_keys(2).unwrap();
        keyed.set_key(ForeignKey(0), PerKey::new(1).rate(quota(1)));
        for idle in [8, 9] {
            drop(keyed.job().key(&ForeignKey(idle)));
        }
        let world = Self {
            clock,
            keyed,
            cancels_at: HOUR,
            queue_timeout: HOUR,
            starts: Cell::new(0),
            starts_of_first_key: Cell::new(0),
            refunds: Cell::new(0),
        };
        assert_eq!(world.tokens(), [0; 4]);
        world
    }

    pub fn pool(&self) -> &SharedPool<ForeignClock> {
        self.keyed.pool()
    }

    pub fn starts(&self) -> u32 {
        self.starts.get()
    }

    /// Gives a job every option.
    pub fn options<P: PoolHandle<Clock = ForeignClock>>(
        &self,
        job: Job<P>,
    ) -> Job<P, Signal, Watched> {
        job.cost(BYTES, ESTIMATE)
            .queue_timeout(self.queue_timeout)
            .timeout(HOUR)
            .cancel_on(Signal(self.clock.0.sleep_until(self.cancels_at)))
    }

    /// The first thing that a job's own code does.
    pub fn note_start(&self, key: Option<usize>) {
        self.starts.set(self.starts.get() + 1);
        let of_key = &self.starts_of_first_key;
        of_key.set(of_key.get() + u32::from(key == Some(0)));
    }

    /// A job that has been made ahead, and starts when it is first polled.
    pub fn work(&self, key: Option<usize>) -> Work<'_> {
        Work {
            world: self,
            unstarted: Some(key),
            sleep: None,
            output: Ok(()),
        }
    }

    /// A job that is made as it starts.
    pub fn start_work(&self, key: Option<usize>, output: Result<(), ()>) -> Work<'_> {
        self.note_start(key);
        self.make_work(output)
    }

    /// A job whose start has been noted.
    pub fn make_work(&self, output: Result<(), ()>) -> Work<'_> {
        call("make");
        Work {
            world: self,
            unstarted: None,
            sleep: None,
            output,
        }
    }

    /// It refunds one byte, and imposes a delay.
    pub fn report(&self) -> Report {
        self.refunds.set(self.refunds.get() + 1);
        Report::new(Outcome::Success)
            .cost(BYTES, ESTIMATE - 1)
            .retry_after(SECOND)
    }

    pub fn reporter<T>(&self) -> impl Fn(&T) -> Report + Copy {
        move |_| {
            call("report");
            self.report()
        }
    }

    /// Has the pool look at its queue and its conditions afresh, and changes nothing.
    pub fn recheck(&self) {
        self.pool().set_rate(quota(1));
    }

    fn tokens(&self) -> [u32; 4] {
        [
            self.pool().rate_available().unwrap(),
            self.pool().meter_available(CALLS).unwrap(),
            self.keyed.key_stats(&KEYS[0]).tokens.unwrap(),
            self.pool().meter_available(BYTES).unwrap(),
        ]
    }

    /// A report that a panic cuts short may go without its refund.
    #[track_caller]
    pub fn assert_nothing_is_held(&self, may_miss_a_refund: bool) {
        assert_idle(self.pool());
        assert_eq!(self.pool().stats().between_attempts, 0);
        for key in KEYS.iter().map(|key| self.keyed.key_stats(key)) {
            assert_eq!((key.running, key.in_use, key.queued), (0, 0, 0));
        }
        let seconds = self.clock.0.now().as_secs() as u32;
        let (left, [rate, calls, key, bytes]) = (seconds - self.starts(), self.tokens());
        assert_eq!(
            [rate, calls, key],
            [left, left, seconds - self.starts_of_first_key.get()]
        );
        let missing = ESTIMATE * left + self.refunds.get() - bytes;
        assert!(missing <= may_miss_a_refund.into(), "{missing} bytes");
    }

    /// No claim, hold, offer or key is left to keep the least urgent job from any slot.
    #[track_caller]
    pub fn assert_all_can_be_had(&self) {
        self.clock.0.advance(10 * SECOND);
        let job = |key| {
            self.keyed
                .job()
                .key(&ForeignKey(key))
                .priority(Priority::Low)
        };
        let slots = [5, 6].map(|key| job(key).try_reserve().unwrap());
        let mut queued = Task::waiting(job(0).reserve());
        drop(slots);
        assert!(queued.finish().is_ok());
    }
}

/// It takes two seconds.
pub struct Work<'a> {
    world: &'a World,
    unstarted: Option<Option<usize>>,
    sleep: Option<ManualSleep>,
    output: Result<(), ()>,
}

impl Future for Work<'_> {
    type Output = Result<(), ()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(key) = self.unstarted.take() {
            self.world.note_start(key);
        }
        call("Job::poll");
        let clock = &self.world.clock.0;
        let start = || clock.sleep_until(clock.now() + 2 * SECOND);
        ready!(Pin::new(self.sleep.get_or_insert_with(start)).poll(cx));
        Poll::Ready(self.output)
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        call("Job::drop");
    }
}

pub struct Signal(ManualSleep);

impl Future for Signal {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        call("Signal::poll");
        Pin::new(&mut self.0).poll(cx)
    }
}

/// Two attempts, a second apart.
pub fn twice() -> Retry<impl Fn(&()) -> Verdict> {
    let backoff = Backoff::exponential(SECOND).jitter(false);
    Retry::new(backoff).attempts(2).when(|_: &()| {
        call("when");
        Verdict::Backoff
    })
}
