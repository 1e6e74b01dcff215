mod error;
#[cfg(feature = "http")]
mod layer;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    hash::RandomState,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use permit_pool::Quota;
use quick_cache::{
    UnitWeighter,
    sync::{Cache, DefaultLifecycle},
};
use redis::{Cmd, Value};

use crate::{
    Client, FleetError,
    gcra::{Gcra, Level},
    link::{Link, SETUP_TIMEOUT},
    names::{self, LimiterNames, MAX_KEY},
    script::{self, CHECK},
};

pub use error::CheckError;

const DEFAULT_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_MAX_REMEMBERED: usize = 10_000;

/// A rate for each client, kept across all the servers that use one name.
///
/// It is exact: in any span `T`, at most `burst + rate × T` of a key's tokens pass, on the server's
/// clock. A check is one round trip, or none for a key that was refused and must still wait. Clones
/// share a connection.
///
/// A quota that states no burst means what it does in [`Quota`]: checks are paced, but through a
/// `RateLayer` a client may spend the period's tokens at once.
///
/// Each key takes memory in the server until its bucket is full, and each check that passes does so for
/// two timeouts. Bound that with the server's `maxmemory`. On a full server, keys that are stored are
/// still counted and fleets go on, while a check of a new key is an outage. A key that the server loses
/// has a full bucket again.
///
/// The quota may be a fixed window, which runs on the server's clock from the key's first use.
///
/// ```
/// use permit_pool::Quota;
/// use permit_pool_fleet::{CheckError, FleetRateLimiter};
///
/// # let server = test_servers::Server::start();
/// # let url = server.url();
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let clients = FleetRateLimiter::new("api-clients", url, Quota::per_minute(60).burst(20)).await?;
/// clients.try_acquire("10.0.0.7", 20).await?;
/// let refused = clients.try_acquire("10.0.0.7", 10).await;
/// assert!(matches!(refused, Err(CheckError::TooSoon { .. })));
/// # anyhow::Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct FleetRateLimiter {
    checker: Arc<Checker>,
    /// The hasher is std's, because clients choose the keys.
    refused: Arc<Cache<Vec<u8>, KnownLevel, UnitWeighter, RandomState>>,
    timeout: Duration,
    fails_open: bool,
}

struct Checker {
    link: Link,
    names: LimiterNames,
    quota: Quota,
    gcra: Gcra,
    /// With a count of checks, this names each check's receipt.
    id: String,
    checks: AtomicU64,
}

/// A bucket's level at some moment between `sent` and `received`.
#[derive(Clone, Copy)]
struct KnownLevel {
    level: Level,
    sent: Instant,
    received: Instant,
}

impl FleetRateLimiter {
    /// Connects, and gives each key `quota`. Users of one name should agree on it: each check applies
    /// its own quota to the tokens that the key has spent.
    ///
    /// # Errors
    ///
    /// If the server cannot be used within 5 s, `name` is over 256 bytes, or `quota` starts empty or
    /// takes over ten years to fill.
    pub async fn new(
        name: &str,
        client: impl Into<Client>,
        quota: Quota,
    ) -> Result<Self, FleetError> {
        if quota.starts_empty() {
            let reason =
                "a FleetRateLimiter's quota cannot start empty, since a full bucket is not stored";
            return Err(FleetError::invalid(reason.to_owned()));
        }
        let checker = Checker {
            names: LimiterNames::new(name)?,
            quota,
            gcra: Gcra::of(quota, Duration::ZERO)?,
            link: Link::new(client.into().open()?, None),
            id: names::unique_id(),
            checks: AtomicU64::new(0),
        };
        // A real check, on a key of its own, shows a refused command now and not under load.
        let brief = Gcra::of(Quota::per_second(1000), Duration::ZERO)?;
        checker
            .check(checker.id.as_bytes(), brief, 1, SETUP_TIMEOUT)
            .await?;
        Ok(Self {
            checker: Arc::new(checker),
            refused: cache(DEFAULT_MAX_REMEMBERED),
            timeout: DEFAULT_TIMEOUT,
            fails_open: false,
        })
    }

    /// Bounds each check, connecting included. The default is 250 ms, and the most is a minute.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let server = test_servers::Server::start();
    /// # let (url, quota) = (server.url(), permit_pool::Quota::per_second(5));
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let clients = permit_pool_fleet::FleetRateLimiter::new("api-clients", url, quota).await?
    ///     .timeout(Duration::from_millis(50))
    ///     .fail_open(true);
    /// drop(server);
    /// assert!(clients.try_acquire("10.0.0.7", 1).await.is_ok());
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Whether checks pass in an [outage](FleetError::Unavailable). By default they fail. Other errors
    /// are always returned, and a key that was told to wait still has to. See [`timeout`](Self::timeout)
    /// for an example.
    #[must_use]
    pub fn fail_open(mut self, fail_open: bool) -> Self {
        self.fails_open = fail_open;
        self
    }

    /// How many refused keys are remembered, so that their next checks need no round trip. The default
    /// is 10,000. To forget one costs a round trip and changes no decision.
    ///
    /// ```
    /// # let server = test_servers::Server::start();
    /// # let (url, quota) = (server.url(), permit_pool::Quota::per_second(5));
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let clients = permit_pool_fleet::FleetRateLimiter::new("api-clients", url, quota).await?;
    /// let clients = clients.max_remembered(100_000);
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    #[must_use]
    pub fn max_remembered(mut self, keys: u32) -> Self {
        self.refused = cache(keys as usize);
        self
    }

