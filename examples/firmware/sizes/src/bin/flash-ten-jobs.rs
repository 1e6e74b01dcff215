//! Ten types of job on a semaphore: eight more than `flash-two-jobs`.

#![no_std]
#![no_main]

use sizes::jobs::run;

#[cortex_m_rt::entry]
fn main() -> ! {
    loop {
        run::<0>();
        run::<1>();
        run::<2>();
        run::<3>();
        run::<4>();
        run::<5>();
        run::<6>();
        run::<7>();
        run::<8>();
        run::<9>();
    }
}
