use std::{collections::HashSet, fmt, time::Duration};

use redis::{
    AsyncConnectionConfig, Cmd, ProtocolVersion, PushInfo, RedisResult, Value,
    aio::MultiplexedConnection,
    cluster::{ClusterClient, ClusterConfig},
    cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
    sentinel::SentinelClient,
};

use crate::{FleetError, sentinel::Sentinels};

/// Where the server is. It is made from a URL, a [`redis::Client`], a [`ClusterClient`] or a
/// [`SentinelClient`], and TLS and passwords come with that.
///
/// | server | pass | |
/// |---|---|---|
/// | one address | its URL, or a `redis::Client` | after a failover the address must lead to the new primary. One node of a cluster of several shards is an error |
/// | Sentinel | a `redis::sentinel::SentinelClient` | members subscribe to `+switch-master` and move at once. If they cannot subscribe, they ask each second |
/// | a cluster | `Client::cluster(urls)` | or a `ClusterClient` of your own. Give that RESP3 and `TCP_NODELAY` yourself, as redis-rs cannot add them later |
///
/// ```
/// use permit_pool_fleet::{Client, redis};
///
/// let from_url = Client::from("redis://127.0.0.1:6379");
/// let single = Client::from(redis::Client::open("redis://:password@127.0.0.1")?);
/// let cluster = Client::cluster(["redis://127.0.0.1:7000", "redis://127.0.0.1:7001"]);
///
/// use redis::sentinel::{SentinelClient, SentinelServerType::Master};
/// let sentinels = vec!["redis://127.0.0.1:26379", "redis://127.0.0.1:26380"];
/// let sentinel = Client::from(SentinelClient::build(sentinels, "main".to_owned(), None, Master)?);
/// # Ok::<(), redis::RedisError>(())
/// ```
///
/// # TLS
///
/// Depend on redis 1 yourself with its TLS feature for your runtime, and use a `rediss://` URL. With
/// `tokio-rustls-comp` or `smol-rustls-comp`, rustls also needs a `CryptoProvider`: depend on rustls
/// with exactly one of its features `ring` and `aws_lc_rs`, or call `install_default()` on a provider
/// before connecting. Without one, rustls panics. `join` and `new` catch that and return
/// `NoCryptoProvider`, unless the program aborts on a panic.
///
/// # Resharding
///
/// While a slot is migrated key by key, as by `--cluster reshard`, the server refuses scripts on it.
/// That is an outage for the fleets and the limiters' keys in that slot, and no others. Afterwards they
/// go on with what was spent.
///
/// # Passwords
///
/// No error or `Debug` output holds a password. A server can repeat one in its reply to a new
/// connection, so such a reply is reworded or left out. redis-rs's cluster client logs that reply
/// itself, through `log`: if a cluster's nodes may lack `HELLO` or `AUTH`, turn off the target
/// `redis::cluster_handling`.
#[derive(Clone)]
pub struct Client(Result<Topology, FleetError>);

#[derive(Clone)]
pub(crate) enum Topology {
    Single(Box<redis::Client>),
    Cluster(Box<ClusterClient>),
    Sentinel(Sentinels),
}

impl Client {
    /// A cluster, from the URLs of some of its nodes, with RESP3 and `TCP_NODELAY`. A [`ClusterClient`]
    /// of your own has those only if its builder was told. See [the type](Self) for an example.
    pub fn cluster(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let urls = urls.into_iter().map(|url| url.as_ref().trim().to_owned());
        let builder = ClusterClient::builder(urls)
            .use_protocol(ProtocolVersion::RESP3)
            .tcp_settings(TcpSettings::default().set_nodelay(true));
        match builder.build() {
            Ok(client) => client.into(),
            Err(error) => Self(Err(FleetError::bad_url(&error))),
        }
    }

    pub(crate) fn open(self) -> Result<Topology, FleetError> {
        self.0
    }
}

impl From<redis::Client> for Client {
    fn from(client: redis::Client) -> Self {
        Self(Ok(Topology::Single(Box::new(client))))
    }
}

impl From<ClusterClient> for Client {
    fn from(client: ClusterClient) -> Self {
        Self(Ok(Topology::Cluster(Box::new(client))))
    }
}

