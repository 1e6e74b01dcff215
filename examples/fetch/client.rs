//! hyper's HTTP client, on the sockets of any runtime.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use http_body_util::{BodyExt, Empty};
use hyper::{Request, StatusCode, body::Bytes, client::conn::http1, header::HOST};

use crate::runtime::Runtime;

type Connection = http1::SendRequest<Empty<Bytes>>;

pub struct Reply {
    pub status: StatusCode,
    /// The page that the server says this is.
    pub page: u32,
}

/// It opens a connection whenever none is idle, so it limits nothing itself.
#[derive(Clone)]
pub struct Client {
    runtime: Runtime,
    server: SocketAddr,
    /// Kept for reuse, because a connection for each request would run out of ports.
    idle: Arc<Mutex<Vec<Connection>>>,
}

impl Client {
    pub fn new(runtime: Runtime, server: SocketAddr) -> Self {
        Self {
            runtime,
            server,
            idle: Arc::default(),
        }
    }

    pub async fn get(&self, page: u32) -> Result<Reply> {
        let request = Request::get(format!("/pages/{page}"))
            .header(HOST, self.server.to_string())
            .body(Empty::new())?;
        let mut connection = self.connection().await?;
        connection.ready().await?;
        let response = connection.send_request(request).await?;
        let status = response.status();
        let body = response.collect().await?.to_bytes();
        self.idle.lock().unwrap().push(connection);
        let page = std::str::from_utf8(&body)?.parse()?;
        Ok(Reply { status, page })
    }

    async fn connection(&self) -> Result<Connection> {
        if let Some(connection) = self.idle.lock().unwrap().pop() {
            return Ok(connection);
        }
        let socket = self.runtime.connect(self.server).await?;
        let (connection, driver) = http1::handshake(socket).await?;
        // The driver's errors also reach the request that they break.
        self.runtime.detach(driver);
        Ok(connection)
    }
}
