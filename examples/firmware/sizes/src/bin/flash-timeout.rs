//! permit-pool's pool, with a clock and a timeout, and no rate.

#![no_std]
#![no_main]

use core::{future::poll_fn, hint::black_box, task::Poll, time::Duration};

use permit_pool::{Pool, clock::EmbassyClock};

static POOL: Pool<EmbassyClock> = Pool::builder(2).clock(EmbassyClock::new()).build();

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| {
        // A job that is always ready would let the optimiser drop the timeout.
        let job = poll_fn(|_| black_box(Poll::Ready(())));
        let timeout = Duration::from_millis(50);
        black_box(&POOL).job().timeout(timeout).spawn_limited(job)
    })
}
