//! Logs through defmt. To read it, pipe the output to `defmt-print -e` with this program.

#![no_std]
#![no_main]

use defmt_semihosting as _;

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::logged::run(|quota, error, denial, stats| {
        defmt::println!("{}\n{}\n{}\n{}", quota, error, denial, stats);
    })
}
