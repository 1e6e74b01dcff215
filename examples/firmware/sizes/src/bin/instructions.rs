//! Counts the instructions of whole calls, which bounds their time with interrupts off. It relies
//! on QEMU's `-icount`, under which each instruction takes the same time.

#![no_std]
#![no_main]

use core::{
    arch::asm,
    array,
    hint::black_box,
    pin::{Pin, pin},
    task::{Context, Waker},
};

use cortex_m::peripheral::{SYST, syst::SystClkSource};
use cortex_m_semihosting::{debug, hprintln};
use permit_pool::Semaphore;
use sizes as _;

fn ticks(call: impl FnOnce()) -> u32 {
    let before = SYST::get_current();
    call();
    before - SYST::get_current()
}

fn report(name: &str, call: impl FnOnce()) {
    // SAFETY: no-ops do nothing.
    let thousand = ticks(|| unsafe { asm!(".rept 1000", "nop", ".endr") });
    let instructions = ticks(call) * 1000 / thousand;
    hprintln!("{:<28} {:>4} instructions", name, instructions);
}

fn is_ready(future: Pin<&mut impl Future>) -> bool {
    let mut cx = Context::from_waker(black_box(Waker::noop()));
    future.poll(&mut cx).is_ready()
}

/// Queues `N` waiters, and runs `then` while they wait.
fn with_waiters<const N: usize>(then: impl FnOnce(&Semaphore)) {
    let semaphore = Semaphore::new(0);
    let semaphore = black_box(&semaphore);
    let mut waiters: [_; N] = array::from_fn(|_| semaphore.acquire());
    for waiter in &mut waiters {
        // SAFETY: the array stays where it is until it is dropped.
        assert!(!is_ready(unsafe { Pin::new_unchecked(waiter) }));
    }
    then(semaphore);
}

fn measure_behind<const N: usize>() {
    hprintln!("with {} waiting:", N);
    with_waiters::<N>(|semaphore| {
        let mut waiter = pin!(Some(semaphore.acquire()));
        let queued = waiter.as_mut().as_pin_mut().unwrap();
        report("  queue, parked", || assert!(!is_ready(queued)));
        let second = pin!(semaphore.acquire());
        report("  queue, listed", || assert!(!is_ready(second)));
        report("  cancel", || waiter.set(None));
        report("  grant one", || semaphore.add_permits(1));
    });
    with_waiters::<N>(|semaphore| report("  grant sixteen", || semaphore.add_permits(16)));
}

#[cortex_m_rt::entry]
fn main() -> ! {
    let mut systick = cortex_m::Peripherals::take().unwrap().SYST;
    systick.set_clock_source(SystClkSource::Core);
    systick.set_reload(0xff_ffff);
    systick.clear_current();
    systick.enable_counter();

    measure_behind::<16>();
    measure_behind::<100>();

    debug::exit(debug::EXIT_SUCCESS);
    unreachable!("QEMU has ended")
}
