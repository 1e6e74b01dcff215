//! Asks Sentinel where the primary is, and watches for it to move.
//!
//! After a planned failover the old primary takes writes for some seconds more, so a member that
//! waited for its connection to fail would be in a fleet of its own meanwhile.

use std::{sync::Arc, time::Duration};

use event_listener::Event;
use futures_util::lock::Mutex;
use redis::{
    ConnectionAddr, PushInfo, PushKind, RedisResult, aio::MultiplexedConnection,
    sentinel::SentinelClient,
};

use crate::{client, runtime};

/// How often to ask while no Sentinel will take a subscription, and in case one has gone silent.
const UNSUBSCRIBED_POLL: Duration = Duration::from_secs(1);
const SUBSCRIBED_POLL: Duration = Duration::from_secs(10);

const RETRY: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Sentinels(Arc<Mutex<SentinelClient>>);

impl Sentinels {
    pub(crate) fn new(client: SentinelClient) -> Self {
        Self(Arc::new(Mutex::new(client)))
    }

    /// It has no timeout. redis-rs's own are half a second, which a busy server or client can miss.
    pub(crate) async fn primary(&self) -> RedisResult<redis::Client> {
        loop {
            let answer = self.0.lock().await.async_get_client().await;
            match answer {
                Err(error) if error.is_timeout() => runtime::sleep(RETRY).await,
                answer => return answer,
            }
        }
    }

    /// Ends once Sentinel names another primary than the one at `address`.
    pub(crate) async fn moved_from(&self, address: &ConnectionAddr) {
        loop {
            let news = Arc::new(Event::new());
            // It listens before it asks, so that no switch falls in between.
            let heard = news.listen();
            let subscribing = runtime::timeout(TIMEOUT, self.subscribe(news.clone()));
            let subscription = subscribing.await.and_then(Result::ok);
            match (self.primary().await, &subscription) {
                (Ok(primary), _) if primary.get_connection_info().addr() != address => return,
                (Ok(_), Some(_)) => drop(runtime::timeout(SUBSCRIBED_POLL, heard).await),
                // The switch may have been announced already, so no more news need come.
                (Err(_), Some(_)) => runtime::sleep(RETRY).await,
                (_, None) => runtime::sleep(UNSUBSCRIBED_POLL).await,
            }
        }
    }

    /// Tells `news` of any primary's switch, and of the loss of the connection.
    async fn subscribe(&self, news: Arc<Event>) -> RedisResult<MultiplexedConnection> {
        let sentinel = self.0.lock().await.async_get_sentinel_client().await?;
        let on_push = move |push: PushInfo| {
            if push.kind != PushKind::Subscribe {
                news.notify(1);
            }
        };
        let mut connection = client::connect_to(&sentinel, TIMEOUT, on_push).await?;
        connection.subscribe("+switch-master").await?;
        Ok(connection)
    }
}
