//! What programs written against the release in `.ci/baseline` rely on, and cargo-semver-checks
//! cannot see: auto traits of generic and opaque types, `const` construction and sizes.
#![cfg(not(loom))]

use std::{
    cell::Cell,
    future::{IntoFuture, Ready, ready},
    ops::Range,
    panic::{RefUnwindSafe, UnwindSafe},
    time::Duration,
};

use futures_util::stream;
use http::{Request, Response};
use permit_pool::{clock::*, job::*, tower::*, *};

/// A timer with no size and every auto trait, so that only our own types are measured.
#[derive(Clone, Copy)]
struct Stopped;

impl Clock for Stopped {
    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

impl Timer for Stopped {
    type Sleep = std::future::Pending<()>;

    fn sleep_until(&self, _: Duration) -> Self::Sleep {
        std::future::pending()
    }
}

type Timed = &'static Pool<Stopped>;
type Echo = ::tower::util::ServiceFn<fn(u8) -> Attempt>;
type Attempt = Ready<Result<u8, u8>>;

type Keyed = KeyedPool<String, Stopped>;
type Clients = KeyedRateLimiter<u8, Stopped>;
type App = ::tower::util::ServiceFn<fn(Request<()>) -> Ready<Result<Response<String>, u8>>>;
type OfRequest<T> = fn(&Request<()>) -> T;

fn attempt(n: u8) -> Attempt {
    ready(Ok(n))
}

#[test]
#[cfg(target_pointer_width = "64")]
fn pools_and_jobs_with_a_clock_stay_small() {
    macro_rules! at_most {
        ($($bytes:literal $type:ty;)*) => {
            [$((stringify!($type), size_of::<$type>(), $bytes)),*]
        };
    }
    let sizes = at_most! {
        16 PoolError;
        912 Pool<Stopped>;
        72 Job<Timed>;
        104 Slot<Timed>;
        104 Slot<Timed, Watched>;
        288 Reserve<Timed>;
        304 Run<Timed, Ready<()>>;
        304 Limited<Timed, Ready<()>>;
        304 Limited<Timed, Ready<()>, NoSignal, Watched>;
        440 Retrying<Timed, fn() -> Attempt, Attempt>;
    };
    let grown = Vec::from_iter(sizes.iter().filter(|(_, size, bound)| size > bound));
    assert!(grown.is_empty(), "(type, size, bound): {grown:?}");
}

#[test]
fn statics_are_built_at_compile_time() {
    const SECOND: Duration = Duration::from_secs(1);
    const QUOTA: Quota = Quota::new(5, SECOND).burst(3);
    const BACKOFF: Backoff = Backoff::exponential(SECOND)
        .max(SECOND)
        .jitter(false)
        .seed(1);
    const _: [Quota; 3] = [
        Quota::per_second(1),
        Quota::per_minute(1),
        Quota::per_hour(1).starting_empty(),
    ];
    const _: Retry<fn(&u8) -> Verdict> = Retry::new(BACKOFF)
        .attempts(2)
        .time_limit(SECOND)
        .when(|_| Verdict::Stop);
    static _THINGS: [ResourcePool<String, 1>; 2] =
        [ResourcePool::new([String::new()]), ResourcePool::empty()];
    const _: LatencyCheckpoint = LatencyCheckpoint::new();
    const _: (StdClock, AsyncIoClock) = (StdClock::new(), AsyncIoClock::new());
    const _: CounterClock = CounterClock::new(|| 0, 32, 1_000);
    const _: Quota = Quota::in_any_window(5, SECOND, 2);
    const _: Meter = Meter::new("tokens");
    const _: Report = Report::new(Outcome::from_http(http::StatusCode::OK)).retry_after(SECOND);
    const _: PerKey = PerKey::new(1).rate(QUOTA).max_queued(1).share(2);
    const _: Retry = Retry::new(BACKOFF).after_timeout(false);
    const _: Result<Quota, InvalidSetting> = Quota::try_new(0, SECOND);

    static SEMAPHORES: [Semaphore; 2] = [
        Semaphore::new(1),
        Semaphore::const_new(Semaphore::MAX_PERMITS),
    ];
    static LIMITER: RateLimiter<Stopped> = RateLimiter::new(QUOTA, Stopped);
    static HISTOGRAMS: LatencyHistograms = LatencyHistograms::new();
    static PLAIN: Pool = Pool::new(Pool::MAX_LIMIT);
    static BOUNDED: Pool = Pool::builder(2).max_queued(1).shares(3, 2, 1).build();
    static RATED: Pool<Stopped> = Pool::builder(3)
        .clock(Stopped)
        .rate(QUOTA)
        .max_retry_after(SECOND)
        .retry_budget(RetryBudget::new(10, 10))
        .latency_in(&HISTOGRAMS)
        .adaptive(Adaptive::aimd(1..=9))
        .build();
    static MEASURED: Pool<TokioClock> = Pool::builder(4)
        .clock(TokioClock::new())
        .latency()
        .adaptive(Adaptive::gradient(1..=9))
        .build();

    assert_eq!(
        SEMAPHORES.each_ref().map(Semaphore::available_permits),
        [1, Semaphore::MAX_PERMITS]
    );
    assert_eq!(LIMITER.available(), 3);
    assert_eq!(
        [
            PLAIN.limit(),
            BOUNDED.limit(),
            RATED.limit(),
            MEASURED.limit()
        ],
        [Pool::MAX_LIMIT, 2, 3, 4]
    );
}

// From here on, to compile is to pass.

/// A bare associated type of `PoolHandle` in a job's fields would defeat this proof.
fn _a_generic_caller_can_prove_a_job_send<P>(job: Job<P>) -> impl Future + Send
where
    P: PoolHandle<Clock: PoolClock<Sleep: Send>> + Send,
{
    job.spawn_limited(async {})
}

fn _a_generic_caller_can_prove_every_other_way_in_send<P>(job: fn() -> Job<P>)
where
    P: PoolHandle<Clock: PoolClock<Sleep: Send>> + Send,
{
    fn send(_: impl Send) {}
    let map = || job().map(0..1, attempt);
    send(job().reserve());
    send(job().try_reserve().map(|slot| slot.run(async {})));
    send(map().into_future());
    send(map().ordered());
    send(map().unordered());
    send(map().inline::<2>());
    send(map().fail_fast());
    send(map().for_each(|_| ready(())));
}

fn _a_generic_caller_can_prove_a_retry_send<P, C>(job: Job<P>, retry: Retry) -> impl Send
where
    P: PoolHandle<Clock = C> + Send,
    C: Timer<Sleep: Send>,
{
    job.retry(retry, || attempt(0))
}

/// Each of the types has each of the traits.
macro_rules! types_are {
    ($traits:tt: $($type:ty),* $(,)?) => { $(types_are!(@ $traits $type);)* };
    (@ [$($trait:path),*] $type:ty) => { static_assertions::assert_impl_all!($type: $($trait),*); };
}

types_are! { [Send, Sync, Unpin, UnwindSafe, RefUnwindSafe]:
    Semaphore, SemaphorePermit<'static>, OwnedSemaphorePermit, AcquireError, TryAcquireError,
    Priority, Quota, Refusal, Adaptive, Backoff, Outcome, Retry, Retry<fn(&u8) -> Verdict>, Verdict,
    Latency, LatencyCheckpoint, LatencyHistograms, Percentiles, PoolError, Stats,
    NoClock, StdClock, ManualClock, ManualSleep, TokioClock, AsyncIoClock, AsyncIoSleep,
    Iter<Range<u8>>, NoRetry, RateCost, Unweighted, AnyError, AnyOutput, NoSignal, Unwatched, Watched,
    Pool, PoolBuilder, SharedPool, PoolLayer, PoolService<Echo>, PlainJob,
    InvalidSetting, RetryBudget, Meter, MeterName, Report, Reporter<fn(&u8) -> Report>, Denial, Refusals,
    PerKey, KeyStats, HistogramSnapshot, Extras, Frontier<u8>, Feed<u8>, PushError<u8>,
    PoolConfig, KeyedPoolConfig, ConfigError, ParseQuotaError, PoolCollector,
    SavedLimiter, SavedPool, SavedKeys<String>, SavedStateError,
    CounterClock, QuantaClock, QuantaClock<Stopped>,
    BackpressureLayer<SharedPool>, BackpressureService<Echo, SharedPool>,
    HttpLayer<SharedPool>, HttpService<App, SharedPool>, SlotBody<String, SharedPool>, EmptyBody,
    ClientAddress, LayerCollector,
}
#[cfg(not(lean))]
types_are! { [Send, Sync, Unpin, UnwindSafe, RefUnwindSafe]: NoPeer }
#[cfg(feature = "embassy-time")]
types_are! { [Send, Sync, Unpin, UnwindSafe, RefUnwindSafe]: EmbassyClock, EmbassySleep }
types_are! { [Send, Sync, UnwindSafe, RefUnwindSafe]:
    Acquire<'static>, AcquireOwned, ResponseFuture<Echo, u8, Attempt, NoClock, NoSignal, Unwatched>,
    BackpressureFuture<Attempt, SharedPool>,
}
types_are! { [Send, Sync, Unpin, UnwindSafe]:
    RateLimiter<Stopped>, KeyedRateLimiter<String, Stopped>, Pool<Stopped>, PoolBuilder<Stopped>,
}
types_are! { [Send, Sync, Unpin]:
    SharedPool<Stopped>, PoolLayer<Stopped>, PoolService<Echo, Stopped>, Keyed,
    SecondKeys<String, Stopped>, Upstreams<Stopped>, Via<Keyed>,
    BackpressureLayer<Keyed>, BackpressureService<Echo, Keyed>,
    HttpLayer<Keyed>, HttpService<App, Keyed>, SlotBody<String, Keyed>, Rejection,
    RateLayer<Clients, OfRequest<u8>, OfRequest<u32>>, RateService<App, Clients, OfRequest<u8>, OfRequest<u32>>,
    RateDecision, Checked<Ready<RateDecision>>, RateFuture<App, (), Ready<RateDecision>, EmptyBody>,
}
types_are! { [Send, Sync]:
    ResourcePool<Cell<u8>, 2>, ResourceGuard<'static, u8>, AcquireResource<'static, Cell<u8>>,
    AcquireTokens<'static, Stopped>, Frontier<Cell<u8>>, Feed<Cell<u8>>,
    BackpressureFuture<Attempt, Keyed>, ReserveVia<Keyed>,
    RunVia<Keyed, fn(usize) -> Attempt, Attempt>, RetryVia<Keyed, fn(usize) -> Attempt, Attempt>,
    HttpFuture<App, (), SharedPool, Unwatched, EmptyBody>, HttpFuture<App, (), Keyed, Watched, EmptyBody>,
    KeyedRateLimiter<Cell<u8>, Stopped>,
    ResponseFuture<Echo, u8, Attempt, Stopped, NoSignal, Unwatched>,
}

/// Each of the values, whose types need have no names, has each of the traits.
macro_rules! values_are {
    ([$($trait:path),*]: $($value:expr),* $(,)?) => {{
        fn check(_: impl Sized $(+ $trait)*) {}
        $(check($value);)*
    }};
}

/// Everything made from a handle has these traits, and is `Unpin` unless it holds a queue node.
macro_rules! jobs_are {
    ([$($trait:path),*]: $($handle:ty),*) => { jobs_are!(@each [$($trait),*] $($handle),*); };
    (@each $traits:tt $($handle:ty),*) => { $(jobs_are!(@one $traits $handle);)* };
    (@one [$($trait:path),*] $handle:ty) => {
        types_are! { [Unpin, $($trait),*]:
            Job<$handle>, Job<$handle, Ready<()>, Watched>, Slot<$handle>, Slot<$handle, Watched>,
            KeptSlot<$handle>, Drain<$handle>, Map<$handle, Iter<Range<u8>>, fn(u8) -> Attempt>,
        }
        types_are! { [$($trait),*]:
            Reserve<$handle>, Reserve<$handle, Ready<()>, Watched>, Run<$handle, Attempt>,
            Limited<$handle, Attempt>, Limited<$handle, Attempt, Ready<()>, Watched>,
            Retrying<$handle, fn() -> Attempt, Attempt>, KeepSlot<$handle, fn() -> Attempt, Attempt>,
        }
        const _: fn(Job<$handle>) = |job| {
            values_are!([$($trait),*]: job.clone().map(0..1, attempt).inline::<2>());
            heap_forms_are!([Send, Sync, Unpin]: job.clone().map(0..1, attempt));
        };
    };
}

macro_rules! heap_forms_are {
    ($traits:tt: $map:expr) => {
        values_are! { $traits:
            $map.into_future(), $map.ordered(), $map.unordered(), $map.fail_fast(),
            $map.for_each(|_| ready(())), $map.try_for_each(|_| ready(Ok::<(), u8>(()))),
        }
    };
}

jobs_are!([Send, Sync, UnwindSafe, RefUnwindSafe]: &'static Pool, SharedPool);
jobs_are!([Send, Sync]: Timed, SharedPool<Stopped>, Keyed, &'static Keyed);

fn _a_map_with_every_option_keeps_its_traits(pool: Timed, retry: Retry) {
    let map = || {
        let job = pool.job().timeout(Duration::ZERO).cancel_on(ready(()));
        let map = job.map_stream(stream::iter(0..1), attempt);
        map.weight_by(|_| 1).retry(retry)
    };
    heap_forms_are!([Send, Sync, Unpin]: map());
    values_are!([Send, Sync]: map().inline::<2>());
}

fn _a_keyed_map_with_every_option_keeps_its_traits(hosts: Keyed, retry: Retry) {
    let map = || {
        let map = hosts.map(0..1, attempt).key_by(u8::to_string);
        let map = map.cost_by(Meter::new("tokens"), |_| 1).label_by(|&n| n);
        map.on_unstarted(drop).retry(retry)
    };
    values_are!([Send, Sync, Unpin]: map().into_future(), map().ordered(), map().unordered());
}

fn _a_map_asks_only_send_of_its_jobs(pool: Timed) {
    let map = || pool.map(0..1, |n| async move { Ok::<_, u8>(Cell::new(n)) });
    heap_forms_are!([Send, Unpin]: map());
    values_are!([Send]: map().inline::<2>());
}

fn _a_keyed_wait_can_cross_threads(limiter: &KeyedRateLimiter<String, Stopped>) {
    values_are!([Send, Sync]: limiter.acquire("key", 1));
}

fn _a_paced_stream_can_be_a_requests_body(
    limiter: std::sync::Arc<RateLimiter<Stopped>>,
) -> impl Send + Sync + 'static {
    limiter.pace_owned(stream::iter(0..1), |_| 1)
}

fn _a_task_can_lend_what_it_owns(pool: Timed, retry: Retry, mut log: Vec<u8>) -> impl Send {
    let attempt = async move || {
        log.push(0);
        attempt(0).await
    };
    let body = async |_| {};
    async move {
        let _ = pool.retry_mut(retry, attempt).await;
        pool.map(0..1, ready).for_each_inline::<2>(body).await;
    }
}
