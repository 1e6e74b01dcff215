//! embassy-sync's fair semaphore.

#![no_std]
#![no_main]

use core::hint::black_box;

use embassy_sync::semaphore::Semaphore;
use sizes::Embassy;

static GATE: Embassy<8> = Embassy::new(2);

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| black_box(&GATE).acquire(black_box(1)))
}
