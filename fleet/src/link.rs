//! Runs scripts on a connection that is made again, with backoff, whenever it fails.
//!
//! No task does that: whoever calls polls the attempt to connect, and later calls go on with it.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{AbortHandle, BoxFuture, Shared, abortable},
};
use parking_lot::Mutex;
use permit_pool::Backoff;
use redis::{Cmd, ErrorKind, PushInfo, PushKind, RedisResult, ServerErrorKind, Value};

use crate::{
    FleetError,
    client::{Connection, Topology},
    runtime,
    script::Script,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// For the first call, which also connects.
pub(crate) const SETUP_TIMEOUT: Duration = Duration::from_secs(5);

const BACKOFF: Backoff =
    Backoff::exponential(Duration::from_millis(20)).max(Duration::from_millis(500));

#[derive(Clone)]
pub(crate) struct Subscription {
    pub(crate) channels: [String; 2],
    /// For the keys of a keyed pool.
    pub(crate) key_channels: Option<[String; 2]>,
    pub(crate) on_notice: Arc<dyn Fn(Notice<'_>) + Send + Sync>,
}

#[derive(Clone, Copy)]
pub(crate) enum Notice<'a> {
    Fleet,
    /// With the name of its hash.
    Key(&'a str),
    /// The connection has dropped or moved, and notices may have gone with it.
    Lost,
}

pub(crate) struct Link {
    topology: Topology,
    subscription: Option<Subscription>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    session: Option<Arc<Session>>,
    attempt: Option<Attempt>,
    /// Since the last reply.
    failures: u32,
    /// No new attempt starts before this, and calls fail with the error meanwhile.
    backoff: Option<(Instant, FleetError)>,
}

type Attempt = Shared<BoxFuture<'static, Result<Arc<Session>, FleetError>>>;

struct Session {
    connection: Connection,
    subscribed: bool,
    /// Unless it is a cluster.
    server: Option<redis::Client>,
    /// Sentinel has moved the primary, or a cluster the subscription's slot.
    has_moved: Arc<AtomicBool>,
    /// The task that watches Sentinel.
    watcher: Option<AbortHandle>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.watcher.as_ref().inspect(|watcher| watcher.abort());
    }
}

impl Link {
    pub(crate) fn new(topology: Topology, subscription: Option<Subscription>) -> Self {
        Self {
            topology,
            subscription,
            state: Mutex::default(),
        }
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        let state = self.state.lock();
        state
            .session
            .as_ref()
            .is_some_and(|session| session.subscribed)
    }

    /// A link to the same server that shares nothing with this one, and so can be on another runtime.
    pub(crate) fn apart(&self) -> Self {
        let state = self.state.lock();
        let session = state.session.as_ref();
        let server = session
            .filter(|it| !it.has_moved.load(Relaxed))
            .and_then(|it| it.server.clone().map(Box::new));
        Self::new(
            server.map_or_else(|| self.topology.clone(), Topology::Single),
            None,
        )
    }

    /// `arguments` adds the number of keys, the keys and the rest. The script may run twice.
    pub(crate) async fn call(
        &self,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
        timeout: Duration,
    ) -> Result<Value, FleetError> {
        let mut in_use = None;
        let calling = async {
            let mut resent = false;
            loop {
                let session = in_use.insert(self.session().await?);
                let error = match session.run(script, &arguments).await {
                    Ok(reply) => {
                        self.state.lock().failures = 0;
                        return Ok(reply);
                    }
                    Err(error) => {
                        // The server is full or is moving the key, and others' calls may well work.
                        let is_about_key = matches!(error.code(), Some("OOM" | "TRYAGAIN"));
                        match FleetError::from_redis(error) {
                            error if error.is_outage() && !is_about_key => error,
                            error => return Err(error),
                        }
                    }
                };
                self.failed(session, &error);
                in_use = None;
                // A connection that died while idle is no outage, so a new one gets a try.
                if std::mem::replace(&mut resent, true) {
                    return Err(error);
                }
            }
        };
        let reply = runtime::timeout(timeout, calling).await;
        reply.unwrap_or_else(|| {
            let error = FleetError::timed_out(timeout);
            if let Some(session) = &in_use {
                self.failed(session, &error);
            }
            Err(error)
        })
    }

    async fn session(&self) -> Result<Arc<Session>, FleetError> {
        let (session, attempt) = {
            let mut state = self.state.lock();
            state
                .session
                .take_if(|session| session.has_moved.load(Relaxed));
            if state.session.is_none() && state.attempt.is_none() {
                match &state.backoff {
                    Some((until, error)) if Instant::now() < *until => return Err(error.clone()),
                    _ => state.attempt = Some(self.connect()),
                }
            }
            (state.session.clone(), state.attempt.clone())
        };
        match (session, attempt) {
            (Some(session), None) => Ok(session),
            (Some(session), Some(attempt)) => Ok(match attempt.clone().now_or_never() {
                Some(result) => self.conclude(&attempt, result).unwrap_or(session),
                None => session,
            }),
            (None, attempt) => {
                let attempt = attempt.expect("one was started above");
                self.conclude(&attempt, attempt.clone().await)
            }
        }
    }

    /// Every caller that waited for `attempt` comes here, and the first one records its result.
    fn conclude(
        &self,
        attempt: &Attempt,
        result: Result<Arc<Session>, FleetError>,
    ) -> Result<Arc<Session>, FleetError> {
        let mut state = self.state.lock();
        if state
            .attempt
            .take_if(|current| current.ptr_eq(attempt))
            .is_some()
        {
            match &result {
                Ok(session) => state.session = Some(session.clone()),
                Err(error) => state.back_off(error),
            }
        }
        result
    }

    fn failed(&self, session: &Arc<Session>, error: &FleetError) {
        let mut state = self.state.lock();
        if !state
            .session
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, session))
        {
            return;
        }
        // A limiter's or a pool's keys are all over a cluster. One shard's failure must not stop the others, so
        // the old connection serves until a new one is ready.
        let spans_shards = matches!(self.topology, Topology::Cluster(_))
            && (self.subscription.as_ref()).is_none_or(|it| it.key_channels.is_some());
        let now = Instant::now();
        if !spans_shards {
            state.session = None;
            state.back_off(error);
        } else if state.attempt.is_none()
            && state
                .backoff
                .as_ref()
                .is_none_or(|(until, _)| *until <= now)
        {
            state.attempt = Some(self.connect());
            state.backoff = Some((now + CONNECT_TIMEOUT, error.clone()));
        }
    }

    fn connect(&self) -> Attempt {
        let opening = Session::open(self.topology.clone(), self.subscription.clone());
        async {
            let opening = AssertUnwindSafe(opening).catch_unwind();
            match runtime::timeout(CONNECT_TIMEOUT, opening).await {
                Some(Ok(session)) => session,
                Some(Err(payload)) => Err(FleetError::from_panic(&*payload)
                    .unwrap_or_else(|| panic::resume_unwind(payload))),
                None => Err(FleetError::timed_out(CONNECT_TIMEOUT)),
            }
        }
        .boxed()
        .shared()
    }
}

