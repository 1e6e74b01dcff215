//! The middleware against real servers on loopback. A test waits for events, and asserts no duration.

mod bodies;
mod hosts;
mod retries;
mod server;

use std::time::Duration;

use permit_pool::{Backoff, PerKey, Retry};
use permit_pool_reqwest::HostLimits;
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use server::Server;

fn limits(per_host: PerKey) -> HostLimits {
    HostLimits::new(per_host).retry(Retry::new(Backoff::exponential(Duration::ZERO)))
}

fn plain_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

fn client(limits: &HostLimits) -> ClientWithMiddleware {
    limits.client(plain_client())
}

fn get(limits: &HostLimits, server: &Server) -> RequestBuilder {
    client(limits).get(server.url.clone())
}

/// Turns a hang into a failure.
async fn soon<F: Future>(future: F) -> F::Output {
    let output = tokio::time::timeout(Duration::from_secs(30), future).await;
    output.expect("it hangs")
}
