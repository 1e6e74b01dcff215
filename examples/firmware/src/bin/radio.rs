//! Shares a radio with no allocator: two transfers at once, five started a second. Then it keeps a duty
//! cycle, with alarms first, across a deep sleep that ends in a reset.
//!
//! `cargo run --release` runs it in QEMU on a Cortex-M3, and with `--target thumbv6m-none-eabi` on
//! a Cortex-M0.

#![no_std]
#![no_main]

use core::{cell::Cell, pin::pin, time::Duration};

use cortex_m::peripheral::{NVIC, SCB};
use cortex_m_rt::exception;
use cortex_m_semihosting::hprintln;
use critical_section::Mutex;
use embassy_executor::Spawner;
use embassy_futures::join::{join, join_array};
use embassy_time::{Instant, Timer};
use firmware::SpareInterrupt as TransferDone;
use futures_util::StreamExt;
use permit_pool::{
    Pool, PoolError, Priority, Quota, RateLimiter, SavedLimiter, Slot, clock::EmbassyClock,
};

static RADIO: Pool<EmbassyClock> = Pool::builder(2)
    .clock(EmbassyClock::new())
    .rate(Quota::per_second(5))
    .build();

/// The slot of the transfer that the hardware is making by itself.
static IN_FLIGHT: Mutex<Cell<Option<Slot<&Pool<EmbassyClock>>>>> = Mutex::new(Cell::new(None));

struct Reading {
    sensor: &'static str,
    airtime_ms: u64,
}

#[rustfmt::skip]
const READINGS: [Reading; 4] = [
    Reading { sensor: "camera", airtime_ms: 900 },
    Reading { sensor: "wind", airtime_ms: 50 },
    Reading { sensor: "rain", airtime_ms: 350 },
    Reading { sensor: "light", airtime_ms: 50 },
];

/// Returns the sensor's name, and when the transfer started.
async fn send(reading: Reading) -> (&'static str, u64) {
    let started = Instant::now().as_millis();
    Timer::after_millis(reading.airtime_ms).await;
    (reading.sensor, started)
}

async fn send_readings() -> Result<(), PoolError> {
    // The rate holds "wind" and "rain" back. "light" has to wait for a slot.
    let mut expected = [("wind", 200), ("rain", 400), ("light", 750), ("camera", 0)].into_iter();

    let mut sent = pin!(RADIO.map(READINGS, send).inline::<2>());
    while let Some(result) = sent.next().await {
        let (sensor, started) = result?;
        hprintln!("sent {}, started at {} ms", sensor, started);
        assert_eq!(Some((sensor, started)), expected.next());
    }
    assert_eq!(expected.next(), None);
    Ok(())
}

/// Takes the whole radio and returns at once. The interrupt handler gives the radio back.
async fn start_bulk_transfer(spawner: Spawner) -> Result<(), PoolError> {
    let slot = RADIO.job().weight(2).reserve().await?;
    critical_section::with(|cs| IN_FLIGHT.borrow(cs).set(Some(slot)));
    spawner.spawn(hardware().unwrap());
    Ok(())
}

#[exception]
unsafe fn DefaultHandler(_transfer_done: i16) {
    let slot = critical_section::with(|cs| IN_FLIGHT.borrow(cs).take());
    // Wakes whichever task is next in the queue.
    drop(slot);
}

/// Stands in for a DMA engine that is done after half a second.
#[embassy_executor::task]
async fn hardware() {
    Timer::after_millis(500).await;
    NVIC::pend(TransferDone);
}

/// Milliseconds on the air: a tenth of the time, and a frame at once.
static AIRTIME: RateLimiter<EmbassyClock> =
    RateLimiter::new(Quota::per_second(100).burst(FRAME_MS), EmbassyClock::new());
const FRAME_MS: u32 = 50;
const ALARM_MS: u32 = 5;

/// A real chip would ask its real-time clock.
const DEEP_SLEEP: Duration = Duration::from_millis(200);

/// Returns how long after `start` it went on the air.
async fn transmit(millis: u32, priority: Priority, start: Instant) -> u64 {
    AIRTIME.acquire(millis).priority(priority).await.unwrap();
    start.elapsed().as_millis()
}

async fn send_alarm_behind_frames() {
    // At the start of a tick, so that the times below are exact.
    Timer::after_ticks(1).await;
    let start = Instant::now();
    let frames = join_array([FRAME_MS; 6].map(|frame| transmit(frame, Priority::Normal, start)));
    let (frames, alarm) = join(frames, transmit(ALARM_MS, Priority::High, start)).await;
    hprintln!("the alarm went at {} ms, frames at {:?}", alarm, frames);
    assert_eq!((alarm, frames), (50, [0, 550, 1050, 1550, 2050, 2550]));
}

fn deep_sleep() -> ! {
    firmware::set_backup(AIRTIME.save().to_bytes());
    SCB::sys_reset()
}

async fn wake_up(saved: SavedLimiter) {
    AIRTIME.restore(saved, DEEP_SLEEP);
    // The last frame is paid for after 500 ms, of which the sleep was 200.
    let waited = transmit(FRAME_MS, Priority::Normal, Instant::now()).await;
    hprintln!("after the reset, a frame waited {} ms", waited);
    assert_eq!(waited, 300);
}

#[exception]
fn SysTick() {
    firmware::tick();
}

#[embassy_executor::main]
async fn main(spawner: Spawner) {
    let mut core = cortex_m::Peripherals::take().unwrap();
    firmware::tick_every(&mut core.SYST, 16_000);
    // SAFETY: nothing relies on this interrupt being masked.
    unsafe { NVIC::unmask(TransferDone) };

    // At power-on the checksum fails.
    if let Ok(saved) = SavedLimiter::from_bytes(&firmware::backup()) {
        wake_up(saved).await;
        return firmware::exit();
    }

    send_readings().await.unwrap();

    start_bulk_transfer(spawner).await.unwrap();
    let queued = Instant::now();
    let waited = RADIO.spawn_limited(async { queued.elapsed().as_millis() });
    let waited = waited.await.unwrap();
    hprintln!("the interrupt freed the radio after {} ms", waited);
    assert_eq!(waited, 500);

    send_alarm_behind_frames().await;
    deep_sleep();
}