impl State {
    fn back_off(&mut self, error: &FleetError) {
        let delay = match self.failures {
            0 => Duration::ZERO,
            failures => BACKOFF.delay(failures),
        };
        self.failures = self.failures.saturating_add(1);
        self.backoff = Some((Instant::now() + delay, error.clone()));
    }
}

impl Session {
    async fn open(
        topology: Topology,
        subscription: Option<Subscription>,
    ) -> Result<Arc<Self>, FleetError> {
        let has_moved = Arc::new(AtomicBool::new(false));
        let (flag, listener) = (has_moved.clone(), subscription.clone());
        let tell = move |notice: Notice<'_>, of_move: bool| {
            flag.fetch_or(of_move, Relaxed);
            listener.as_ref().inspect(|it| (it.on_notice)(notice));
        };
        let tell_of_push = tell.clone();
        let on_push = move |push: PushInfo| match (&push.kind, &push.data[..]) {
            (PushKind::SSubscribe | PushKind::Subscribe, _) => {}
            (PushKind::SMessage, _) => tell_of_push(Notice::Fleet, false),
            (PushKind::Message, [_, Value::BulkString(name)]) => {
                tell_of_push(Notice::Key(&String::from_utf8_lossy(name)), false);
            }
            (kind, _) => tell_of_push(Notice::Lost, *kind == PushKind::SUnsubscribe),
        };
        let (mut connection, server) = topology.connect(CONNECT_TIMEOUT, on_push).await?;
        // It fails for a user who may not subscribe, and on a cluster client that speaks RESP2.
        // Polls then do the work, and a broken connection shows at the first call.
        let mut subscribed = subscription.is_some();
        for channel in subscription
            .iter()
            .flat_map(|subscription| &subscription.channels)
        {
            subscribed = subscribed && connection.subscribe(channel).await.is_ok();
        }
        let key_channels = subscription.and_then(|it| it.key_channels);
        for channel in key_channels.iter().flatten() {
            subscribed = subscribed && connection.subscribe_everywhere(channel).await.is_ok();
        }
        let mut watcher = None;
        if let (Topology::Sentinel(sentinels), Some(server)) = (topology, &server) {
            let address = server.get_connection_info().addr().clone();
            let (watching, handle) = abortable(async move {
                sentinels.moved_from(&address).await;
                tell(Notice::Lost, true);
            });
            runtime::spawn(watching.map(drop));
            watcher = Some(handle);
        }
        Ok(Arc::new(Self {
            connection,
            subscribed,
            server,
            has_moved,
            watcher,
        }))
    }

    async fn run(&self, script: &Script, arguments: &impl Fn(&mut Cmd)) -> RedisResult<Value> {
        let command = |name: &str, script: &str| {
            let mut command = Cmd::with_capacity(12, 384);
            arguments(command.arg(name).arg(script));
            command
        };
        let mut connection = self.connection.clone();
        match connection.query(&command("EVALSHA", &script.hash)).await {
            // Not SCRIPT LOAD, which needs every node of a cluster to be up.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                connection.query(&command("EVAL", &script.source)).await
            }
            reply => reply,
        }
    }
}
