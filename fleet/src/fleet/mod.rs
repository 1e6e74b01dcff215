//! [`Fleet`]: the pure [`Member`](crate::member::Member), with a clock, a lock and a link round it.

mod builder;
#[cfg(feature = "prometheus")]
mod collector;
mod driver;
mod exit;
mod lease_lost;
mod membership;
mod shared;
mod shared_roster;
mod status;

use std::{fmt, sync::Arc, task::Waker, time::Duration};

use permit_pool::{Meter, Quota};

pub use builder::FleetBuilder;
#[cfg(feature = "prometheus")]
pub use collector::FleetCollector;
pub use driver::Driver;
pub use status::{LinkState, Status};

use crate::{Client, FleetError, remote::Remote, runtime, settings::Settings};
use shared::Shared;

/// A pool's place among all the pools that have joined one name, and share its limit and quotas.
///
/// The handle is for watching and steering. The pool obeys the fleet whether or not it is kept.
///
/// ```
/// use permit_pool::{Pool, Quota, clock::TokioClock};
/// use permit_pool_fleet::Fleet;
///
/// # let server = test_servers::Server::start();
/// # let url = server.url();
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let pool = Pool::builder(20).clock(TokioClock::new()).build();
/// let (fleet, driver) = Fleet::builder("search-api", url)
///     .limit(100)
///     .rate(Quota::per_second(500))
///     .join(&pool)
///     .await?;
/// tokio::spawn(driver);
///
/// assert_eq!(pool.map(1..=3, |n| async move { n * n }).await, [Ok(1), Ok(4), Ok(9)]);
/// fleet.leave().await;
/// # anyhow::Ok(()) }).unwrap();
/// ```
///
/// # Promises
///
/// 1. **The limit holds.** The slots that members hold under valid leases add up to no more than it. A
///    lease is counted from before it was asked for, on the member's monotonic clock, and checked at
///    each start. Members' clocks need not agree.
/// 2. **The quota holds, with a slack.** In any span `T`, jobs start with at most
///    `burst + rate × (T + 85 ms + a round trip)` of estimated costs, plus what was refunded: a bucket
///    lends 25 ms ahead, and a token lapses 60 ms after it arrives. A member over 10 ms away may borrow
///    its round trip too, which adds a second one at worst. An `in_any_window` quota lends no round
///    trip, and is slowed by 125 ms a period to make up for the rest. So a distant member has its full
///    share of one only if the burst covers two of its round trips. Its refunds are dated from when the
///    tokens were drawn.
/// 3. **Shares are max-min fair.** A lone member can use everything. One that wants less than an equal
///    part has it, and the others split the rest. Slots that cannot be split evenly go round in turns of
///    100 ms, as does room for a job that is heavier than a share. Tokens are shared by their number,
///    whatever the jobs cost and however far a member is from the server. No running job is stopped:
///    while long ones keep a member above its share, the others split what is left.
/// 4. **Only a job above the whole limit or a quota's `max_cost()` is refused**, with `TooHeavy` or
///    `TooCostly`. With no burst stated, a costly job starts on a full bucket, and its cost is the burst
///    of promise 2.
/// 5. **An idle member holds nothing.** It gives its slots back about 10 ms after its last job if others
///    wait, and otherwise within about three polls. A crashed member's come back within its lease and a
///    poll.
/// 6. **Feedback reaches every member.** A true cost or `remaining` is sent within 20 ms. A
///    `retry_after` without a key, or `pause_for`, is sent at once and holds the fleet for up to a day.
///    `pool.paused_for()` shows it on every member, and `pool.end_delay()` on any of them lifts it for
///    all.
/// 7. **A lost or repeated message is counted once.** The driver reconnects with backoff, and no job
///    sees an error.
///
/// Priorities hold within a member, not between members. `try_reserve` never waits for the server, so it
/// fails on a member that holds no spare slot. A member of equally heavy jobs can leave part of its
/// share unused. An `HttpLayer` answers a spent quota with 429 and the wait, as of the member's last
/// call.
///
/// `docs/fleet.md`, in permit-pool's manual, lists the cases in which a limit can be passed.
///
/// # Fixed windows
///
/// The rate and a meter can be a [fixed window](permit_pool::Quota::fixed_window), which runs on the
/// server's clock, from the first use by any member. It has no slack: nothing is lent, and a token
/// lapses when its window ends. Members who wait for a reset share it evenly.
///
/// A report's `resets_in` moves a meter's reset for the whole fleet, though no nearer than about 100 ms,
/// so that tokens in hand lapse first. `remaining` is read as in a lone pool, and the other members'
/// slots count as jobs on their way.
///
/// # Outages
///
/// An outage is a failed call or a lease that has run out. A member's slots stay good until its lease
/// ends, but its tokens soon run out. Jobs then wait, unless it has a
/// [fallback](FleetBuilder::fallback). True costs are sent when the server is back.
///
/// After a loss of data, the first member to return says what it last saw the others hold, and that is
/// kept for them. Jobs that were started over the limit meanwhile run to their end.
#[derive(Clone)]
pub struct Fleet {
    shared: Arc<Shared>,
    remote: Arc<Remote>,
}

