use std::{sync::Arc, time::Duration};

use permit_pool::{Meter, Pool, Quota, allowance, clock::Timer};

use super::{
    Driver, Fleet,
    driver::exchange,
    lease_lost::Watches,
    membership::{Membership, MeterTable},
    shared::Shared,
};
use crate::{
    Client, FleetError,
    error::check_range,
    gcra::Gcra,
    keys::{self, FleetKeys},
    link::{Link, SETUP_TIMEOUT, Subscription},
    member::{Fallback, Member, Timing},
    remote::Remote,
    settings::Settings,
    wire::Kind,
};

const MINUTE: Duration = Duration::from_secs(60);

/// Sets up a member of a [`Fleet`]. A value that is out of range is an error from [`join`](Self::join).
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

    /// How long this member keeps its slots without word from it, from 100 ms to an hour. The default
    /// is 10 s. A shorter one frees a crashed member's slots sooner, and rides out less of an outage.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.timing.lease = lease;
        self
    }

    /// How often a member with work calls the server when nothing else makes it, from 10 ms to a
    /// minute. That is all that a lost notice costs. The default is 250 ms.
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
    pub fn overwrite(mut self) -> Self {
        self.join = Kind::Overwrite;
        self
    }

    /// Connects, and puts every job that `pool` starts from now on under the fleet. Spawn the driver.
    ///
    /// If the future is dropped or fails, the pool is as it was.
    ///
    /// # Errors
    ///
    /// If a setting is out of range or differs from the fleet's, the pool has joined a fleet before, or
    /// the server cannot be used within 5 s. With a [fallback](Self::fallback), an outage is no error.
    pub async fn join<C: Timer>(self, pool: &Pool<C>) -> Result<(Fleet, Driver), FleetError> {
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
        let (keys, id) = (FleetKeys::new(&self.name)?, keys::unique_id());
        let channels = keys.channels(&id);
        keys::check_name("a member's label", &self.label)?;
        let (settings, fallback) = (self.settings?, fallback.transpose()?);
        let member = Member::new(id, self.label, self.join, settings, timing, fallback);
        let meters = MeterTable::new(allowance::meters_of(pool).chain(self.meters))?;
        let topology = self.client.open()?;
        if allowance::is_set(pool) {
            return Err(FleetError::AlreadyJoined);
        }

        let shared = Arc::new(Shared::new(member));
        let listener = shared.clone();
        let on_notice = Arc::new(move || listener.update(|state, _| state.member.notice()));
        let link = Link::new(
            topology,
            Some(Subscription {
                channels,
                on_notice,
            }),
        );
        let remote = Arc::new(Remote { link, keys });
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
