//! A gateway with no allocator and no glue: twelve tasks share two DMA channels, a modem that takes
//! `&mut self` is retried, and sensors are read while earlier readings are stored.
//!
//! `cargo run --release --bin gateway` runs it in QEMU.

#![no_std]
#![no_main]

use core::time::Duration;

use cortex_m_rt::exception;
use cortex_m_semihosting::hprintln;
use embassy_executor::Spawner;
use embassy_time::{Instant, Timer};
use permit_pool::{Backoff, Pool, Priority, Quota, ResourcePool, Retry, clock::EmbassyClock};

/// Stands in for a HAL's peripheral, which exists only once `main` has taken it.
#[derive(Debug)]
struct Channel {
    transfers: u32,
}

impl Channel {
    async fn copy(&mut self) {
        Timer::after_millis(10).await;
        self.transfers += 1;
    }
}

static DMA: ResourcePool<Channel, 2> = ResourcePool::empty();

#[embassy_executor::task(pool_size = 12)]
async fn copier() {
    DMA.acquire().await.copy().await;
}

async fn share_channels(spawner: Spawner) {
    let start = Instant::now();
    for _ in 0..12 {
        spawner.spawn(copier().unwrap());
    }
    Timer::after_millis(5).await;
    drop(DMA.acquire().priority(Priority::High).await);
    assert_eq!(start.elapsed().as_millis(), 10);

    let (first, second) = (DMA.acquire().await, DMA.acquire().await);
    let (took, transfers) = (
        start.elapsed().as_millis(),
        [first.transfers, second.transfers],
    );
    hprintln!("the channels made {:?} transfers in {} ms", transfers, took);
    assert_eq!((transfers, took), ([6, 6], 60));
}

/// It answers at the third try.
struct Modem {
    tries: u32,
}

impl Modem {
    async fn send(&mut self, frame: &[u8]) -> Result<usize, ()> {
        self.tries += 1;
        (self.tries == 3).then_some(frame.len()).ok_or(())
    }
}

/// The rate is in bytes.
static UPLINK: Pool<EmbassyClock> = Pool::builder(1)
    .clock(EmbassyClock::new())
    .rate(Quota::per_second(100).burst(8))
    .build();

async fn retry_modem(modem: &mut Modem) {
    const RETRY: Retry = Retry::new(Backoff::exponential(Duration::from_millis(1))).attempts(5);
    let (frame, start) = (b"21.5 C, ", Instant::now());
    let job = UPLINK.job().rate_cost(frame.len() as u32);
    let sent = job.retry_mut(RETRY, async || modem.send(frame).await).await;
    let took = start.elapsed().as_millis();
    hprintln!("sent in {} tries and {} ms", modem.tries, took);
    assert_eq!((sent, took), (Ok(Ok(8)), 160));
}

static BUS: Pool = Pool::new(2);

async fn store_readings() {
    let start = Instant::now();
    let read = async |_sensor| {
        Timer::after_millis(10).await;
        Timer::after_millis(10).await;
        start.elapsed().as_millis()
    };
    let mut expected = [20, 20, 40, 40].into_iter();
    let store = async |read_at: Result<u64, _>| {
        assert_eq!(read_at.ok(), expected.next());
        Timer::after_millis(200).await;
    };
    BUS.map(0..4, read).for_each_inline::<4>(store).await;
    assert_eq!(expected.next(), None);
    hprintln!("every sensor was read while the first reading was stored");
}

#[exception]
fn SysTick() {
    firmware::tick();
}

#[embassy_executor::main]
async fn main(spawner: Spawner) {
    let mut core = cortex_m::Peripherals::take().unwrap();
    firmware::tick_every(&mut core.SYST, 64_000);
    for _ in 0..2 {
        DMA.add(Channel { transfers: 0 }).unwrap();
    }

    share_channels(spawner).await;
    retry_modem(&mut Modem { tries: 0 }).await;
    store_readings().await;

    firmware::exit();
}
