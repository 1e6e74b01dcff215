//! Prints the size of each limiter, and of the future that waits on it.

#![no_std]
#![no_main]

use core::future::ready;

use cortex_m_semihosting::{debug, hprintln};
use embassy_sync::semaphore::Semaphore as _;
use permit_pool::{Pool, Quota, RateLimiter, ResourcePool, Semaphore, clock::EmbassyClock};
use sizes::Embassy;

fn report<L>(name: &str, limiter: &L, waiter: impl Future) {
    let (limiter, waiter) = (size_of_val(limiter), size_of_val(&waiter));
    hprintln!("{:<28} {:>4} bytes, waiter {:>3}", name, limiter, waiter);
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let semaphore = Semaphore::new(2);
    report("permit-pool Semaphore", &semaphore, semaphore.acquire());
    let things = ResourcePool::new([0_u8; 2]);
    report("permit-pool ResourcePool", &things, things.acquire());
    let pool = Pool::new(2);
    report("permit-pool Pool", &pool, pool.spawn_limited(ready(())));
    let pool = Pool::builder(2).clock(EmbassyClock::new()).build();
    report(
        "permit-pool Pool with clock",
        &pool,
        pool.spawn_limited(ready(())),
    );
    let limiter = RateLimiter::new(Quota::per_second(1), EmbassyClock::new());
    report("permit-pool RateLimiter", &limiter, limiter.acquire(1));
    let embassy = Embassy::<8>::new(2);
    report("embassy-sync, 8 waiters", &embassy, embassy.acquire(1));
    let embassy = Embassy::<32>::new(2);
    report("embassy-sync, 32 waiters", &embassy, embassy.acquire(1));
    let maitake = maitake_sync::Semaphore::new(2);
    report("maitake-sync", &maitake, maitake.acquire(1));

    debug::exit(debug::EXIT_SUCCESS);
    unreachable!("QEMU has ended")
}
