//! The settings and the routes.

#[path = "limits.rs"]
mod limits;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{
    Extension, Json, Router,
    extract::{Request, State},
    http::{Extensions, header::CONTENT_TYPE},
    middleware::map_request_with_state,
    response::IntoResponse,
    routing::get,
};
use permit_pool::{
    Percentiles, PoolCollector, PoolConfig, Quota, SharedPool,
    clock::Timer,
    tower::{ClientAddress, IpNet, LayerCollector},
};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// `server.toml` says what each of these means.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub listen: SocketAddr,
    work_ms: u32,
    pool: PoolConfig,
    clients: Clients,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Clients {
    free: Quota,
    #[serde(default = "no_cap")]
    free_daily: Quota,
    gold: Quota,
    #[serde(default = "no_cap")]
    gold_daily: Quota,
    gold_keys: Vec<String>,
    #[serde(default)]
    trusted_proxies: Vec<IpNet>,
    #[serde(default)]
    dry_run: bool,
}

fn no_cap() -> Quota {
    Quota::fixed_window(u32::MAX, Duration::from_secs(24 * 60 * 60))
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

impl Client {
    fn of(request: &Extensions) -> Self {
        request.get().cloned().expect("`identify` comes first")
    }
}

struct App<C: ServerClock> {
    settings: Settings,
    pool: SharedPool<C>,
    address: ClientAddress,
    layers: LayerCollector,
    registry: Registry,
    clock: C,
}

/// Serves until `shutdown`, then finishes the requests that were accepted, queued ones included.
pub async fn serve<C: ServerClock>(
    listener: TcpListener,
    settings: Settings,
    clock: C,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let pool = settings.pool.build(clock.clone()).shared();
    let (pools, mut registry) = (PoolCollector::new(), Registry::default());
    pools.insert("work", pool.clone());
    registry.register_collector(Box::new(pools));
    let layers = LayerCollector::new();
    registry.register_collector(Box::new(layers.clone()));
    let routes = routes(Arc::new(App {
        address: ClientAddress::new().trust(settings.clients.trusted_proxies.clone()),
        layers,
        settings,
        pool: pool.clone(),
        registry,
        clock,
    }));
    let service = routes.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, service)
        .with_graceful_shutdown(async move {
            shutdown.await;
            pool.close();
            // The port stays open meanwhile, so latecomers get a 503 and `/metrics` still answers.
            pool.drain().await;
        })
        .await
}

fn routes<C: ServerClock>(app: Arc<App<C>>) -> Router {
    let routes = Router::new()
        .route("/work", get(work::<C>))
        .route("/metrics", get(metrics::<C>))
        .route("/stats", get(stats::<C>))
        .with_state(app.clone());
    limits::guard(routes, &app).layer(map_request_with_state(app, identify::<C>))
}

async fn identify<C: ServerClock>(State(app): State<Arc<App<C>>>, mut request: Request) -> Request {
    let address = app.address.of(&request).expect("`serve` records peers");
    // A key that we do not know counts for nothing, or each made-up one would be a full bucket.
    let offered = request.headers().get("x-api-key");
    let mut keys = app.settings.clients.gold_keys.iter();
    let client = keys
        .find(|&key| offered.is_some_and(|offered| offered == key))
        .map_or(Client::Free(address), |key| Client::Gold(key.clone()));
    request.extensions_mut().insert(client);
    request
}

async fn metrics<C: ServerClock>(State(app): State<Arc<App<C>>>) -> impl IntoResponse {
    let mut page = String::new();
    prometheus_text::encode(&mut page, &app.registry).expect("a string takes any text");
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        page,
    )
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
    let latency = app.pool.latency();
    Json(json!({
        "limit": stats.limit,
        "running": stats.running,
        "queued": stats.queued,
        "completed": stats.completed,
        "refused": stats.refused,
        "cancelled": stats.cancelled,
        "closed": app.pool.is_closed(),
        "queued_ms": latency.map(|it| in_ms(it.queued)),
        "running_ms": latency.map(|it| in_ms(it.running)),
    }))
}
