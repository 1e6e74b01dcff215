//! Three levels of priority use one limiter at once: thread-mode tasks, the tasks of an interrupt
//! executor, and the SysTick handler, which pre-empts both. Each round has another SysTick period,
//! which moves the pre-emptions to other instructions.
//!
//! It fails if the limit or the rate is passed, a permit is lost, a round hangs, or some kind of call
//! was never pre-empted. With `--no-default-features`, which turns `critical-section` off, it hangs
//! and says so.

#![no_std]
#![no_main]

mod calls;
mod subject;
mod worker;

use cortex_m::peripheral::{NVIC, SYST};
use cortex_m_rt::exception;
use cortex_m_semihosting::hprintln;
use embassy_executor::{InterruptExecutor, SendSpawner, Spawner};
use embassy_time::{Duration, Instant, Timer};
use firmware::SpareInterrupt;
use portable_atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};

use calls::Call;
use subject::Subject;
use worker::{Pace, worker};

const PERIODS: u32 = 200;
const ROUND: Duration = Duration::from_ticks(30);
/// A round that lasts this many ticks has hung.
const WATCHDOG: u32 = 1_000;

static INTERRUPT_EXECUTOR: InterruptExecutor = InterruptExecutor::new();
static TICKS_THIS_ROUND: AtomicU32 = AtomicU32::new(0);
static IS_LAST_ROUND: AtomicBool = AtomicBool::new(false);
/// An index into `Subject::ALL`.
static SUBJECT: AtomicUsize = AtomicUsize::new(0);

#[exception]
unsafe fn DefaultHandler(_spare_interrupt: i16) {
    // SAFETY: this is the executor's interrupt, which `start` unmasks once it is ready.
    calls::suspended(|| unsafe { INTERRUPT_EXECUTOR.on_interrupt() });
}

#[exception]
fn SysTick() {
    let interrupted = calls::count_preemption();
    let ticks = TICKS_THIS_ROUND.fetch_add(1, Relaxed);
    assert!(ticks < WATCHDOG, "hung in {interrupted:?}");
    let subject = Subject::ALL[SUBJECT.load(Relaxed)];
    calls::suspended(|| subject.steer(ticks, IS_LAST_ROUND.load(Relaxed)));
    // Not on every tick, because a release would also rescue a waiter whose wake-up was lost.
    if u64::from(ticks) < ROUND.as_ticks() && ticks.is_multiple_of(3) {
        calls::suspended(|| worker::barge_in(subject));
    }
    firmware::tick();
}

async fn round(subject: Subject, period: u32, threads: Spawner, interrupts: SendSpawner) {
    let end = Instant::now() + ROUND;
    let seed = |index| u64::from(period) << 8 | index;
    for index in 0..5 {
        let is_busy = index < 3;
        let pace = if is_busy { Pace::Busy } else { Pace::EachTick };
        // A worker that has ended keeps its storage while a stale wake-up has it in the run queue.
        let worker = loop {
            match worker(subject, pace, seed(index), end) {
                Ok(worker) => break worker,
                Err(_) => embassy_futures::yield_now().await,
            }
        };
        if is_busy {
            threads.spawn(worker);
        } else {
            interrupts.spawn(worker);
        }
    }
    Timer::at(end).await;
    while worker::any_at_work() {
        Timer::after_ticks(1).await;
    }
    subject.assert_idle();
}

async fn stress(subject: Subject, systick: &mut SYST, threads: Spawner, interrupts: SendSpawner) {
    let began = Instant::now();
    for step in 0..PERIODS {
        let period = subject.shortest_period() + 7 * step;
        TICKS_THIS_ROUND.store(0, Relaxed);
        IS_LAST_ROUND.store(step + 1 == PERIODS, Relaxed);
        firmware::tick_every(systick, period);
        round(subject, period, threads, interrupts).await;
    }
    let [acquire, cancel, release] = Call::ALL.map(calls::take_preemptions);
    let grants = worker::take_grants();
    hprintln!(
        "{:?}: {} grants; pre-empted in {} acquires, {} cancels, {} releases",
        subject,
        grants,
        acquire,
        cancel,
        release
    );
    subject.assert_rate(grants, began.elapsed().as_ticks());
    assert!(
        acquire > 0 && cancel > 0 && release > 0,
        "some kind of call was never pre-empted"
    );
}

#[embassy_executor::main]
async fn main(threads: Spawner) {
    let mut core = cortex_m::Peripherals::take().unwrap();
    // SAFETY: no critical section here is based on priorities. SysTick keeps the highest, 0.
    unsafe { NVIC::set_priority(&mut core.NVIC, SpareInterrupt, 0x80) };
    let interrupts = INTERRUPT_EXECUTOR.start(SpareInterrupt);

    for (index, subject) in Subject::ALL.into_iter().enumerate() {
        SUBJECT.store(index, Relaxed);
        stress(subject, &mut core.SYST, threads, interrupts).await;
    }
    firmware::exit();
}
