use std::{fmt::Display, sync::Arc, time::Duration};

use permit_pool::{KeyedPool, Meter, PerKey, Pool, Quota, allowance, clock::Timer};

use super::{
    Driver, Fleet,
    driver::exchange,
    lease_lost::Watches,
    membership::{Membership, MeterTable},
    shared::Shared,
    shared_roster::{KeyMembership, SharedRoster},
};
use crate::{
    Client, FleetError,
    error::check_range,
    gcra::Gcra,
    link::{Link, Notice, SETUP_TIMEOUT, Subscription},
    member::{Fallback, Member, Roster, Timing, settings_of},
    names::{self, FleetNames, KeyNames},
    remote::Remote,
    settings::Settings,
    wire::Kind,
};

const MINUTE: Duration = Duration::from_secs(60);

/// Sets up a member of a [`Fleet`]. A value that is out of range is an error from [`join`](Self::join).
///
/// The limit, the rate and the meters are each optional. A quota must refill its burst within ten years.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::{Meter, Pool, Quota, clock::TokioClock};
/// use permit_pool_fleet::Fleet;
///
/// const TOKENS: Meter = Meter::new("tokens");
///
/// # let server = test_servers::Server::start();
/// # let url = server.url();
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let pool = Pool::builder(20).clock(TokioClock::new()).build();
/// let (fleet, driver) = Fleet::builder("search-api", url)
///     .limit(100)
///     .rate(Quota::per_minute(500))
///     .meter(TOKENS, Quota::per_minute(90_000).burst(9_000))
///     .lease(Duration::from_secs(5))
///     .poll(Duration::from_millis(100))
///     .fallback(2, Quota::per_minute(10))
///     .cancel_on_lease_lost()
///     .label("web-3")
///     .overwrite()
///     .join(&pool)
///     .await?;
/// tokio::spawn(driver);
/// pool.job().cost(TOKENS, 1_200).spawn_limited(async {}).await?;
/// # anyhow::Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `join` is awaited"]
pub struct FleetBuilder {
    name: String,
    client: Client,
    settings: Result<Settings, FleetError>,
    meters: Vec<Meter>,
    per_key: Option<PerKey>,
    timing: Timing,
    fallback: Option<(usize, Option<Quota>)>,
    join: Kind,
    label: String,
    cancels_jobs: bool,
}

impl FleetBuilder {
    pub(super) fn new(name: &str, client: Client) -> Self {
        Self {
            name: name.to_owned(),
            client,
            settings: Ok(Settings::default()),
            meters: Vec::new(),
            per_key: None,
            timing: Timing {
                lease: Duration::from_secs(10),
                poll: Duration::from_millis(250),
            },
            fallback: None,
            join: Kind::Join,
            label: format!("pid {}", std::process::id()),
            cancels_jobs: false,
        }
    }

    fn with(mut self, set: impl FnOnce(&mut Settings) -> Result<(), FleetError>) -> Self {
        self.settings = self
            .settings
            .and_then(|mut settings| set(&mut settings).map(|()| settings));
        self
    }

    /// The weight that all members together may run at once, from 1 to `u32::MAX`. By default there is
    /// no limit.
    pub fn limit(self, limit: usize) -> Self {
        self.with(|settings| settings.set_limit(limit))
    }

    /// How often jobs may start in the whole fleet. Each job, and each attempt, takes one token, or its
    /// [`rate_cost`](permit_pool::Job::rate_cost).
    pub fn rate(self, quota: Quota) -> Self {
        self.with(|settings| settings.set_quota(None, quota))
    }

    /// Shares a quota of `meter`. A job costs 1 unless it says otherwise. The pool need not have the
    /// meter itself, and may have four together with its fleet.
    pub fn meter(mut self, meter: Meter, quota: Quota) -> Self {
        self.meters.push(meter);
        self.with(|settings| settings.set_quota(Some(meter.name()), quota))
    }

