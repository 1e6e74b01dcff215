//! A host on loopback that plays a script, and counts what it sees.

use std::{
    future::pending,
    io,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, body::Body, response::Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use permit_pool_reqwest::Host;
use reqwest::Url;
use tokio::net::TcpListener;

pub struct Server {
    pub url: Url,
    requests: Arc<AtomicUsize>,
}

impl Server {
    /// `script` answers each request by its number, from 0.
    pub async fn start(script: impl Fn(usize) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}/page?q=1", listener.local_addr().unwrap());
        let requests = Arc::new(AtomicUsize::new(0));
        let (script, count) = (Arc::new(script), requests.clone());
        let app = Router::new()
            .fallback(move |_: Bytes| async move { script(count.fetch_add(1, SeqCst)) });
        tokio::spawn(axum::serve(listener, app).into_future());
        let url = url.parse().unwrap();
        Self { url, requests }
    }

    pub fn requests(&self) -> usize {
        self.requests.load(SeqCst)
    }

    pub fn host(&self) -> Host {
        Host::from(&self.url)
    }
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Body>) -> Response {
    let head = Response::builder().status(status);
    let head = (headers.iter()).fold(head, |head, &(name, value)| head.header(name, value));
    head.body(body.into()).unwrap()
}

/// One chunk, and then nothing for ever.
pub fn endless() -> Body {
    let first = stream::iter([io::Result::Ok("first")]);
    Body::from_stream(first.chain(stream::once(pending())))
}

/// More than is read ahead.
pub const LARGE: usize = 4 << 20;

pub fn large() -> Body {
    static BYTES: [u8; LARGE] = [0; LARGE];
    Body::from(&BYTES[..])
}
