//! The HTTP layers over loopback, between real servers and real clients.

mod grpc;
mod sockets;

use std::time::{Duration, Instant};

/// Lets the server and its clients run until `holds`. Only a hang takes the whole 30 s.
async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let since = Instant::now();
    while !holds().await {
        assert!(
            since.elapsed() < Duration::from_secs(30),
            "it never came about"
        );
        tokio::task::yield_now().await;
    }
}
