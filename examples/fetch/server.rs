//! A slow and slightly unreliable server that counts its requests in flight.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use tokio::{net::TcpListener, runtime::Builder, time::sleep};

/// One page in this many is answered with a 500.
pub const FAIL_EVERY: u32 = 50;

#[derive(Default)]
struct InFlight {
    now: AtomicUsize,
    peak: AtomicUsize,
}

pub struct Server {
    pub address: SocketAddr,
    in_flight: Arc<InFlight>,
}

impl Server {
    /// Serves until the program ends, on a thread and a runtime that the client does not share.
    pub fn start() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let address = listener.local_addr()?;
        let in_flight = Arc::<InFlight>::default();
        let app = Router::new()
            .route("/pages/{page}", get(serve_page))
            .with_state(in_flight.clone());
        thread::spawn(move || runtime.block_on(async { axum::serve(listener, app).await }));
        Ok(Self { address, in_flight })
    }

    /// The most requests that were ever being served at once.
    pub fn peak(&self) -> usize {
        self.in_flight.peak.load(SeqCst)
    }
}

/// Every reply names its page, failures too, so that a caller can tell whether it got its own.
async fn serve_page(
    State(in_flight): State<Arc<InFlight>>,
    Path(page): Path<u32>,
) -> (StatusCode, String) {
    let now = in_flight.now.fetch_add(1, SeqCst) + 1;
    in_flight.peak.fetch_max(now, SeqCst);
    // Uneven latency makes the replies finish out of order.
    sleep(Duration::from_millis(fastrand::u64(2..=6))).await;
    in_flight.now.fetch_sub(1, SeqCst);

    let status = if page % FAIL_EVERY == FAIL_EVERY - 1 {
        StatusCode::INTERNAL_SERVER_ERROR
    } else {
        StatusCode::OK
    };
    (status, page.to_string())
}
