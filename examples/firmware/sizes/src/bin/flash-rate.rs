//! permit-pool's pool, with a clock and a rate.

#![no_std]
#![no_main]

use core::{future::ready, hint::black_box};

use permit_pool::{Pool, Quota, clock::EmbassyClock};

static POOL: Pool<EmbassyClock> = Pool::builder(2)
    .clock(EmbassyClock::new())
    .rate(Quota::per_second(5))
    .build();

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| black_box(&POOL).spawn_limited(ready(())))
}
