//! An HTTP server that knows nothing of the fleet, and counts.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::{Path, State},
    routing::get,
};
use tokio::net::TcpListener;

use crate::{RATE, WORKERS};

#[derive(Clone, Default)]
pub struct Counts {
    pub requests: [u64; WORKERS],
    pub peak: usize,
    /// The most by which the requests of any span were above `RATE × span`.
    pub largest_burst: f64,
    running: usize,
    burst: f64,
    last: Option<Instant>,
}

impl Counts {
    pub fn total(&self) -> u64 {
        self.requests.iter().sum()
    }

    fn arrive(&mut self, worker: usize) {
        let now = Instant::now();
        let gap = self
            .last
            .replace(now)
            .map_or(Duration::ZERO, |last| now - last);
        self.burst = (self.burst - f64::from(RATE) * gap.as_secs_f64()).max(0.0) + 1.0;
        self.largest_burst = self.largest_burst.max(self.burst);
        self.requests[worker % WORKERS] += 1;
        self.running += 1;
        self.peak = self.peak.max(self.running);
    }
}

pub struct Api {
    address: SocketAddr,
    counts: Arc<Mutex<Counts>>,
}

impl Api {
    pub async fn start() -> std::io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let api = Self {
            address: listener.local_addr()?,
            counts: Arc::default(),
        };
        let router = Router::new().route("/{worker}", get(answer));
        tokio::spawn(axum::serve(listener, router.with_state(api.counts.clone())).into_future());
        Ok(api)
    }

    pub fn address(&self, worker: usize) -> String {
        format!("http://{}/{worker}", self.address)
    }

    pub fn counts(&self) -> Counts {
        self.counts.lock().unwrap().clone()
    }
}

async fn answer(State(counts): State<Arc<Mutex<Counts>>>, Path(worker): Path<usize>) {
    counts.lock().unwrap().arrive(worker);
    // A guard, because a killed worker's requests are dropped.
    let _running = scopeguard::guard((), |()| counts.lock().unwrap().running -= 1);
    // So that the limit and the rate both come into play.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(10..90))).await;
}
