//! maitake-sync's semaphore.

#![no_std]
#![no_main]

use core::hint::black_box;

use maitake_sync::Semaphore;

static GATE: Semaphore = Semaphore::new(2);

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| black_box(&GATE).acquire(black_box(1)))
}