impl Fleet {
    /// Starts on a member of the fleet called `name`, which may be any text of up to 256 bytes.
    pub fn builder(name: &str, client: impl Into<Client>) -> FleetBuilder {
        FleetBuilder::new(name, client.into())
    }

    /// This member's allowance and link, and the fleet's totals. It makes no round trip.
    ///
    /// ```
    /// # use permit_pool::{Meter, Pool, Quota, clock::TokioClock};
    /// # use {permit_pool_fleet::Fleet, std::time::Duration};
    /// # let server = test_servers::Server::start();
    /// # let (url, pool) = (server.url(), Pool::builder(20).clock(TokioClock::new()).build());
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let (fleet, driver) = Fleet::builder("search-api", url).limit(100).join(&pool).await?;
    /// let status = fleet.status();
    /// assert!(matches!(status.link, permit_pool_fleet::LinkState::Up { .. }));
    /// assert_eq!((status.members, status.allowance, status.limit), (1, 0, Some(100)));
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    pub fn status(&self) -> Status {
        let notices = self.remote.link.is_subscribed();
        let roster = self.shared.roster.as_ref();
        let keys = roster.map_or(0, |it| it.with(|roster, _| roster.len()));
        let count = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
        self.shared.read(|state, now| {
            let (member, lease) = (&state.member, state.member.lease());
            let link = match &state.error {
                _ if member.has_left() => LinkState::Left,
                Some(error) => LinkState::Down(error.clone()),
                None if now < member.valid_until() => LinkState::Up { notices },
                None => LinkState::Down(FleetError::unavailable(
                    "the driver has not renewed the lease",
                )),
            };
            Status {
                link,
                allowance: count(member.allowance(now)),
                running: count(member.running()),
                limit: member.settings().limit(),
                members: count(lease.members),
                held: count(lease.fleet_held),
                wanted: count(lease.fleet_wanted),
                keys,
                paused_for: Some(member.delay_left(now)).filter(|left| !left.is_zero()),
                leases_lost: member.leases_lost(now),
                is_on_fallback: member.is_on_fallback(now),
                eviction_policy: lease.eviction_policy.clone(),
            }
        })
    }

    /// What the fleet's bucket for `meter` held at this member's last call, where a debt is negative.
    /// With `None` it is the rate's bucket. The result is `None` if the fleet has no such bucket.
    ///
    /// ```
    /// # use permit_pool::{Meter, Pool, Quota, clock::TokioClock};
    /// # use {permit_pool_fleet::Fleet, std::time::Duration};
    /// # let server = test_servers::Server::start();
    /// # let (url, pool) = (server.url(), Pool::builder(20).clock(TokioClock::new()).build());
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let builder = Fleet::builder("search-api", url).rate(Quota::per_minute(500).burst(50));
    /// let (fleet, driver) = builder.join(&pool).await?;
    /// assert_eq!(fleet.available(None), Some(50));
    /// assert_eq!(fleet.available(Meter::new("tokens")), None);
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    pub fn available(&self, meter: impl Into<Option<Meter>>) -> Option<i64> {
        let name = meter.into().map(|meter| meter.name());
        self.shared.read(|state, _| {
            let index = state.member.settings().position(name)?;
            Some(state.member.available(index))
        })
    }

    /// Ends when the lease that this member has now runs out, or at once if it has none. That is
    /// just before the server gives its slots away, so jobs that stop on it never pass the limit.
    /// A member with a [fallback](FleetBuilder::fallback) and no lease waits for the loss of its next.
    /// [`cancel_on_lease_lost`](FleetBuilder::cancel_on_lease_lost) does this for every job.
    ///
    /// ```
    /// # use permit_pool::{Meter, Pool, Quota, clock::TokioClock};
    /// # use {permit_pool_fleet::Fleet, std::time::Duration};
    /// # let server = test_servers::Server::start();
    /// # let (url, pool) = (server.url(), Pool::builder(20).clock(TokioClock::new()).build());
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let builder = Fleet::builder("search-api", url).limit(1).lease(Duration::from_millis(500));
    /// let (fleet, driver) = builder.join(&pool).await?;
    /// tokio::spawn(driver);
    ///
    /// let job = pool.job().cancel_on(fleet.lease_lost()).spawn_limited(async {
    ///     drop(server);
    ///     std::future::pending::<()>().await
    /// });
    /// assert_eq!(job.await, Err(permit_pool::PoolError::Cancelled));
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    pub fn lease_lost(&self) -> impl Future<Output = ()> + Send + use<> {
        lease_lost::lease_lost(self.shared.clone())
    }

