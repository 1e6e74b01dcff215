//! permit-pool's rate limiter, which is only ever checked.

#![no_std]
#![no_main]

use core::{future::ready, hint::black_box};

use permit_pool::{Quota, RateLimiter, clock::EmbassyClock};

static LIMITER: RateLimiter<EmbassyClock> =
    RateLimiter::new(Quota::per_second(5), EmbassyClock::new());

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| ready(black_box(&LIMITER).try_acquire(black_box(1))))
}
