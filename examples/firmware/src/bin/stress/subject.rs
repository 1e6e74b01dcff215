//! The limiters under test, behind one face.

use futures_util::{FutureExt, future::Either};
use permit_pool::{Pool, Priority, Quota, Semaphore, clock::EmbassyClock};

pub const LIMIT: usize = 3;

static SEMAPHORE: Semaphore = Semaphore::new(LIMIT);
static POOL: Pool = Pool::new(LIMIT);
/// Two tokens a tick, so that jobs wait for tokens as well as for slots.
static POOL_WITH_RATE: Pool<EmbassyClock> = Pool::builder(LIMIT)
    .clock(EmbassyClock::new())
    .rate(Quota::per_second(2_000).burst(4))
    .build();

#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Semaphore,
    Pool,
    PoolWithRate,
}

impl Subject {
    pub const ALL: [Self; 3] = [Self::Semaphore, Self::Pool, Self::PoolWithRate];

    /// The output releases the permits when it is dropped.
    pub fn acquire(
        self,
        weight: u32,
        priority: Priority,
    ) -> impl Future<Output = impl Send> + Send {
        use Either::{Left, Right};
        match self {
            Self::Semaphore => {
                let permit = SEMAPHORE.acquire_many(weight).priority(priority);
                Left(permit.map(|permit| Left(permit.unwrap())))
            }
            Self::Pool => {
                let slot = POOL.job().weight(weight).priority(priority).reserve();
                Right(Left(slot.map(|slot| Right(Left(slot.unwrap())))))
            }
            Self::PoolWithRate => {
                let job = POOL_WITH_RATE.job().weight(weight).priority(priority);
                Right(Right(job.reserve().map(|slot| Right(Right(slot.unwrap())))))
            }
        }
    }

    pub fn try_acquire(self) -> Option<impl Send> {
        use Either::{Left, Right};
        Some(match self {
            Self::Semaphore => Left(SEMAPHORE.try_acquire().ok()?),
            Self::Pool => Right(Left(POOL.try_reserve().ok()?)),
            Self::PoolWithRate => Right(Right(POOL_WITH_RATE.try_reserve().ok()?)),
        })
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
