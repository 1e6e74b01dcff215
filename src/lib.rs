// Doctests cannot run on loom's atomics. This hides only what follows it, so it comes first.
#![cfg(not(all(doctest, loom)))]

//! Limits how much async work runs at once and how often it starts, under any executor, with or
//! without std.
//!
//! ```
//! use permit_pool::Pool;
//!
//! # smol::block_on(async {
//! let pool = Pool::new(20);
//! let square = |n: u32| async move { n * n };
//! assert_eq!(pool.spawn_limited(square(12)).await, Ok(144));
//! assert_eq!(pool.map(1..=3, square).await, [Ok(1), Ok(4), Ok(9)]);
//! # });
//! ```
//!
//! | to | use |
//! |---|---|
//! | run at most so many jobs at once | [`Pool::spawn_limited`], [`Pool::reserve`] |
//! | run a job for each of many inputs | [`Pool::map`] |
//! | give a job a weight, a priority, a timeout or a cancel signal | [`Pool::job`] |
//! | add a rate, a queue bound, latency figures or an adaptive limit | [`Pool::builder`] |
//! | obey several quotas, true costs and a server's delay | [`Meter`], [`Report`] |
//! | limit each host or tenant too | `Pool::keyed`, `KeyedPool`, `Frontier` |
//! | limit a second key, or use any of several API keys | `SecondKeys`, `Upstreams` |
//! | try again after a failure | [`Pool::retry`], [`Retry`] |
//! | accept any pool in a library | [`SendClock`], [`ext::PoolHandleExt`] |
//! | hold permits yourself | [`Semaphore`], which says what "lock-free" covers |
//! | lend one of a few channels or buffers | [`ResourcePool`] |
//! | keep a budget across a restart | [`RateLimiter::save`], [`Pool::save`] |
//! | limit a rate alone | [`RateLimiter`], or `KeyedRateLimiter` for each client |
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `std` (default) | blocking acquires, `KeyedPool`, `KeyedRateLimiter`, `StdClock` and `ManualClock`; implies `alloc` |
//! | `alloc` | owned permits, meters, `SharedPool`, `drain`, and the maps other than the inline ones |
//! | `tokio`, `async-io`, `embassy-time` | that runtime's [`clock`], for rates, timeouts and retries |
//! | `embedded-hal-async` | `RateLimiter::acquire_with_delay`, which waits on a `DelayNs` |
//! | `quanta` | `QuantaClock`, on the processor's counter, for faster checks; implies `std` |
//! | `tower` | a layer that puts a service behind a pool; implies `std` |
//! | `http` | layers that answer 429 and 503 themselves, and `Report::from_http` for clients; implies `tower` |
//! | `axum` | `RateLayer::by_client`, which limits an axum 0.8 app by its clients' addresses; implies `http` |
//! | `serde` | settings from a file: `PoolConfig`, `KeyedPoolConfig`, `PerKey`, [`Retry`], and a [`Quota`] as text, such as `50/s`; implies `std` |
//! | `prometheus` | `PoolCollector` and `LayerCollector`, for prometheus-client 0.26; implies `std` |
//! | `tracing` | events for refusals, retries and changes of limit; needs an allocator |
//! | `defmt` | `defmt::Format` for errors, options and figures such as [`Stats`] |
//! | `critical-section` | use from interrupts, on bare metal. With `alloc`, a hosted program must supply an implementation too |
//! | `portable-atomic` | chips without compare-and-swap |
//!
//! `alloc` and `tracing` need Cargo's `resolver = "2"` or later on bare metal, since the first resolver
//! turns on `std` in their dependencies. Editions before 2021 and virtual workspaces do not default to
//! it.
//!
//! `critical-section` guards the waiter lists only where `target_os = "none"`, but with `alloc` it
//! guards `drain` on every target. In a hosted build, such as your tests, enable critical-section's own
//! `std` feature.
//!
//! With `defmt`, to log a quota, two errors and a `Stats` takes 2,070 bytes of flash, against 18,680
//! through `Debug`.

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(feature = "std", test, loom))]
extern crate std;

