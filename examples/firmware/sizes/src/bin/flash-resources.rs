//! permit-pool's resource pool.

#![no_std]
#![no_main]

use core::hint::black_box;

use permit_pool::ResourcePool;

static CHANNELS: ResourcePool<u8, 2> = ResourcePool::new([0, 1]);

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| black_box(&CHANNELS).acquire())
}
