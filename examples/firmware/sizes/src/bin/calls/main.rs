//! Prints what each call costs: its instructions, its longest stretch with interrupts off, and its stack.

#![no_std]
#![no_main]

mod probe;

use core::{
    future::{Pending, pending, poll_fn},
    hint::black_box,
    pin::{Pin, pin},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::Duration,
};

use cortex_m_semihosting::{debug, hprintln};
use permit_pool::{
    Pool, Quota, RateLimiter, Semaphore,
    clock::{Clock, Timer},
};
use probe::Cost;
use sizes as _;

/// Twice as many as one stretch can wake.
const WAITERS: usize = 32;

static SECONDS: AtomicU32 = AtomicU32::new(1000);
static MAY_FINISH: AtomicBool = AtomicBool::new(false);
static HAS_RUN: AtomicBool = AtomicBool::new(false);

struct SteppedClock;

impl Clock for SteppedClock {
    fn now(&self) -> Duration {
        Duration::from_secs(SECONDS.load(Relaxed).into())
    }
}

impl Timer for SteppedClock {
    type Sleep = Pending<()>;

    fn sleep_until(&self, _: Duration) -> Pending<()> {
        pending()
    }
}

fn work() -> impl Future<Output = ()> {
    poll_fn(|_| {
        HAS_RUN.store(true, Relaxed);
        match MAY_FINISH.swap(false, Relaxed) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    })
}

fn report(name: &str, cost: Cost) {
    let Cost {
        instructions,
        masked,
        stack,
    } = cost;
    hprintln!(
        "  {:<22} {:>12} {:>14} {:>5}",
        name,
        instructions,
        masked,
        stack
    );
}

fn report_call(name: &str, mut call: impl FnMut()) {
    report(name, Cost::of(&mut call));
}

/// Polls the job, and checks whether that reaches its work.
fn poll(job: Pin<&mut Option<impl Future>>, runs: bool) -> Cost {
    let mut job = job.as_pin_mut().unwrap();
    let mut cx = Context::from_waker(black_box(Waker::noop()));
    let cost = Cost::of(&mut || _ = black_box(job.as_mut().poll(&mut cx)));
    assert_eq!(HAS_RUN.swap(false, Relaxed), runs);
    cost
}

fn nth<T>(jobs: Pin<&mut [T]>, index: usize) -> Pin<&mut T> {
    // SAFETY: nothing is moved out of the slice.
    unsafe { jobs.map_unchecked_mut(|jobs| &mut jobs[index]) }
}

/// Takes jobs through a limiter of one slot. `grant` adds 16 slots, and `refuse` ends every wait.
#[inline(never)]
fn measure<F: Future>(has_rate: bool, job: impl Fn() -> F, grant: impl Fn(), refuse: impl Fn()) {
    let mut jobs: Pin<&mut [Option<F>]> = pin!([const { None }; 4 + 16 + WAITERS]);
    let mut begin = |index| {
        nth(jobs.as_mut(), index).set(Some(job()));
        poll(nth(jobs.as_mut(), index), index == 0)
    };
    report("start", begin(0));
    let queueing = (1..4 + 16 + WAITERS).map(begin);
    report("queue", queueing.fold(Cost::default(), Cost::max));
    report_call("cancel", || nth(jobs.as_mut(), 2).set(None));

    MAY_FINISH.store(true, Relaxed);
    report("finish and hand over", poll(nth(jobs.as_mut(), 0), true));
    if has_rate {
        report("wait for a token", poll(nth(jobs.as_mut(), 1), false));
        SECONDS.fetch_add(1, Relaxed);
    }
    report("start after waiting", poll(nth(jobs.as_mut(), 1), true));
    report_call("add 16 slots", grant);
    report_call("refuse all", refuse);
}

#[cortex_m_rt::entry]
fn main() -> ! {
    probe::start(cortex_m::Peripherals::take().unwrap().SYST);
    hprintln!("{:<24} instructions interrupts off stack", "");

    hprintln!("Semaphore");
    let semaphore = Semaphore::new(1);
    let semaphore = black_box(&semaphore);
    let job = || async {
        let _permit = semaphore.acquire().await;
        work().await;
    };
    measure(
        false,
        job,
        || semaphore.add_permits(16),
        || semaphore.close(),
    );

    hprintln!("Pool");
    let pool = Pool::new(1);
    let pool = black_box(&pool);
    let job = || pool.spawn_limited(work());
    measure(false, job, || pool.set_limit(17), || pool.clear());

    hprintln!("Pool with a rate");
    static RATED: Pool<SteppedClock> = Pool::builder(1)
        .clock(SteppedClock)
        .rate(Quota::per_second(1))
        .build();
    let pool = black_box(&RATED);
    let job = || pool.spawn_limited(work());
    measure(true, job, || pool.set_limit(17), || pool.clear());

    hprintln!("RateLimiter");
    let limiter = RateLimiter::new(Quota::per_second(3), SteppedClock);
    let limiter = black_box(&limiter);
    report_call("try_acquire, passing", || {
        assert!(limiter.try_acquire(1).is_ok())
    });
    report_call("try_acquire, refused", || {
        assert!(limiter.try_acquire(1).is_err())
    });
    let quota = black_box(Quota::per_minute(7).burst(5));
    report_call("set_quota", || limiter.set_quota(quota));

    debug::exit(debug::EXIT_SUCCESS);
    unreachable!("QEMU has ended")
}