impl From<SentinelClient> for Client {
    fn from(client: SentinelClient) -> Self {
        Self(Ok(Topology::Sentinel(Sentinels::new(client))))
    }
}

impl From<&str> for Client {
    fn from(url: &str) -> Self {
        let opened = redis::Client::open(url.trim()).map_err(|error| FleetError::bad_url(&error));
        Self(opened.map(Box::new).map(Topology::Single))
    }
}

impl From<String> for Client {
    fn from(url: String) -> Self {
        url.as_str().into()
    }
}

impl From<&String> for Client {
    fn from(url: &String) -> Self {
        url.as_str().into()
    }
}

impl fmt::Debug for Client {
    // A client's own `Debug` could show its password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

#[derive(Clone)]
pub(crate) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Topology {
    /// Returns the connection, and the server if it is to a single one.
    pub(crate) async fn connect(
        &self,
        timeout: Duration,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<(Connection, Option<redis::Client>), FleetError> {
        let failed = FleetError::from_connecting;
        let server = match self {
            Self::Single(client) => redis::Client::clone(client),
            Self::Sentinel(sentinels) => sentinels.primary().await.map_err(failed)?,
            Self::Cluster(client) => {
                let config = ClusterConfig::new().set_push_sender(as_sender(on_push));
                let connection = client.get_async_connection_with_config(config).await;
                return Ok((Connection::Cluster(connection.map_err(failed)?), None));
            }
        };
        let mut connection = connect_to(&server, timeout, on_push)
            .await
            .map_err(failed)?;
        if is_one_of_several_shards(&mut connection).await {
            let reason = "it names one node of a cluster, which needs `Client::cluster`".to_owned();
            return Err(FleetError::BadUrl { reason });
        }
        Ok((Connection::Single(connection), Some(server)))
    }
}

/// RESP3 carries notices and commands on one connection. Replies get no timeout from redis-rs,
/// because each call has one over all its steps.
pub(crate) async fn connect_to(
    server: &redis::Client,
    timeout: Duration,
    on_push: impl Fn(PushInfo) + Send + Sync + 'static,
) -> RedisResult<MultiplexedConnection> {
    let info = server.get_connection_info().clone();
    let (redis, tcp) = (info.redis_settings().clone(), info.tcp_settings().clone());
    let info = info
        .set_redis_settings(redis.set_protocol(ProtocolVersion::RESP3))
        .set_tcp_settings(tcp.set_nodelay(true));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(timeout))
        .set_response_timeout(None)
        .set_push_sender(as_sender(on_push));
    let client = redis::Client::open(info)?;
    let connecting = client.get_multiplexed_async_connection_with_config(&config);
    connecting.await
}

fn as_sender(on_push: impl Fn(PushInfo)) -> impl Fn(PushInfo) -> Result<(), ()> {
    move |push| {
        on_push(push);
        Ok(())
    }
}

/// Such a server would serve only some keys. One that is no cluster answers with an error.
async fn is_one_of_several_shards(connection: &mut MultiplexedConnection) -> bool {
    let command = redis::cmd("CLUSTER").arg("SLOTS").take();
    let ranges: Vec<Vec<Value>> = command.query_async(connection).await.unwrap_or_default();
    // A range is its first slot, its last, and then its primary.
    let primaries = ranges.iter().map(|range| format!("{:?}", range.get(2)));
    primaries.collect::<HashSet<_>>().len() > 1
}

impl Connection {
    pub(crate) async fn query(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Single(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }

    /// To a channel that is on no shard.
    pub(crate) async fn subscribe_everywhere(&mut self, channel: &str) -> RedisResult<()> {
        match self {
            Self::Single(connection) => connection.subscribe(channel).await,
            Self::Cluster(connection) => connection.subscribe(channel).await,
        }
    }

    pub(crate) async fn subscribe(&mut self, channel: &str) -> RedisResult<()> {
        match self {
            Self::Single(_) => self
                .query(redis::cmd("SSUBSCRIBE").arg(channel))
                .await
                .map(drop),
            Self::Cluster(connection) => connection.ssubscribe(channel).await,
        }
    }
}
