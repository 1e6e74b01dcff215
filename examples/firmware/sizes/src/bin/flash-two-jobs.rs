//! Two types of job on a semaphore.

#![no_std]
#![no_main]

use sizes::jobs::run;

#[cortex_m_rt::entry]
fn main() -> ! {
    loop {
        run::<0>();
        run::<1>();
    }
}
