//! Makes the values that the other `flash-log-*` programs log.

#![no_std]
#![no_main]

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::logged::run(|_, _, _, _| {})
}
