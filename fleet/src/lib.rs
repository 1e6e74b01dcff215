//! One concurrency limit and one quota for many processes, on Valkey or Redis.
//!
//! A [`Fleet`] leases slots and tokens from the server in batches and hands them to a
//! [`permit_pool::Pool`], so a busy member's jobs make no round trip. A [`FleetRateLimiter`] keeps an
//! exact rate for each client across many servers.
//!
//! ```
//! use permit_pool::{Pool, Quota, clock::TokioClock};
//! use permit_pool_fleet::Fleet;
//!
//! # let server = test_servers::Server::start();
//! # let url = server.url();
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let pool = Pool::builder(20).clock(TokioClock::new()).build();
//! let builder = Fleet::builder("search-api", url).limit(100).rate(Quota::per_second(500));
//! let (fleet, driver) = builder.join(&pool).await?;
//! tokio::spawn(driver);
//!
//! assert_eq!(pool.spawn_limited(async { 6 * 7 }).await, Ok(42));
//! # anyhow::Ok(()) }).unwrap();
//! ```
//!
//! The server must be Valkey, or Redis 7.0 or later, and speak RESP3. [`Fleet`] has the promises, and
//! `docs/fleet.md`, in permit-pool's manual, says exactly when a limit can be passed.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `tokio` (default) | runs on tokio, which needs its I/O and time drivers |
//! | `smol` | runs on smol |
//! | `http` | a [`FleetRateLimiter`] can be the limiter of permit-pool's `RateLayer` |
//! | `prometheus` | `FleetCollector`, for prometheus-client |
//! | `cli` | the program `permit-pool-fleet`, which shows and steers a fleet through [`Admin`] |
//!
//! For smol, use `default-features = false, features = ["smol"]`, and permit-pool's `AsyncIoClock`.

#![deny(unsafe_code)]

#[cfg(not(any(feature = "tokio", feature = "smol")))]
compile_error!("permit-pool-fleet needs the feature `tokio` or `smol`");

// The layers. Each uses only those before it.

mod error;

mod gcra;
mod names;
mod runtime;
mod script;

mod client;
mod link;
mod sentinel;

mod settings;
mod wire;

mod member;
mod remote;

mod admin;
mod fleet;
mod limiter;

pub use admin::{Admin, BucketSnapshot, MemberSnapshot, Snapshot};
pub use client::Client;
pub use error::FleetError;
#[cfg(feature = "prometheus")]
pub use fleet::FleetCollector;
pub use fleet::{Driver, Fleet, FleetBuilder, LinkState, Status};
pub use limiter::{CheckError, FleetRateLimiter};
/// The version of redis-rs that a [`Client`] is made from.
pub use redis;

/// The manual's page, so that its Rust blocks run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/fleet.md")]
struct Manual;