    /// Takes `cost` of the key's tokens, if it has them. See [the type](Self) for an example.
    ///
    /// A check that is dropped or times out may still be charged, but never twice.
    ///
    /// # Errors
    ///
    /// [`Failed`](CheckError::Failed) if there was no answer. Any other is a refusal, which charges
    /// nothing.
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>, cost: u32) -> Result<(), CheckError> {
        let (key, gcra) = (key.as_ref(), self.checker.gcra);
        match self.decide_here(key, gcra, cost) {
            Some(decision) => decision.result,
            None => self.ask_server(key, gcra, cost).await.result,
        }
    }

    /// The refusals that need no round trip.
    fn decide_here(&self, key: &[u8], gcra: Gcra, cost: u32) -> Option<Decision> {
        if key.len() > MAX_KEY {
            let (length, max) = (key.len(), MAX_KEY);
            return Some(Err(CheckError::KeyTooLong { length, max }).into());
        }
        if cost > gcra.max_cost() {
            let burst = gcra.max_cost();
            return Some(Err(CheckError::TooCostly { cost, burst }).into());
        }
        // Others can only add to a deficit. Counted from `sent` it is sure to be too much still, and
        // counted from `received` the wait is sure to be long enough.
        let KnownLevel {
            level,
            sent,
            received,
        } = self.refused.get(key).filter(|_| cost > 0)?;
        let now = Instant::now();
        let [at_least, at_most] = [sent, received].map(|at| gcra.refilled(level, now - at));
        (!gcra.wait(at_least, cost).is_zero()).then(|| Decision::too_soon(gcra, at_most, cost))
    }

    async fn ask_server(&self, key: &[u8], gcra: Gcra, cost: u32) -> Decision {
        let sent = Instant::now();
        match self.checker.check(key, gcra, cost, self.timeout).await {
            Ok((true, level)) => Decision {
                result: Ok(()),
                level: Some(level),
            },
            Ok((false, level)) => {
                let received = Instant::now();
                self.refused.insert(
                    key.to_vec(),
                    KnownLevel {
                        level,
                        sent,
                        received,
                    },
                );
                Decision::too_soon(gcra, level, cost)
            }
            Err(error) if self.fails_open && error.is_outage() => Ok(()).into(),
            Err(error) => Err(CheckError::Failed(error)).into(),
        }
    }
}

struct Decision {
    result: Result<(), CheckError>,
    /// The bucket's, after the check, if that is known.
    #[cfg_attr(
        not(feature = "http"),
        expect(dead_code, reason = "it is for the headers")
    )]
    level: Option<Level>,
}

impl Decision {
    fn too_soon(gcra: Gcra, level: Level, cost: u32) -> Self {
        let retry_after = gcra.wait(level, cost);
        Self {
            result: Err(CheckError::TooSoon { retry_after }),
            level: Some(level),
        }
    }
}

impl From<Result<(), CheckError>> for Decision {
    fn from(result: Result<(), CheckError>) -> Self {
        Self {
            result,
            level: None,
        }
    }
}

fn cache(keys: usize) -> Arc<Cache<Vec<u8>, KnownLevel, UnitWeighter, RandomState>> {
    let (hasher, lifecycle) = (RandomState::new(), DefaultLifecycle::default());
    Arc::new(Cache::with(
        keys,
        keys as u64,
        UnitWeighter,
        hasher,
        lifecycle,
    ))
}

impl Checker {
    /// Whether the check passed, and the level after it.
    async fn check(
        &self,
        key: &[u8],
        gcra: Gcra,
        cost: u32,
        timeout: Duration,
    ) -> Result<(bool, Level), FleetError> {
        let bucket = self.names.bucket(key);
        let receipt = format!("{bucket}:{}:{}", self.id, self.checks.fetch_add(1, Relaxed));
        // No resend starts after the timeout, and one gets as long again to arrive.
        let keep = 2 * timeout;
        let arguments =
            |command: &mut Cmd| write_check(command, [&bucket, &receipt], gcra, cost, keep);
        read_check(&self.link.call(&CHECK, arguments, timeout).await?, &bucket)
    }
}

fn write_check(command: &mut Cmd, keys: [&str; 2], gcra: Gcra, cost: u32, keep_receipt: Duration) {
    command.arg(2).arg(&keys[..]);
    command
        .arg(gcra.per_micro)
        .arg(gcra.per_token)
        .arg(gcra.burst)
        .arg(gcra.window.unwrap_or(0))
        .arg(cost);
    command.arg(keep_receipt.as_millis() as u64 + 1);
}

fn read_check(reply: &Value, bucket: &str) -> Result<(bool, Level), FleetError> {
    match script::split(reply, bucket)? {
        (word, &[Value::Int(deficit), Value::Int(resets_in)]) => {
            let [deficit, resets_in] = [deficit, resets_in].map(i64::unsigned_abs);
            Ok((word == b"passed", Level { deficit, resets_in }))
        }
        _ => Err(FleetError::unreadable(reply)),
    }
}

impl fmt::Debug for FleetRateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FleetRateLimiter")
            .field("quota", &self.checker.quota)
            .field("timeout", &self.timeout)
            .field("fails_open", &self.fails_open)
            .finish_non_exhaustive()
    }
}
