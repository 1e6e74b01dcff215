//! The limiters under test, behind one face.

use core::time::Duration;

use futures_util::{FutureExt, future::Either};
use permit_pool::{Denial, Pool, PoolError, Priority, Quota, Semaphore, clock::EmbassyClock};
use portable_atomic::{AtomicU32, Ordering::Relaxed};

pub const LIMIT: usize = 3;

static SEMAPHORE: Semaphore = Semaphore::new(LIMIT);
static POOL: Pool = Pool::new(LIMIT);
/// So few that jobs wait for tokens as well as for slots.
const TOKENS_PER_TICK: u32 = 1;
const BURST: u32 = 4;
static POOL_WITH_RATE: Pool<EmbassyClock> = Pool::builder(LIMIT)
    .clock(EmbassyClock::new())
    .rate(Quota::per_second(1_000 * TOKENS_PER_TICK).burst(BURST))
    .build();
static TIMES_OUT_OF_TOKENS: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Semaphore,
    Pool,
    PoolWithRate,
}

impl Subject {
    pub const ALL: [Self; 3] = [Self::Semaphore, Self::Pool, Self::PoolWithRate];

    /// Of SysTick, in cycles. Long enough that the interrupts leave thread mode some time.
    pub fn shortest_period(self) -> u32 {
        match self {
            Self::Semaphore | Self::Pool => 6_000,
            Self::PoolWithRate => 24_000,
        }
    }

    /// The output releases the permits when it is dropped. It is `None` after a shutdown.
    pub fn acquire(
        self,
        weight: u32,
        priority: Priority,
    ) -> impl Future<Output = Option<impl Send>> + Send {
        use Either::{Left, Right};
        match self {
            Self::Semaphore => {
                let permit = SEMAPHORE.acquire_many(weight).priority(priority);
                Left(permit.map(|permit| Some(Left(permit.unwrap()))))
            }
            Self::Pool => {
                let slot = POOL.job().weight(weight).priority(priority).reserve();
                Right(Left(slot.map(|slot| Some(Right(Left(slot.unwrap()))))))
            }
            Self::PoolWithRate => {
                let job = POOL_WITH_RATE.job().weight(weight).priority(priority);
                Right(Right(job.reserve().map(|slot| match slot {
                    Err(PoolError::Closed) if POOL_WITH_RATE.is_closed() => None,
                    slot => Some(Right(Right(slot.unwrap()))),
                })))
            }
        }
    }

    pub fn try_acquire(self) -> Option<impl Send> {
        use Either::{Left, Right};
        Some(match self {
            Self::Semaphore => Left(SEMAPHORE.try_acquire().ok()?),
            Self::Pool => Right(Left(POOL.try_reserve().ok()?)),
            Self::PoolWithRate => {
                let slot = POOL_WITH_RATE.try_admit().inspect_err(|denial| {
                    if let Denial::OutOfTokens { .. } = denial {
                        TIMES_OUT_OF_TOKENS.fetch_add(1, Relaxed);
                    }
                });
                Right(Right(slot.ok()?))
            }
        })
    }

    /// For SysTick. In the last round the pool is paused first, so only the shutdown ends its waits.
    pub fn steer(self, tick: u32, is_last_round: bool) {
        match (self, tick) {
            (Self::PoolWithRate, 10) => POOL_WITH_RATE.pause_for(Duration::from_millis(2)),
            (Self::PoolWithRate, 16) if is_last_round => POOL_WITH_RATE.pause(),
            (Self::PoolWithRate, 25) if is_last_round => POOL_WITH_RATE.shutdown(),
            _ => {}
        }
    }

    /// Panics unless the rate, if there is one, both held and was felt.
    pub fn assert_rate(self, grants: u32, ticks: u64) {
        if let Self::PoolWithRate = self {
            assert!(u64::from(grants) <= u64::from(BURST) + u64::from(TOKENS_PER_TICK) * ticks);
            assert!(TIMES_OUT_OF_TOKENS.load(Relaxed) > 0 && POOL_WITH_RATE.is_closed());
        }
    }

    /// Panics unless every permit is back and nobody is queued.
    pub fn assert_idle(self) {
        // Masked, or the reading could be taken across a tick's own acquire and release.
        let stats = match self {
            Self::Semaphore => return assert_eq!(SEMAPHORE.available_permits(), LIMIT),
            Self::Pool => critical_section::with(|_| POOL.stats()),
            Self::PoolWithRate => critical_section::with(|_| POOL_WITH_RATE.stats()),
        };
        assert_eq!((stats.in_use, stats.running, stats.queued), (0, 0, 0));
    }
}
