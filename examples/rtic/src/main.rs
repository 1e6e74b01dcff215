//! Two tasks and an interrupt handler share a rate, and then jobs share a pool, with no allocator.
//!
//! `cargo run --release` runs it in QEMU on a Cortex-M3. `docs/rtic.md` explains it.

#![no_std]
#![no_main]

mod time;

use panic_semihosting as _;
use permit_pool::{Pool, Quota, RateLimiter, clock::CounterClock};
use time::{CLOCK, MonoTimer};

/// Ten packets a second.
static AIRTIME: RateLimiter<&CounterClock> = RateLimiter::new(Quota::per_second(10), &CLOCK);

/// One transfer at a time, and five started a second.
static BUS: Pool<MonoTimer> = Pool::builder(1)
    .clock(MonoTimer)
    .rate(Quota::per_second(5))
    .build();

#[rtic::app(device = lm3s6965, dispatchers = [SSI0, QEI0])]
mod app {
    use core::{future::pending, time::Duration};

    use cortex_m_semihosting::{debug, hprintln};
    use permit_pool::{PoolError, clock::Clock};
    use rtic_monotonics::systick::prelude::*;

    use crate::{AIRTIME, BUS, CLOCK, time::Mono};

    #[shared]
    struct Shared {}

    #[local]
    struct Local {}

    #[init]
    fn init(cx: init::Context) -> (Shared, Local) {
        Mono::start(cx.core.SYST, 12_000_000);
        keep_time::spawn().unwrap();
        telemetry::spawn().unwrap();
        alarm::spawn().unwrap();
        (Shared {}, Local {})
    }

    /// The clock must be read in each turn of its counter, even if nothing is sent for that long.
    #[task(priority = 1)]
    async fn keep_time(_: keep_time::Context) {
        loop {
            CLOCK.now();
            Mono::delay(24.hours()).await;
        }
    }

    #[task(priority = 1)]
    async fn telemetry(_: telemetry::Context) {
        for _ in 0..4 {
            AIRTIME.acquire_with_delay(1, &mut Mono).await.unwrap();
            log("telemetry");
        }
        transfers::spawn().unwrap();
    }

    /// It pre-empts `telemetry`, but takes its turn for tokens.
    #[task(priority = 2)]
    async fn alarm(_: alarm::Context) {
        Mono::delay(150.millis()).await;
        // Stands in for a press of the button.
        rtic::pend(lm3s6965::Interrupt::GPIOA);
        AIRTIME.acquire_with_delay(1, &mut Mono).await.unwrap();
        log("alarm");
    }

    /// A handler cannot wait, so it only checks.
    #[task(binds = GPIOA, priority = 3)]
    fn button(_: button::Context) {
        match AIRTIME.try_acquire(1) {
            Ok(()) => log("button"),
            Err(_) => log("button refused"),
        }
    }

    #[task(priority = 1)]
    async fn transfers(_: transfers::Context) {
        let job = BUS.job().timeout(Duration::from_millis(50));
        assert_eq!(
            job.spawn_limited(pending::<()>()).await,
            Err(PoolError::Timeout)
        );
        log("transfer timed out");
        BUS.spawn_limited(async { log("transfer") }).await.unwrap();
        debug::exit(debug::EXIT_SUCCESS);
    }

    fn log(event: &str) {
        hprintln!("{:>4} ms  {}", Mono::now().ticks(), event);
    }
}
