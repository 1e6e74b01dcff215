//! Logs through `Debug`.

#![no_std]
#![no_main]

use cortex_m_semihosting::hprintln;

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::logged::run(|quota, error, denial, stats| {
        hprintln!("{:?}\n{:?}\n{:?}\n{:?}", quota, error, denial, stats);
    })
}
