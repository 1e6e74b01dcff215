//! A pool with every condition, with or without keys, and a record of what its jobs have used.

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
    pool: SharedPool<ForeignClock>,
    keyed: Option<Keyed>,
    pub cancels_at: Duration,
    pub queue_timeout: Duration,
    starts: Cell<u32>,
    starts_of_first_key: Cell<u32>,
    refunds: Cell<u32>,
}

impl World {
    /// Its buckets are empty, and any table is full of idle keys.
    pub fn new(has_keys: bool) -> Self {
        let clock = ForeignClock::default();
        let pool = Pool::builder(LIMIT)
            .max_queued(50)
            .clock(clock.clone())
            .rate(quota(1))
            .meter(CALLS, quota(1))
            .meter(BYTES, quota(ESTIMATE))
            .adaptive(Adaptive::aimd(LIMIT..=LIMIT))
            .latency_in(&HISTOGRAMS)
            .build()
            .shared();
        let keyed = has_keys.then(|| {
            let keyed = Keyed::with_hasher(pool.clone(), PerKey::new(1), ForeignHasher);
            keyed.set_max_keys(2).unwrap();
            keyed.set_key(ForeignKey(0), PerKey::new(1).rate(quota(1)));
            for idle in [8, 9] {
                drop(keyed.job().key(&ForeignKey(idle)));
            }
            keyed
        });
        let world = Self {
            clock,
            pool,
            keyed,
            cancels_at: HOUR,
            queue_timeout: HOUR,
            starts: Cell::new(0),
            starts_of_first_key: Cell::new(0),
            refunds: Cell::new(0),
        };
        assert_eq!(world.tokens(), [0; 3]);
        world
    }

    pub fn pool(&self) -> &SharedPool<ForeignClock> {
        &self.pool
    }

    pub fn has_keys(&self) -> bool {
        self.keyed.is_some()
    }

    pub fn keyed(&self) -> &Keyed {
        self.keyed.as_ref().expect("the way needs keys")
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

    fn tokens(&self) -> [u32; 3] {
        [
            self.pool().rate_available().unwrap(),
            self.pool().meter_available(CALLS).unwrap(),
            self.pool().meter_available(BYTES).unwrap(),
        ]
    }

    /// A report that a panic cuts short may go without its refund.
    #[track_caller]
    pub fn assert_nothing_is_held(&self, may_miss_a_refund: bool) {
        assert_idle(self.pool());
        assert_eq!(self.pool().stats().between_attempts, 0);
        let seconds = self.clock.0.now().as_secs() as u32;
        if let Some(keyed) = &self.keyed {
            for key in KEYS.iter().map(|key| keyed.key_stats(key)) {
                assert_eq!((key.running, key.in_use, key.queued), (0, 0, 0));
            }
            let left = seconds - self.starts_of_first_key.get();
            assert_eq!(keyed.key_stats(&KEYS[0]).tokens, Some(left));
        }
        let (left, [rate, calls, bytes]) = (seconds - self.starts(), self.tokens());
        assert_eq!([rate, calls], [left, left]);
        let missing = ESTIMATE * left + self.refunds.get() - bytes;
        assert!(missing <= may_miss_a_refund.into(), "{missing} bytes");
    }

    /// No claim, hold, offer or key is left to keep the least urgent job from any slot.
    #[track_caller]
    pub fn assert_all_can_be_had(&self) {
        self.clock.0.advance(10 * SECOND);
        match &self.keyed {
            Some(keyed) => assert_slots_pass_on(|key| keyed.job().key(&ForeignKey(key))),
            None => assert_slots_pass_on(|_| self.pool.job()),
        }
    }
}

#[track_caller]
fn assert_slots_pass_on<P: PoolHandle>(job_of_key: impl Fn(usize) -> Job<P>) {
    let job = |key| job_of_key(key).priority(Priority::Low);
    let slots = [5, 6].map(|key| job(key).try_reserve().unwrap());
    let mut queued = Task::waiting(job(0).reserve());
    drop(slots);
    assert!(queued.finish().is_ok());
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
