//! The routes and what guards them: first the client's rate, then the pool.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    num::{NonZeroU16, NonZeroU32},
    sync::Arc,
    time::Duration,
};

use axum::{
    BoxError, Extension, Json, Router,
    error_handling::HandleErrorLayer,
    extract::{ConnectInfo, Request, State},
    http::{StatusCode, header::RETRY_AFTER},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use clap::Parser;
use permit_pool::{
    KeyedRateLimiter, Percentiles, Pool, PoolError, Priority, Quota, Refusal, SharedPool,
    clock::Timer, tower::PoolLayer,
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower::ServiceBuilder;

/// How many times the free tier's rate and burst a gold key gets.
const GOLD_FACTOR: u32 = 10;

/// A web server that answers what it can, and refuses the rest at once.
#[derive(Parser)]
pub struct Settings {
    /// Where to listen
    #[arg(long, default_value = "127.0.0.1:3000")]
    pub listen: SocketAddr,
    /// Requests that are worked on at once
    #[arg(long, default_value = "8")]
    limit: NonZeroU16,
    /// Requests that may wait; any more get 503
    #[arg(long, default_value_t = 16)]
    max_queued: usize,
    /// How long each request's work takes, in milliseconds
    #[arg(long, default_value_t = 100)]
    work_ms: u32,
    /// Requests a minute for each address; any more get 429
    #[arg(long, default_value = "60")]
    per_minute: NonZeroU32,
    /// Requests that an address may send together
    #[arg(long, default_value = "10")]
    burst: NonZeroU32,
    /// An `x-api-key` that gets ten times the rate and burst, and goes first in the queue
    #[arg(long)]
    gold_key: Vec<String>,
}

impl Settings {
    fn quota(&self, factor: u32) -> Quota {
        Quota::per_minute(self.per_minute.get().saturating_mul(factor))
            .burst(self.burst.get().saturating_mul(factor))
    }
}

/// A clock that axum's tasks can share. Tests pass a manual one.
pub trait ServerClock: Timer<Sleep: Send> + Clone + Send + Sync + 'static {}
impl<C: Timer<Sleep: Send> + Clone + Send + Sync + 'static> ServerClock for C {}

/// Whose bucket a request is charged to.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Client {
    Free(IpAddr),
    Gold(String),
}

struct App<C: ServerClock> {
    settings: Settings,
    pool: SharedPool<C>,
    rates: KeyedRateLimiter<Client, C>,
    clock: C,
}

/// Serves until `shutdown`, then finishes the requests that were accepted, queued ones included.
pub async fn serve<C: ServerClock>(
    listener: TcpListener,
    settings: Settings,
    clock: C,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let pool = Pool::builder(settings.limit.get().into())
        .max_queued(settings.max_queued)
        // Gold goes first, but cannot starve the free tier.
        .shares(8, 2, 1)
        .clock(clock.clone())
        .latency()
        .build()
        .shared();
    let rates = KeyedRateLimiter::new(settings.quota(1), clock.clone());
    for key in &settings.gold_key {
        rates.set_key_quota(Client::Gold(key.clone()), settings.quota(GOLD_FACTOR));
    }
    let routes = routes(Arc::new(App {
        settings,
        pool: pool.clone(),
        rates,
        clock,
    }));
    let service = routes.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, service)
        .with_graceful_shutdown(async move {
            shutdown.await;
            pool.close();
            // The port stays open meanwhile, so latecomers get a 503 and `/stats` still answers.
            pool.drain().await;
        })
        .await
}

fn routes<C: ServerClock>(app: Arc<App<C>>) -> Router {
    let by_tier = PoolLayer::new(app.pool.clone()).job(|request: &Request, job| {
        match request.extensions().get() {
            Some(Client::Gold(_)) => job.priority(Priority::High),
            _ => job,
        }
    });
    let guards = ServiceBuilder::new()
        .layer(middleware::from_fn_with_state(app.clone(), charge::<C>))
        .layer(HandleErrorLayer::new(unavailable))
        .layer(by_tier);
    Router::new()
        .route("/work", get(work::<C>).route_layer(guards))
        // Unguarded, because it matters most when the pool is full.
        .route("/stats", get(stats::<C>))
        .with_state(app)
}

/// Comes before the pool, so that a client over its rate takes no place in the queue.
async fn charge<C: ServerClock>(
    State(app): State<Arc<App<C>>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    // A key that we do not know counts for nothing, or each made-up one would be a full bucket.
    let offered = request.headers().get("x-api-key");
    let mut keys = app.settings.gold_key.iter();
    let client = keys
        .find(|&key| offered.is_some_and(|offered| offered == key))
        .map_or(Client::Free(peer.ip()), |key| Client::Gold(key.clone()));

    if let Err(refusal) = app.rates.try_acquire(&client, 1) {
        return too_many_requests(refusal);
    }
    request.extensions_mut().insert(client.clone());
    let response = next.run(request).await;
    if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        // A full pool is not the client's doing.
        app.rates.refund(&client, 1);
    }
    response
}

fn too_many_requests(refusal: Refusal) -> Response {
    // The header is in whole seconds. Rounded down, it would bring the client back too soon.
    let whole_seconds = |wait: Duration| wait.as_nanos().div_ceil(1_000_000_000).to_string();
    let header = refusal
        .retry_after()
        .map(|wait| [(RETRY_AFTER, whole_seconds(wait))]);
    let body = format!("{refusal}\n");
    (StatusCode::TOO_MANY_REQUESTS, header, body).into_response()
}

async fn unavailable(error: BoxError) -> (StatusCode, String) {
    let status = if error.is::<PoolError>() {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        StatusCode::INTERNAL_SERVER_ERROR
    };
    (status, format!("{error}\n"))
}

/// Stands for a call to a database or another service.
async fn work<C: ServerClock>(
    State(app): State<Arc<App<C>>>,
    Extension(client): Extension<Client>,
) -> &'static str {
    let done = app.clock.now() + Duration::from_millis(app.settings.work_ms.into());
    app.clock.sleep_until(done).await;
    match client {
        Client::Free(_) => "done, on the free tier\n",
        Client::Gold(_) => "done, on the gold tier\n",
    }
}

async fn stats<C: ServerClock>(State(app): State<Arc<App<C>>>) -> Json<Value> {
    let in_ms = |times: Percentiles| {
        let [p50, p95, p99, max] =
            [times.p50, times.p95, times.p99, times.max].map(|time| time.as_micros() as f64 / 1e3);
        json!({ "p50": p50, "p95": p95, "p99": p99, "max": max })
    };
    let stats = app.pool.stats();
    let latency = app.pool.latency().expect("the pool measures latency");
    Json(json!({
        "limit": stats.limit,
        "running": stats.running,
        "queued": stats.queued,
        "completed": stats.completed,
        "refused": stats.refused,
        "cancelled": stats.cancelled,
        "closed": app.pool.is_closed(),
        "queued_ms": in_ms(latency.queued),
        "running_ms": in_ms(latency.running),
    }))
}
