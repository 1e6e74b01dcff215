//! Start-up code and the polling loop, with no limiter.

#![no_std]
#![no_main]

use core::{future::ready, hint::black_box};

#[cortex_m_rt::entry]
fn main() -> ! {
    sizes::exercise(|| ready(black_box(1_u32)))
}
