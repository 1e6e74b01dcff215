use std::{fmt, time::Duration};

use redis::{
    AsyncConnectionConfig, Cmd, ProtocolVersion, PushInfo, RedisResult, Value,
    aio::MultiplexedConnection,
    cluster::{ClusterClient, ClusterConfig},
    cluster_async::ClusterConnection,
};

use crate::FleetError;

/// Where the server is. It is made from a URL, a [`redis::Client`] or a [`ClusterClient`], and TLS
/// and passwords come with that.
///
/// ```
/// use permit_pool_fleet::{Client, redis};
///
/// let from_url = Client::from("redis://127.0.0.1:6379");
/// let single = Client::from(redis::Client::open("redis://:password@127.0.0.1")?);
/// let cluster = Client::from(redis::cluster::ClusterClient::new(["redis://127.0.0.1:7000?protocol=3"])?);
/// # Ok::<(), redis::RedisError>(())
/// ```
#[derive(Clone)]
pub struct Client(Result<Topology, FleetError>);

#[derive(Clone)]
pub(crate) enum Topology {
    Single(redis::Client),
    Cluster(Box<ClusterClient>),
}

impl Client {
    pub(crate) fn open(self) -> Result<Topology, FleetError> {
        self.0
    }
}

impl From<redis::Client> for Client {
    fn from(client: redis::Client) -> Self {
        Self(Ok(Topology::Single(client)))
    }
}

impl From<ClusterClient> for Client {
    fn from(client: ClusterClient) -> Self {
        Self(Ok(Topology::Cluster(Box::new(client))))
    }
}

impl From<&str> for Client {
    fn from(url: &str) -> Self {
        let opened = redis::Client::open(url.trim()).map_err(|error| FleetError::bad_url(&error));
        Self(opened.map(Topology::Single))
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
    /// Replies get no timeout from redis-rs, because each call has one over all its steps.
    pub(crate) async fn connect(
        &self,
        timeout: Duration,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> RedisResult<Connection> {
        let sender = move |push| {
            on_push(push);
            Ok::<(), ()>(())
        };
        match self {
            Self::Single(client) => {
                // RESP3 carries notices and commands on one connection.
                let info = client.get_connection_info().clone();
                let settings = info.redis_settings().clone();
                let info = info.set_redis_settings(settings.set_protocol(ProtocolVersion::RESP3));
                let config = AsyncConnectionConfig::new()
                    .set_connection_timeout(Some(timeout))
                    .set_response_timeout(None)
                    .set_push_sender(sender);
                let client = redis::Client::open(info)?;
                let connecting = client.get_multiplexed_async_connection_with_config(&config);
                connecting.await.map(Connection::Single)
            }
            Self::Cluster(client) => {
                let config = ClusterConfig::new().set_push_sender(sender);
                let connecting = client.get_async_connection_with_config(config);
                connecting.await.map(Connection::Cluster)
            }
        }
    }
}

impl Connection {
    pub(crate) async fn query(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Single(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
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
