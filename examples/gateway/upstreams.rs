//! Mock upstreams on loopback, one for each API key. They enforce no limit, and log every request.

use std::{
    io,
    net::Ipv4Addr,
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::Path,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use tokio::{net::TcpListener, time::sleep};

use crate::plans::MAX_TOKENS;

pub const COUNT: usize = 3;
/// This upstream answers 503 during `OUTAGE`, which counts from the first request to any of them.
pub const FAILING: usize = 1;
pub const OUTAGE: Range<Duration> = Duration::from_secs(3)..Duration::from_secs(5);

/// A request, as its upstream saw it.
#[derive(Clone)]
pub struct Visit {
    pub upstream: usize,
    pub tenant: String,
    pub arrived: Instant,
    pub answered: Instant,
    /// `None` if it came during the outage.
    pub tokens: Option<u32>,
}

/// In the order of arrival.
type Log = Arc<Mutex<Vec<Visit>>>;

pub struct Mocks {
    /// Post to one of these, with a tenant's name appended. The reply is the number of tokens used.
    pub urls: Vec<String>,
    log: Log,
}

impl Mocks {
    /// Serves until the program ends.
    pub async fn start() -> io::Result<Self> {
        let (mut urls, log) = (Vec::new(), Log::default());
        for upstream in 0..COUNT {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            urls.push(format!("http://{}/", listener.local_addr()?));
            let log = log.clone();
            let serve = post(move |Path(tenant)| serve(log, upstream, tenant));
            let app = Router::new().route("/{tenant}", serve);
            tokio::spawn(axum::serve(listener, app).into_future());
        }
        Ok(Self { urls, log })
    }

    pub fn visits(&self) -> Vec<Visit> {
        self.log.lock().unwrap().clone()
    }
}

async fn serve(log: Log, upstream: usize, tenant: String) -> Response {
    let tokens = fastrand::u32(MAX_TOKENS / 3..=MAX_TOKENS);
    let index = {
        let mut log = log.lock().unwrap();
        let now = Instant::now();
        let age = log
            .first()
            .map_or(Duration::ZERO, |first| now - first.arrived);
        let is_down = upstream == FAILING && OUTAGE.contains(&age);
        log.push(Visit {
            upstream,
            tenant,
            arrived: now,
            answered: now,
            tokens: (!is_down).then_some(tokens),
        });
        if is_down {
            let wait = (OUTAGE.end - age).as_millis() + 1;
            let header = [("retry-after-ms", wait.to_string())];
            return (StatusCode::SERVICE_UNAVAILABLE, header).into_response();
        }
        log.len() - 1
    };
    sleep(Duration::from_millis(fastrand::u64(5..=15))).await;
    log.lock().unwrap()[index].answered = Instant::now();
    tokens.to_string().into_response()
}
