//! `flash-ten-jobs` without the semaphore.

#![no_std]
#![no_main]

use sizes::jobs::run_bare;

#[cortex_m_rt::entry]
fn main() -> ! {
    loop {
        run_bare::<0>();
        run_bare::<1>();
        run_bare::<2>();
        run_bare::<3>();
        run_bare::<4>();
        run_bare::<5>();
        run_bare::<6>();
        run_bare::<7>();
        run_bare::<8>();
        run_bare::<9>();
    }
}
