//! permit-pool's pool, without a clock.

#![no_std]
#![no_main]

use core::{future::ready, hint::black_box};

use permit_pool::Pool;

static POOL: Pool = Pool::new(2);

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| black_box(&POOL).spawn_limited(ready(())))
}