    /// Changes the limit for every member. Jobs that are running go on.
    ///
    /// The latest change outlasts a loss of data. A member that then joins with the settings that the
    /// fleet was started with goes by the change. That holds for 30 days after the fleet's last use,
    /// even if members with other settings came in between. [`overwrite`](FleetBuilder::overwrite) ends
    /// it.
    ///
    /// ```
    /// # use permit_pool::{Meter, Pool, Quota, clock::TokioClock};
    /// # use {permit_pool_fleet::Fleet, std::time::Duration};
    /// # let server = test_servers::Server::start();
    /// # let (url, pool) = (server.url(), Pool::builder(20).clock(TokioClock::new()).build());
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let (fleet, driver) = Fleet::builder("search-api", url).limit(100).join(&pool).await?;
    /// fleet.set_limit(50).await?;
    /// fleet.set_rate(Quota::per_minute(500)).await?;
    /// fleet.set_meter(Meter::new("tokens"), Quota::per_minute(90_000).burst(9_000)).await?;
    /// assert_eq!(fleet.status().limit, Some(50));
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// If the value is out of range, or the server cannot be used within 5 s. After an outage the
    /// change may or may not have been made, and it is safe to make it again.
    pub async fn set_limit(&self, limit: usize) -> Result<(), FleetError> {
        self.change(|settings| settings.set_limit(limit)).await
    }

    /// Changes or adds the rate, as [`set_limit`](Self::set_limit) does the limit. The bucket keeps
    /// its tokens or its debt. A fixed window's new limit holds at once, less what the window has spent.
    pub async fn set_rate(&self, quota: Quota) -> Result<(), FleetError> {
        self.change(|settings| settings.set_quota(None, quota))
            .await
    }

    /// Changes or adds a meter, as [`set_rate`](Self::set_rate) does the rate.
    pub async fn set_meter(&self, meter: Meter, quota: Quota) -> Result<(), FleetError> {
        self.change(|settings| settings.set_quota(Some(meter.name()), quota))
            .await
    }

    async fn change(
        &self,
        set: impl Fn(&mut Settings) -> Result<(), FleetError>,
    ) -> Result<(), FleetError> {
        let request = self.shared.read(|state, _| state.member.change_request());
        let revised = self.remote.change(request, set).await?;
        self.shared
            .update_and_prompt(|state, _| state.member.adopt(revised));
        Ok(())
    }

    /// Starts no more jobs, gives each slot back as its job ends, and returns when the last has.
    ///
    /// Jobs that are queued, and all later ones, get [`Closed`](permit_pool::PoolError::Closed). To
    /// finish them first, [`drain`](permit_pool::Pool::drain) the pool. If the server cannot be told,
    /// the lease runs out by itself. Once this has been polled, the member leaves even if it is dropped.
    /// A job that awaits it waits for itself.
    ///
    /// In a pool without keys, a job that waits for one of the pool's own slots, or for `resume`, is
    /// refused when it gets that.
    ///
    /// See [the type](Self) for an example.
    pub async fn leave(&self) {
        let on_leave = self.shared.update_and_prompt(|state, _| {
            state.member.leave();
            state.on_leave.take()
        });
        on_leave.into_iter().for_each(Waker::wake);
        self.shared.roster.as_ref().inspect(|roster| roster.close());
        loop {
            let changed = self.shared.leaving.listen();
            let wait = self.shared.read(|state, now| match &state.member {
                member if member.running() > 0 => Duration::MAX,
                member if state.has_driver => member.valid_until().saturating_sub(now),
                _ => Duration::ZERO,
            });
            match wait {
                Duration::ZERO => break,
                Duration::MAX => changed.await,
                _ => drop(runtime::timeout(wait, changed).await),
            }
        }
        if let Some(roster) = &self.shared.roster {
            let lease = self.shared.read(|state, _| state.member.timing().lease);
            runtime::timeout(lease, roster.left()).await;
        }
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet")
            .field("key", &self.remote.names.hash())
            .field("status", &self.status())
            .finish()
    }
}