// The layers. Each uses only those before it, except that `pool/admit` calls the scheduler in `keyed`.

mod bounds;

mod sync;

mod queue;

mod semaphore;

pub mod clock;

#[cfg(feature = "std")]
mod table;

mod rate;

mod metrics;

mod policy;

mod pool;

#[cfg(feature = "std")]
mod keyed;

mod map;

pub mod ext;

#[cfg(feature = "serde")]
mod config;

#[cfg(feature = "prometheus")]
mod collector;

#[cfg(feature = "tower")]
pub mod tower;

#[cfg(all(test, unix, not(any(loom, miri))))]
mod abort_tests;

#[cfg(all(test, not(loom)))]
mod freeze_tests;

#[cfg(doctest)]
mod manual;

pub use bounds::InvalidSetting;
#[cfg(feature = "prometheus")]
pub use collector::PoolCollector;
#[cfg(feature = "serde")]
pub use config::{ConfigError, KeyedPoolConfig, PoolConfig};
#[cfg(feature = "std")]
pub use keyed::{KeyStats, KeyedPool, PerKey, SecondKeys, Upstreams};
pub use map::Map;
#[cfg(feature = "std")]
pub use map::{Feed, Frontier, PushError};
pub use metrics::{HistogramSnapshot, Latency, LatencyCheckpoint, LatencyHistograms, Percentiles};
pub use policy::{Adaptive, Backoff, Outcome, Retry, RetryBudget, Verdict};
pub use policy::{Meter, MeterName, Report};
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use pool::SharedPool;
pub use pool::{Denial, Refusals};
pub use pool::{Job, NoClock, Pool, PoolBuilder, PoolClock, PoolError, SendClock, Slot, Stats};
pub use queue::Priority;
#[cfg(feature = "serde")]
pub use rate::ParseQuotaError;
pub use rate::{AcquireTokens, Quota, RateLimiter, Refusal};
#[cfg(feature = "std")]
pub use rate::{KeyedRateLimiter, SavedKeys};
pub use rate::{SavedLimiter, SavedPool, SavedStateError};
pub use semaphore::{Acquire, AcquireError, Semaphore, SemaphorePermit, TryAcquireError};
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use semaphore::{AcquireOwned, OwnedSemaphorePermit};
pub use semaphore::{AcquireResource, ResourceGuard, ResourcePool};

/// For `permit-pool-fleet` alone. It may change in any release.
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod allowance {
    pub use crate::keyed::allowance::{
        Key, KeyAllowance, KeyAnswer, KeyJob, Prompt, default_of, limits_of, set_for_keys,
        too_heavy_for_key,
    };
    pub use crate::policy::{JobCosts, RATE};
    pub use crate::pool::allowance::{
        Allowance, Answer, Backlog, Reading, WatchId,
        cell::{is_set, meters_of, set, too_costly, too_heavy},
    };
}

/// The futures of a pool's jobs, and the markers and sealed traits in their types. You need these
/// only to store a future in a field, or to be generic over one.
pub mod job {
    #[cfg(feature = "std")]
    pub use crate::keyed::{KeyedHandle, ReserveVia, RetryVia, RunVia, Via};
    #[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
    pub use crate::map::IsResult;
    #[cfg(feature = "alloc")]
    pub use crate::pool::Drain;
    pub use crate::{
        map::{Extras, Iter, MapExtras, MapRetry, NoRetry, RateCost, Unweighted, Weigh},
        policy::{AnyError, RetryWhen},
        pool::{
            AnyOutput, KeepSlot, KeptSlot, Limited, NoSignal, PoolHandle, Reporter, Reserve,
            Retrying, Run, Unwatched, Watch, Watchable, Watched,
        },
    };
}
