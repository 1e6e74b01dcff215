//! `flash-two-jobs` without the semaphore.

#![no_std]
#![no_main]

use sizes::jobs::run_bare;

#[cortex_m_rt::entry]
fn main() -> ! {
    loop {
        run_bare::<0>();
        run_bare::<1>();
    }
}
