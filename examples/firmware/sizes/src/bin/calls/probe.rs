//! Measures one call. It relies on QEMU's `-icount`, under which each instruction takes the same time.

use core::{
    arch::asm,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use cortex_m::{
    interrupt,
    peripheral::{SYST, syst::SystClkSource},
    register::{msp, primask},
};

const MAX_TICKS: u32 = 0xff_ffff;

/// How far below the stack pointer the probe looks, in words.
const PAINTED_WORDS: usize = 512;
const PAINT: u32 = 0xc5c5_c5c5;

static MASKED_AT: AtomicU32 = AtomicU32::new(0);
static LONGEST_MASKED: AtomicU32 = AtomicU32::new(0);

/// cortex-m's critical section for one core, with a stopwatch on the outermost.
struct TimedSection;
critical_section::set_impl!(TimedSection);

// SAFETY: there is one core, and interrupts stay off from the outermost `acquire` to its `release`.
unsafe impl critical_section::Impl for TimedSection {
    unsafe fn acquire() -> u32 {
        let is_outermost = primask::read().is_active();
        interrupt::disable();
        if is_outermost {
            MASKED_AT.store(SYST::get_current(), Relaxed);
        }
        is_outermost.into()
    }

    unsafe fn release(is_outermost: u32) {
        if is_outermost != 0 {
            let masked = ticks_since(MASKED_AT.load(Relaxed));
            LONGEST_MASKED.store(LONGEST_MASKED.load(Relaxed).max(masked), Relaxed);
            // SAFETY: interrupts were on before the matching `acquire`.
            unsafe { interrupt::enable() };
        }
    }
}

pub fn start(mut systick: SYST) {
    systick.set_clock_source(SystClkSource::Core);
    systick.set_reload(MAX_TICKS);
    systick.clear_current();
    systick.enable_counter();
}

/// SysTick counts down, and goes round.
fn ticks_since(before: u32) -> u32 {
    before.wrapping_sub(SYST::get_current()) & MAX_TICKS
}

#[inline(never)]
fn instructions(ticks: u32) -> u32 {
    let before = SYST::get_current();
    // SAFETY: no-ops do nothing.
    unsafe { asm!(".rept 1000", "nop", ".endr") };
    ticks * 1000 / ticks_since(before)
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub instructions: u32,
    /// The most instructions in a row with interrupts off.
    pub masked: u32,
    /// In bytes.
    pub stack: usize,
}

impl Cost {
    #[inline(never)]
    pub fn of(call: &mut dyn FnMut()) -> Self {
        let top = msp::read() as *mut u32;
        let word = |depth: usize| top.wrapping_sub(depth);
        for depth in 1..=PAINTED_WORDS {
            // SAFETY: this is unused stack. No interrupt is enabled, and the loop calls nothing.
            unsafe { word(depth).write_volatile(PAINT) };
        }
        LONGEST_MASKED.store(0, Relaxed);

        let before = SYST::get_current();
        call();
        let ticks = ticks_since(before);

        let mut depth = PAINTED_WORDS;
        // SAFETY: as above.
        while depth > 0 && unsafe { word(depth).read_volatile() } == PAINT {
            depth -= 1;
        }
        assert!(depth < PAINTED_WORDS, "the call went past the paint");
        Self {
            instructions: instructions(ticks),
            masked: instructions(LONGEST_MASKED.load(Relaxed)),
            stack: depth * size_of::<u32>(),
        }
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            instructions: self.instructions.max(other.instructions),
            masked: self.masked.max(other.masked),
            stack: self.stack.max(other.stack),
        }
    }
}
