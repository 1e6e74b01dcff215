//! On bare metal a pool skips the code of each option until the program has turned that option on.
//! This shows that every way to turn one on is noticed. Each case needs a program that has used
//! nothing else, so a run takes one: `-append NAME` tells QEMU which. With none it lists them.

#![no_std]
#![no_main]

use core::{
    alloc::{GlobalAlloc, Layout},
    cell::{Cell, UnsafeCell},
    future::{Pending, pending, ready},
    pin::{Pin, pin},
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::Duration,
};

use cortex_m_semihosting::{hprintln, nr::GET_CMDLINE, syscall1};
use permit_pool::{
    Adaptive, LatencyHistograms, Meter, Outcome, Pool, PoolBuilder, PoolClock, PoolError, Priority,
    Quota, RateLimiter, Report, SavedPool,
    clock::{Clock, Timer},
};

const SECOND: Duration = Duration::from_secs(1);
const WINDOW: Quota = Quota::fixed_window(2, SECOND);

type Case = fn(&SteppedClock);

const CASES: [(&str, Case); 17] = [
    ("shares", |clock| {
        shares(&builder(1, clock).shares(1, 1, 1).build())
    }),
    ("shares_before_clock", |clock| {
        shares(&Pool::builder(1).shares(1, 1, 1).clock(clock).build())
    }),
    ("shares_in_static", |_| {
        static POOL: Pool = Pool::builder(1).shares(1, 1, 1).build();
        shares(&POOL)
    }),
    ("try_shares", |clock| {
        shares(&builder(1, clock).try_shares(1, 1, 1).unwrap().build())
    }),
    ("max_queued", max_queued),
    ("latency", latency),
    ("adaptive", adaptive),
    ("rate", rate),
    ("rate_cost", rate_cost),
    ("meter", meter),
    ("set_rate", set_rate),
    ("pause_for", pause_for),
    ("report", report),
    ("window", |clock| {
        let pool = builder(1, clock).rate(WINDOW).build();
        window_resets(clock, || pool.try_reserve().is_ok());
    }),
    ("set_window", |clock| {
        let limiter = RateLimiter::new(Quota::per_second(2).burst(2), clock);
        limiter.set_quota(WINDOW);
        window_resets(clock, || limiter.try_acquire(1).is_ok());
    }),
    ("window_read_back", |clock| {
        let limiter = RateLimiter::new(RateLimiter::new(WINDOW, clock).quota(), clock);
        window_resets(clock, || limiter.try_acquire(1).is_ok());
    }),
    ("restore", restore),
];

struct SteppedClock(Cell<Duration>);

impl Clock for SteppedClock {
    fn now(&self) -> Duration {
        self.0.get()
    }
}

impl Timer for SteppedClock {
    type Sleep = Pending<()>;

    fn sleep_until(&self, _: Duration) -> Pending<()> {
        pending()
    }
}

fn builder(limit: usize, clock: &SteppedClock) -> PoolBuilder<&SteppedClock> {
    Pool::builder(limit).clock(clock)
}

fn poll<F: Future>(job: Pin<&mut F>) -> Poll<F::Output> {
    job.poll(&mut Context::from_waker(Waker::noop()))
}

fn finishes(job: Pin<&mut impl Future<Output = Result<(), PoolError>>>) -> bool {
    poll(job).map(Result::unwrap).is_ready()
}

fn shares(pool: &Pool<impl PoolClock>) {
    let running = pool.try_reserve().unwrap();
    let job = |priority| pool.job().priority(priority).spawn_limited(ready(()));
    let (mut first, mut second) = (pin!(job(Priority::High)), pin!(job(Priority::High)));
    let mut low = pin!(job(Priority::Low));
    assert!(!finishes(first.as_mut()) && !finishes(second.as_mut()) && !finishes(low.as_mut()));
    drop(running);
    assert!(finishes(first) && finishes(low) && finishes(second));
}

fn max_queued(clock: &SteppedClock) {
    let pool = builder(1, clock).max_queued(0).build();
    pool.pause_for(SECOND);
    // The first has an idle slot waiting for it, which puts it outside the bound.
    let mut delayed = pin!(pool.spawn_limited(ready(())));
    assert!(!finishes(delayed.as_mut()));
    let refused = poll(pin!(pool.spawn_limited(ready(()))));
    assert_eq!(refused, Poll::Ready(Err(PoolError::QueueFull)));
}

fn latency(clock: &SteppedClock) {
    static HISTOGRAMS: LatencyHistograms = LatencyHistograms::new();
    let pool = builder(1, clock).latency_in(&HISTOGRAMS).build();
    assert!(finishes(pin!(pool.spawn_limited(ready(())))));
    let latency = pool.latency().unwrap();
    assert_eq!((latency.queued.count, latency.running.count), (1, 1));
}

