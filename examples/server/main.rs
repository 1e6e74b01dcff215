//! axum behind a pool, with a rate for each client: `cargo run --example server`.
//!
//! `GET /work` answers 200, or 429 over the client's rate, or 503 when the queue is full.
//! `GET /metrics` shows the pool and the layers to Prometheus, and `GET /stats` to people. Ctrl-C finishes what was
//! accepted, and then exits. The settings are in `server.toml`, and the limiting is in `limits.rs`.

mod app;

use std::{fs, net::SocketAddr, path::PathBuf};

use anyhow::Context;
use clap::Parser;
use permit_pool::clock::TokioClock;
use tokio::net::TcpListener;

/// A web server that answers what it can, and refuses the rest at once.
#[derive(Parser)]
struct Options {
    /// The settings, in TOML
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/server/server.toml"))]
    file: PathBuf,
    /// Where to listen, in place of the file's address
    #[arg(long)]
    listen: Option<SocketAddr>,
    /// Print the settings as they were understood, and exit
    #[arg(long)]
    check: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let read = || anyhow::Ok(toml::from_str(&fs::read_to_string(&options.file)?)?);
    let mut settings: app::Settings =
        read().with_context(|| format!("cannot read {}", options.file.display()))?;
    settings.listen = options.listen.unwrap_or(settings.listen);
    if options.check {
        println!("{settings:#?}");
        return Ok(());
    }

    let listener = TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}", settings.listen))?;
    let address = listener.local_addr()?;
    println!("Try http://{address}/work and then /metrics or /stats");

    let ctrl_c = async {
        tokio::signal::ctrl_c().await.expect("Ctrl-C can be caught");
        println!("Finishing the requests that were accepted");
    };
    Ok(app::serve(listener, settings, TokioClock::new(), ctrl_c).await?)
}
