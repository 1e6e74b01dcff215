#![doc = include_str!("../README.md")]
#![cfg(not(all(doctest, loom)))]
#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(feature = "std", test, loom))]
extern crate std;

// The layers. Each uses only those before it.

mod bounds;

mod sync;

mod queue;

mod semaphore;

pub mod clock;

mod rate;

mod policy;

mod pool;

mod map;

#[cfg(feature = "tower")]
pub mod tower;

#[cfg(all(test, not(loom)))]
mod freeze_tests;

#[cfg(doctest)]
mod manual;

pub use map::Map;
pub use policy::{
    Adaptive, Backoff, Latency, LatencyCheckpoint, LatencyHistograms, Outcome, Percentiles, Retry,
    Verdict,
};
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use pool::SharedPool;
pub use pool::{Job, NoClock, Pool, PoolBuilder, PoolClock, PoolError, Slot, Stats};
pub use queue::Priority;
#[cfg(feature = "std")]
pub use rate::KeyedRateLimiter;
pub use rate::{AcquireTokens, Quota, RateLimiter, Refusal};
pub use semaphore::*;

/// The futures of a pool's jobs, and the markers and sealed traits in their types. You need these
/// only to store a future in a field, or to be generic over one.
pub mod job {
    #[cfg(feature = "alloc")]
    pub use crate::pool::Drain;
    pub use crate::{
        map::{Iter, MapRetry, NoRetry, Unweighted, Weigh},
        policy::{AnyError, RetryWhen},
        pool::{
            AnyOutput, Limited, NoSignal, PoolHandle, Reserve, Retrying, Run, Unwatched, Watch,
            Watchable, Watched,
        },
    };
}
