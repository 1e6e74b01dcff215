//! axum behind a pool, with a rate for each client: `cargo run --example server -- --gold-key abc`.
//!
//! `GET /work` answers 200, or 429 over the client's rate, or 503 when the queue is full.
//! `GET /stats` shows the pool. Ctrl-C finishes what was accepted, and then exits.

mod app;

use anyhow::Context;
use clap::Parser;
use permit_pool::clock::TokioClock;
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let settings = app::Settings::parse();
    let listener = TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}", settings.listen))?;
    let address = listener.local_addr()?;
    println!("Try http://{address}/work and http://{address}/stats");

    let ctrl_c = async {
        tokio::signal::ctrl_c().await.expect("Ctrl-C can be caught");
        println!("Finishing the requests that were accepted");
    };
    Ok(app::serve(listener, settings, TokioClock::new(), ctrl_c).await?)
}
