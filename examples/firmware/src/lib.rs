//! What a chip's HAL would provide, for the two emulated boards: a time driver, an interrupt and backup registers.

#![no_std]

use core::{cell::RefCell, task::Waker};

use cortex_m::{
    interrupt::InterruptNumber,
    peripheral::{SYST, syst::SystClkSource},
};
use cortex_m_semihosting::debug;
use critical_section::Mutex;
use embassy_time_queue_utils::Queue;
use panic_semihosting as _;
use portable_atomic::{AtomicU32, Ordering::Relaxed};

/// Interrupt 0. No device raises it here, so software may. It arrives at `DefaultHandler`.
#[derive(Clone, Copy)]
pub struct SpareInterrupt;

// SAFETY: both boards have an interrupt 0, and the number never changes.
unsafe impl InterruptNumber for SpareInterrupt {
    fn number(self) -> u16 {
        0
    }
}

/// Counts each SysTick as a millisecond.
struct SysTickDriver {
    ticks: AtomicU32,
    timers: Mutex<RefCell<Queue>>,
}

embassy_time_driver::time_driver_impl!(static DRIVER: SysTickDriver = SysTickDriver {
    ticks: AtomicU32::new(0),
    timers: Mutex::new(RefCell::new(Queue::new())),
});

impl embassy_time_driver::Driver for SysTickDriver {
    fn now(&self) -> u64 {
        self.ticks.load(Relaxed).into()
    }

    fn schedule_wake(&self, at: u64, waker: &Waker) {
        critical_section::with(|cs| {
            let mut timers = self.timers.borrow_ref_mut(cs);
            timers.schedule_wake(at, waker);
            // A timer that is due already must not wait for the next tick.
            timers.next_expiration(self.now());
        });
    }
}

/// Makes SysTick fire every `cycles` cycles.
pub fn tick_every(systick: &mut SYST, cycles: u32) {
    systick.set_clock_source(SystClkSource::Core);
    systick.set_reload(cycles - 1);
    systick.clear_current();
    systick.enable_interrupt();
    systick.enable_counter();
}

/// Advances embassy's time. Call it from the SysTick handler.
pub fn tick() {
    let now = DRIVER.ticks.fetch_add(1, Relaxed) + 1;
    critical_section::with(|cs| DRIVER.timers.borrow_ref_mut(cs).next_expiration(now.into()));
}

unsafe extern "C" {
    /// From `memory.x`.
    static mut _backup: [u8; 24];
}

/// Reads the memory that outlasts a reset. At power-on it holds anything.
pub fn backup() -> [u8; 24] {
    // SAFETY: only these two functions touch it, each in a critical section.
    critical_section::with(|_| unsafe { (&raw const _backup).read_volatile() })
}

pub fn set_backup(bytes: [u8; 24]) {
    // SAFETY: as in `backup`.
    critical_section::with(|_| unsafe { (&raw mut _backup).write_volatile(bytes) });
}

/// Ends QEMU with status 0. A panic ends it with status 1.
pub fn exit() {
    debug::exit(debug::EXIT_SUCCESS);
}
