//! [`Admin`]: reading and steering a fleet from outside.

mod snapshot;

use std::{fmt, sync::Arc};

use permit_pool::{Meter, Quota};

pub use snapshot::{BucketSnapshot, MemberSnapshot, Snapshot};

use crate::{
    Client, FleetError,
    link::{Link, SETUP_TIMEOUT},
    names::FleetNames,
    remote::Remote,
    settings::Settings,
    wire::{FleetRecord, Kind, Reply, Request, Revised},
};

/// Reads a fleet, changes its settings or lifts its delay, without joining it or knowing its settings.
///
/// Each call fails if the server cannot be used within 5 s, and with
/// [`NoSuchFleet`](FleetError::NoSuchFleet) if nothing is stored under the name. After an outage a
/// change may or may not have been made, and it is safe to make it again.
///
/// ```
/// use permit_pool::{Meter, Quota};
/// use permit_pool_fleet::Admin;
///
/// # use permit_pool::{Pool, clock::TokioClock};
/// # let server = test_servers::Server::start();
/// # let (url, pool) = (server.url(), Pool::builder(20).clock(TokioClock::new()).build());
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// # let _member = permit_pool_fleet::Fleet::builder("search-api", &url).limit(100).join(&pool).await?;
/// let admin = Admin::new("search-api", url)?;
/// admin.set_limit(50).await?;
/// admin.set_rate(Quota::per_minute(600).burst(10)).await?;
/// admin.set_meter(Meter::new("tokens"), Quota::per_minute(90_000)).await?;
/// admin.end_delay().await?;
///
/// let fleet = admin.read().await?;
/// assert_eq!((fleet.limit, fleet.paused_for, fleet.members.len()), (Some(50), None, 1));
/// assert_eq!(fleet.buckets[0].meter.as_deref(), Some("tokens"));
/// # anyhow::Ok(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Admin(Arc<Remote>);

impl Admin {
    /// A handle on the fleet called `name`. It connects at its first call.
    ///
    /// # Errors
    ///
    /// If the URL is bad, or `name` is over 256 bytes.
    pub fn new(name: &str, client: impl Into<Client>) -> Result<Self, FleetError> {
        let (names, link) = (
            FleetNames::new(name)?,
            Link::new(client.into().open()?, None),
        );
        Ok(Self(Arc::new(Remote { link, names })))
    }

    /// The settings, the buckets and the members, all at one moment. It changes nothing.
    pub async fn read(&self) -> Result<Snapshot, FleetError> {
        let (record, revised) = self.describe().await?;
        Ok(Snapshot::new(record, &revised.settings))
    }

    /// As [`Fleet::set_limit`](crate::Fleet::set_limit).
    pub async fn set_limit(&self, limit: usize) -> Result<(), FleetError> {
        self.change(|settings| settings.set_limit(limit)).await
    }

    /// As [`Fleet::set_rate`](crate::Fleet::set_rate).
    pub async fn set_rate(&self, quota: Quota) -> Result<(), FleetError> {
        self.change(|settings| settings.set_quota(None, quota))
            .await
    }

    /// As [`Fleet::set_meter`](crate::Fleet::set_meter).
    pub async fn set_meter(&self, meter: Meter, quota: Quota) -> Result<(), FleetError> {
        self.change(|settings| settings.set_quota(Some(meter.name()), quota))
            .await
    }

    /// Lifts a `pause_for` or a reported delay, for every member.
    pub async fn end_delay(&self) -> Result<(), FleetError> {
        self.0.steer(&request(Kind::Lift)).await.map(drop)
    }

    async fn describe(&self) -> Result<(FleetRecord, Revised), FleetError> {
        match self.0.call(&request(Kind::Read), SETUP_TIMEOUT).await? {
            Reply::Snapshot(record, revised) => Ok((record, revised)),
            other => Err(FleetError::unreadable(other)),
        }
    }

    async fn change(
        &self,
        set: impl Fn(&mut Settings) -> Result<(), FleetError>,
    ) -> Result<(), FleetError> {
        let (_, Revised { settings, revision }) = self.describe().await?;
        let request = Request {
            settings,
            revision,
            ..request(Kind::Steer)
        };
        self.0.change(request, set).await.map(drop)
    }
}

fn request(kind: Kind) -> Request {
    Request {
        kind,
        ..Request::default()
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.0.names.hash();
        f.debug_struct("Admin")
            .field("key", &key)
            .finish_non_exhaustive()
    }
}
