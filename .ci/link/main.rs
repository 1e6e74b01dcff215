//! Uses whatever the chosen features add, so that the linker must find every symbol behind it. It is
//! never run, and supplies only what the docs say that a feature needs.

#![cfg_attr(target_os = "none", no_std, no_main)]

use core::{
    future::ready,
    hint::black_box,
    pin::pin,
    task::{Context, Waker},
    time::Duration,
};

use permit_pool::{clock::*, *};

fn poll(future: impl IntoFuture) {
    let _ = black_box(pin!(future.into_future()).poll(&mut Context::from_waker(Waker::noop())));
}

fn use_timer(timer: impl Timer + Copy) {
    let quota = Quota::per_second(1);
    poll(RateLimiter::new(quota, timer).acquire(1));
    let pool = Pool::builder(1).clock(timer).rate(quota).build();
    let retry = Retry::new(Backoff::exponential(Duration::from_secs(1)));
    poll(pool.retry(retry, || ready(Err::<(), ()>(()))));
    poll(pool.retry_mut(retry, async || Err::<(), ()>(())));
}

#[derive(Clone, Copy)]
struct OwnTimer;

impl Clock for OwnTimer {
    fn now(&self) -> Duration {
        black_box(Duration::ZERO)
    }
}

impl Timer for OwnTimer {
    type Sleep = core::future::Pending<()>;

    fn sleep_until(&self, _: Duration) -> Self::Sleep {
        core::future::pending()
    }
}

#[cfg(feature = "embedded-hal-async")]
impl embedded_hal_async::delay::DelayNs for OwnTimer {
    async fn delay_ns(&mut self, _: u32) {
        core::future::pending().await
    }
}

fn main() {
    let pool = Pool::new(1);
    poll(Semaphore::new(1).acquire());
    poll(ResourcePool::new([0]).acquire());
    poll(pool.spawn_limited(ready(())));
    pool.set_limit(2);
    use_timer(OwnTimer);
    black_box(CounterClock::new(|| black_box(0), 32, 1_000).now());

    #[cfg(any(feature = "alloc", feature = "std"))]
    poll(pool.drain());
    #[cfg(all(any(feature = "alloc", feature = "std"), target_has_atomic = "ptr"))]
    poll(pool.map(0..1, ready));
    #[cfg(feature = "std")]
    black_box(KeyedRateLimiter::<u8, _>::new(Quota::per_second(1), StdClock::new()).available(&0));
    #[cfg(feature = "tokio")]
    use_timer(TokioClock::new());
    #[cfg(feature = "async-io")]
    use_timer(AsyncIoClock::new());
    #[cfg(feature = "embassy-time")]
    use_timer(EmbassyClock::new());
    #[cfg(feature = "embedded-hal-async")]
    poll(RateLimiter::new(Quota::per_second(1), OwnTimer).acquire_with_delay(1, &mut OwnTimer));
    #[cfg(feature = "quanta")]
    use_timer(QuantaClock::new().with_timer(OwnTimer));
    #[cfg(feature = "serde")]
    black_box(black_box(None::<PoolConfig>).map(|config| config.build(OwnTimer)));
    #[cfg(feature = "serde")]
    black_box("50/s".parse::<Quota>().is_ok());
    #[cfg(feature = "prometheus")]
    PoolCollector::new().insert("link", Pool::new(1).shared());
    #[cfg(all(feature = "defmt", target_os = "none"))]
    defmt::println!("{} {}", pool.stats(), pool.try_admit().err());
    #[cfg(feature = "tower")]
    black_box(tower::PoolLayer::new(pool.shared()));
    #[cfg(feature = "http")]
    let _ = black_box(Report::from_http(
        Default::default(),
        black_box(&Default::default()),
    ));
    #[cfg(feature = "http")]
    black_box(tower::HttpLayer::new(Pool::new(1).shared()));
    #[cfg(feature = "axum")]
    black_box(tower::ClientAddress::new().of::<()>(&Default::default())).ok();
}

#[cfg(target_os = "none")]
#[unsafe(no_mangle)]
extern "C" fn _start() {
    main();
}

#[cfg(target_os = "none")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

#[cfg(all(target_os = "none", any(feature = "alloc", feature = "tracing")))]
mod allocator {
    use core::alloc::{GlobalAlloc, Layout};

    #[global_allocator]
    static EXHAUSTED: Exhausted = Exhausted;
    struct Exhausted;

    // SAFETY: an allocator may always fail.
    unsafe impl GlobalAlloc for Exhausted {
        unsafe fn alloc(&self, _: Layout) -> *mut u8 {
            core::ptr::null_mut()
        }

        unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
    }
}

/// On a host, only `drain` takes a critical section.
#[cfg(all(
    feature = "critical-section",
    any(target_os = "none", feature = "alloc", feature = "std")
))]
mod section {
    struct Unused;
    critical_section::set_impl!(Unused);

    // SAFETY: the program is never run.
    unsafe impl critical_section::Impl for Unused {
        unsafe fn acquire() {}

        unsafe fn release((): ()) {}
    }
}

#[cfg(all(feature = "defmt", target_os = "none"))]
mod logger {
    #[defmt::global_logger]
    struct Silent;

    // This program has no linker script, and so lacks the defaults that `defmt.x` gives for these two.
    defmt::timestamp!("");

    #[defmt::panic_handler]
    fn panic() -> ! {
        panic!()
    }

    // SAFETY: it has no state to guard.
    unsafe impl defmt::Logger for Silent {
        fn acquire() {}

        unsafe fn flush() {}

        unsafe fn release() {}

        unsafe fn write(_: &[u8]) {}
    }
}

#[cfg(feature = "embassy-time")]
mod time_driver {
    struct Stopped;
    embassy_time_driver::time_driver_impl!(static DRIVER: Stopped = Stopped);

    impl embassy_time_driver::Driver for Stopped {
        fn now(&self) -> u64 {
            0
        }

        fn schedule_wake(&self, _: u64, _: &core::task::Waker) {}
    }
}