    /// The settings of every key that has no others. [`join_keyed`](Self::join_keyed) makes them its
    /// pool's default, which otherwise stays as it is.
    pub fn per_key(mut self, per_key: PerKey) -> Self {
        self.per_key = Some(per_key);
        self
    }

    /// How long this member keeps its slots without word from it, from 100 ms to an hour. The default
    /// is 10 s. A shorter one frees a crashed member's slots sooner, and rides out less of an outage.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.timing.lease = lease;
        self
    }

    /// How often a member with work calls the server when nothing else makes it, from 10 ms to a minute.
    /// That is all that a lost notice costs. The default is 250 ms. An idle member calls three times a
    /// lease.
    pub fn poll(mut self, poll: Duration) -> Self {
        self.timing.poll = poll;
        self
    }

    /// In an outage, lets this member run up to `limit` and start jobs at `rate`, which may be `None`.
    /// By default its jobs wait. With a fallback, `join` succeeds in an outage too, and the driver
    /// joins when it can.
    ///
    /// The fleet's limit, rate and meters do not hold these jobs back, so give each member no more than
    /// its part. What they spend is charged when the server is back, down to an empty bucket and no
    /// further, however long the outage was.
    ///
    /// True costs are charged too, and the fleet is left with no debt to wait out. If the fleet's
    /// settings turn out to differ when the driver joins, the member stays on its fallback, and says why
    /// in its [`status`](Fleet::status) and the log.
    pub fn fallback(mut self, limit: usize, rate: impl Into<Option<Quota>>) -> Self {
        self.fallback = Some((limit, rate.into()));
        self
    }

    /// Ends every running job with [`Cancelled`](permit_pool::PoolError::Cancelled) when the lease is
    /// lost, just before the server gives its slots away. By default such jobs run on, over the limit.
    ///
    /// Queued jobs go on waiting, and jobs that a fallback starts without a lease run. The pool cannot
    /// end work that it does not poll, such as that under a bare [`Slot`](permit_pool::Slot): give that
    /// [`Fleet::lease_lost`].
    ///
    /// An `HttpLayer` answers such a request with 500, but does not cut a response that has begun.
    pub fn cancel_on_lease_lost(mut self) -> Self {
        self.cancels_jobs = true;
        self
    }

    /// What an [`Admin`](crate::Admin) calls this member, in up to 256 bytes. The default is the
    /// process's id.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// Replaces the limit and quotas of a running fleet with this builder's, for every member. Without
    /// it, to join with others is an [error](FleetError::SettingsDiffer).
    ///
    /// What was spent outlasts the settings. A bucket that is removed, or replaced by a newcomer to an
    /// empty fleet, goes on refilling, and is there if its quota comes back. The latest 20 are kept.
    pub fn overwrite(mut self) -> Self {
        self.join = Kind::Overwrite;
        self
    }

    /// Connects, and puts every job that `pool` starts from now on under the fleet. Spawn the driver.
    ///
    /// If the future is dropped or fails, the pool is as it was.
    ///
    /// The first to join an empty fleet brings its own settings. Any other must bring those that the
    /// fleet has now, or [was started with](Fleet::set_limit).
    ///
    /// If the server's `maxmemory-policy` can drop the fleet's keys, and it allows `INFO`, this logs a
    /// warning through `log`. A lost link is logged too.
    ///
    /// # Errors
    ///
    /// If a setting is out of range or differs from the fleet's, the pool has joined a fleet before, or
    /// the server cannot be used within 5 s. With a [fallback](Self::fallback), an outage is no error.
    pub async fn join<C: Timer>(self, pool: &Pool<C>) -> Result<(Fleet, Driver), FleetError> {
        if self.per_key.is_some() {
            let reason = "`per_key` needs `join_keyed`, in place of `join`";
            return Err(FleetError::invalid(reason.to_owned()));
        }
        self.join_pool(pool).await
    }

    /// Like [`join`](Self::join), and also holds each key's limit, rate, meters and delay across all
    /// members. They know a key by its `Display`, so that must be the same in each, and differ between
    /// keys. Any text is safe, at any length.
    ///
    /// A key in use is a small fleet of its own, so [the promises](Fleet#promises) hold for each key. A
    /// true cost, `remaining`, a `retry_after` and `pause_key_for` reach every member that uses the key.
    ///
    /// ```
    /// use permit_pool::{KeyedPool, PerKey, Pool, Quota, clock::TokioClock};
    /// use permit_pool_fleet::Fleet;
    ///
    /// # let server = test_servers::Server::start();
    /// # let url = server.url();
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let free = PerKey::new(2).rate(Quota::per_second(5));
    /// let tenants: KeyedPool<String, _> = Pool::builder(50).clock(TokioClock::new()).build().keyed(free);
    /// let builder = Fleet::builder("gateway", url).limit(500).per_key(free);
    /// let (fleet, driver) = builder.join_keyed(&tenants).await?;
    /// tokio::spawn(driver);
    ///
    /// let slot = tenants.job().key("acme").reserve().await?;
    /// assert_eq!(fleet.status().keys, 1);
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    ///
    /// # What stays with each process
    ///
    /// - Second keys, upstreams, and any other set of keys on the pool.
    /// - `share`, `max_queued`, and what an adaptive key has learned. Across the fleet such a key's
    ///   limit is its rule's ceiling.
    /// - `key_stats`. It shows this member's own limit and tokens, and the fleet's delay once this
    ///   member has tried the key.
    /// - A member's own delay of a key. `end_key_delay` on that member lifts it for all. On another, it
    ///   lifts it for all but that one.
    ///
    /// # Waiting for the server
    ///
    /// A job that waits for its key's lease lets other keys go past. For the round trip, and 100 ms at
    /// most, the pool keeps that one job's slots for it. Even under `max_queued(0)` such a job waits for
    /// the server, for 100 ms at most. `try_reserve` and `try_admit` never wait, so they refuse a job
    /// unless this member happens to hold a spare slot of its key.
    ///
    /// # When members disagree
    ///
    /// A member states a key's settings with that key's jobs. Among the members that are using the key:
    ///
    /// 1. Settings from `set_key` or `set_key_for` count before a job's `key_settings`, and those before
    ///    a default.
    /// 2. Among equals, the newest count. To repeat settings does not make them newer.
    /// 3. No member goes beyond its own settings.
    ///
    /// So settings last only while their member uses the key. One that starts to use it with an old plan
    /// imposes that on all, whose jobs may then be `TooCostly`. A change reaches the others within a
    /// round trip of being stated. What the key has spent carries over, so an upgrade takes effect at
    /// once, and a downgrade and an upgrade forgive nothing.
    ///
    /// # Outages
    ///
    /// Keys wait. With a [fallback](Self::fallback) they go on, each within its settings on each member
    /// alone, and all within the fallback. A key does so once a call for it or for the member has
    /// failed. What it spends is charged when the server is back, down to an empty bucket. Past 10,000
    /// keys, a member forgets what idle ones have spent.
    ///
    /// After the server has lost its data, a key may wait for up to a lease, since slots that were given
    /// back cannot be told from an absent member's.
    ///
    /// `cancel_on_lease_lost` and `lease_lost` follow the member's lease, and not each key's. In an
    /// outage the two end about a poll apart, but if only a key's shard is down, its jobs run on.
    ///
    /// # Errors
    ///
    /// As for `join`, or if a quota of the default settings takes over ten years to refill its burst.
    /// With such a quota in any other settings, the key's jobs are too costly for a burst of 0.
    pub async fn join_keyed<K, C, S>(
        mut self,
        keyed: &KeyedPool<K, C, S>,
    ) -> Result<(Fleet, Driver), FleetError>
    where
        K: Display + Send + 'static,
        C: Timer + Send + Sync + 'static,
        S: Send + Sync + 'static,
    {
        let (stated, has_fallback) = (self.per_key, self.fallback.is_some());
        let per_key = (self.per_key).get_or_insert_with(|| allowance::default_of(keyed));
        settings_of(per_key).map_err(|(_, error)| error)?;
        let (fleet, driver) = self.join_pool(keyed.pool()).await?;

        let shared = &fleet.shared;
        let roster = shared.roster.as_ref().expect("there is a `per_key`");
        let round_trip = shared.read(|state, _| state.member.round_trip());
        roster.with(|roster, _| roster.round_trip = round_trip);
        let membership = KeyMembership {
            roster: roster.clone(),
            shared: shared.clone(),
            has_fallback,
        };
        if let Some(per_key) = stated {
            keyed.set_default(per_key);
        }
        (roster.prompt).get_or_init(|| allowance::set_for_keys(keyed, membership));
        Ok((fleet, driver))
    }

    async fn join_pool<C: Timer>(self, pool: &Pool<C>) -> Result<(Fleet, Driver), FleetError> {
        let Self { timing, .. } = self;
        check_range(
            "a fleet's lease",
            timing.lease,
            Duration::from_millis(100),
            60 * MINUTE,
        )?;
        check_range(
            "a fleet's poll",
            timing.poll,
            Duration::from_millis(10),
            MINUTE,
        )?;
        let fallback = self.fallback.map(|(limit, rate)| {
            let limit = check_range("a fallback's limit", limit as u64, 1, u32::MAX.into())?;
            let rate = rate
                .map(|rate| Gcra::of(rate, Duration::ZERO))
                .transpose()?;
            Ok(Fallback::new(limit, rate))
        });
        let (names, id) = (FleetNames::new(&self.name)?, names::unique_id());
        let channels = names.channels(&id);
        names::check_name("a member's label", &self.label)?;
        let (settings, fallback) = (self.settings?, fallback.transpose()?);
        let key_names = self.per_key.map(|_| KeyNames::new(&self.name));
        let key_channels = key_names.as_ref().map(|it| it.channels(&id));
        let roster = key_names
            .zip(key_channels.clone())
            .map(|(key_names, [all, _])| {
                let roster = Roster::new(id.clone(), all, timing, fallback.is_some());
                Arc::new(SharedRoster::new(key_names, roster))
            });
        let member = Member::new(id, self.label, self.join, settings, timing, fallback);
        let meters = MeterTable::new(allowance::meters_of(pool).chain(self.meters))?;
        let topology = self.client.open()?;
        if allowance::is_set(pool) {
            return Err(FleetError::AlreadyJoined);
        }

        let shared = Arc::new(Shared::new(member, roster));
        let listener = shared.clone();
        let on_notice = Arc::new(move |notice: Notice<'_>| listener.notice(notice));
        let link = Link::new(
            topology,
            Some(Subscription {
                channels,
                key_channels,
                on_notice,
            }),
        );
        let remote = Arc::new(Remote { link, names });
        // More than once only if a request was resent, and so answered as stale.
        while let Some(request) = shared.update(|state, now| {
            state
                .member
                .is_joining()
                .then(|| state.member.poll(now))
                .flatten()
        }) {
            match exchange(&shared, &remote, &request, SETUP_TIMEOUT).await {
                Err(error) if error.is_outage() && self.fallback.is_some() => break,
                result => result?,
            }
        }

        let membership = Membership {
            shared: shared.clone(),
            remote: remote.clone(),
            meters,
            watches: self.cancels_jobs.then(Watches::default),
        };
        if !allowance::set(pool, membership) {
            return Err(FleetError::AlreadyJoined);
        }
        super::exit::hand_in_at_exit(&shared, &remote);
        let driver = Driver::new(shared.clone(), remote.clone(), timing);
        Ok((Fleet { shared, remote }, driver))
    }
}
