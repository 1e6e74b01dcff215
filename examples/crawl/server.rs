//! A server that answers 429 above its quota, and 503 to the first visit of some pages.

use std::{
    collections::HashSet,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    extract::{Path, State},
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::get,
};
use permit_pool::{Quota, RateLimiter, clock::StdClock};
use tokio::{net::TcpListener, time::sleep};

pub const PER_SECOND: u32 = 200;
const BURST: u32 = 100;
/// One page in this many fails once.
const FLAKY_EVERY: u32 = 10;

struct Site {
    quota: RateLimiter<StdClock>,
    failed_once: Mutex<HashSet<u32>>,
    throttled: AtomicUsize,
}

pub struct Server {
    address: SocketAddr,
    site: Arc<Site>,
}

impl Server {
    /// Serves until the program ends, starting with a full quota.
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let site = Arc::new(Site {
            quota: RateLimiter::new(Quota::per_second(PER_SECOND).burst(BURST), StdClock::new()),
            failed_once: Mutex::default(),
            throttled: AtomicUsize::new(0),
        });
        let app = Router::new()
            .route("/pages/{page}", get(serve_page))
            .with_state(site.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok(Self { address, site })
    }

    pub fn url(&self, page: u32) -> String {
        format!("http://{}/pages/{page}", self.address)
    }

    /// How many 429s it has sent.
    pub fn throttled(&self) -> usize {
        self.site.throttled.load(Relaxed)
    }

    /// How many 503s it has sent.
    pub fn unavailable(&self) -> usize {
        self.site.failed_once.lock().unwrap().len()
    }
}

pub fn text_of(page: u32) -> String {
    format!("This is page {page}.")
}

async fn serve_page(State(site): State<Arc<Site>>, Path(page): Path<u32>) -> Response {
    if let Err(refusal) = site.quota.try_acquire(1) {
        site.throttled.fetch_add(1, Relaxed);
        // The header is in whole seconds, and rounding down would invite the client back too soon.
        let header = refusal
            .retry_after()
            .map(|wait| [(RETRY_AFTER, wait.as_secs_f64().ceil().to_string())]);
        return (StatusCode::TOO_MANY_REQUESTS, header, ()).into_response();
    }
    sleep(Duration::from_millis(fastrand::u64(2..=6))).await;
    if page % FLAKY_EVERY == 0 && site.failed_once.lock().unwrap().insert(page) {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    text_of(page).into_response()
}