fn adaptive(clock: &SteppedClock) {
    let pool = builder(20, clock).adaptive(Adaptive::aimd(2..=200)).build();
    let overloaded = pool.job().outcome(|(): &()| Outcome::Overload);
    assert!(finishes(pin!(overloaded.spawn_limited(ready(())))));
    assert_eq!(pool.limit(), 18);
    // It is heavier than the limit, and so runs alone.
    assert!(finishes(pin!(
        pool.job().weight(50).spawn_limited(ready(()))
    )));
}

fn next_job_waits_a_second(pool: &Pool<&SteppedClock>, clock: &SteppedClock) {
    let mut job = pin!(pool.spawn_limited(ready(())));
    assert!(!finishes(job.as_mut()));
    clock.0.set(clock.now() + SECOND / 2);
    assert!(!finishes(job.as_mut()));
    clock.0.set(clock.now() + SECOND / 2);
    assert!(finishes(job));
}

fn rate(clock: &SteppedClock) {
    let pool = builder(1, clock).rate(Quota::per_second(1).starting_empty());
    next_job_waits_a_second(&pool.build(), clock);
}

fn rate_cost(clock: &SteppedClock) {
    let pool = builder(1, clock)
        .rate(Quota::per_second(1).burst(3))
        .build();
    assert!(finishes(pin!(
        pool.job().rate_cost(3).spawn_limited(ready(()))
    )));
    next_job_waits_a_second(&pool, clock);
}

fn meter(clock: &SteppedClock) {
    let quota = Quota::per_second(1).starting_empty();
    let pool = builder(1, clock).meter(Meter::new("bytes"), quota);
    next_job_waits_a_second(&pool.build(), clock);
}

fn set_rate(clock: &SteppedClock) {
    let pool = builder(1, clock).build();
    pool.set_rate(Quota::per_second(1).starting_empty());
    next_job_waits_a_second(&pool, clock);
}

fn pause_for(clock: &SteppedClock) {
    let pool = builder(1, clock).build();
    pool.pause_for(SECOND);
    next_job_waits_a_second(&pool, clock);
}

fn report(clock: &SteppedClock) {
    let pool = builder(1, clock).build();
    let reporting = pool
        .job()
        .report(|(): &()| Report::new(Outcome::Overload).retry_after(SECOND));
    assert!(finishes(pin!(reporting.spawn_limited(ready(())))));
    next_job_waits_a_second(&pool, clock);
}

/// A bucket would have a token after half a second.
fn window_resets(clock: &SteppedClock, passes: impl Fn() -> bool) {
    assert!(passes() && passes());
    clock.0.set(clock.now() + SECOND / 2);
    assert!(!passes());
    clock.0.set(clock.now() + SECOND / 2);
    assert!(passes() && passes() && !passes());
}

fn restore(clock: &SteppedClock) {
    // A delay of 3 s. To make it here would set the flags.
    let mut bytes = [0; 28];
    bytes[0] = 1;
    bytes[22..].copy_from_slice(&[0, 94, 208, 178, 94, 75]);
    let pool = builder(1, clock).build();
    pool.restore(SavedPool::from_bytes(&bytes).unwrap(), 2 * SECOND);
    next_job_waits_a_second(&pool, clock);
}

const HEAP_BYTES: usize = 1024;

/// Never frees.
struct Bump {
    bytes: UnsafeCell<[u8; HEAP_BYTES]>,
    used: AtomicUsize,
}

#[global_allocator]
static HEAP: Bump = Bump {
    bytes: UnsafeCell::new([0; HEAP_BYTES]),
    used: AtomicUsize::new(0),
};

// SAFETY: `bytes` is reached only through `alloc`, which hands each byte out once.
unsafe impl Sync for Bump {}

// SAFETY: a block is aligned, and lies in a stretch of `bytes` that `used` gives to it alone.
unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let room = layout.size().saturating_add(layout.align());
        let take = |used: usize| used.checked_add(room).filter(|&end| end <= HEAP_BYTES);
        let Ok(used) = self.used.fetch_update(Relaxed, Relaxed, take) else {
            return ptr::null_mut();
        };
        let start = self.bytes.get().cast::<u8>().wrapping_add(used);
        start.map_addr(|address| address.next_multiple_of(layout.align()))
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

/// The command line's last word, which is the program's path if nothing was appended.
fn argument(buffer: &mut [u8]) -> &[u8] {
    let mut block = [buffer.as_mut_ptr() as usize, buffer.len()];
    // SAFETY: the call writes at most `buffer`, and then its length into `block`.
    let status = unsafe { syscall1(GET_CMDLINE, (&raw mut block) as usize) };
    assert_eq!(status, 0);
    buffer[..block[1]]
        .rsplit(|&byte| byte == b' ')
        .next()
        .unwrap()
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let mut buffer = [0; 512];
    let argument = argument(&mut buffer);
    match CASES.iter().find(|(name, _)| name.as_bytes() == argument) {
        Some((name, case)) => {
            case(&SteppedClock(Cell::new(SECOND)));
            hprintln!("{} works", name);
        }
        None => CASES.iter().for_each(|(name, _)| hprintln!("{}", name)),
    }
    firmware::exit();
    unreachable!("QEMU has ended")
}
