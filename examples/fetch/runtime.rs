//! All that differs between the runtimes: blocking, spawning and sockets. The pool needs none of it.

use std::{io, net::SocketAddr};

use clap::ValueEnum;
use futures_util::{FutureExt, future::BoxFuture};
use hyper_util::rt::TokioIo;
use smol_hyper::rt::FuturesIo;

#[derive(Clone, Copy, ValueEnum)]
pub enum Runtime {
    Tokio,
    Smol,
    AsyncStd,
}

/// Any runtime's socket, as hyper wants it.
pub trait Socket: hyper::rt::Read + hyper::rt::Write + Send + Unpin {}

impl<T: hyper::rt::Read + hyper::rt::Write + Send + Unpin> Socket for T {}

impl Runtime {
    pub fn block_on<F: Future>(self, future: F) -> io::Result<F::Output> {
        Ok(match self {
            Self::Tokio => tokio::runtime::Runtime::new()?.block_on(future),
            Self::Smol => smol::block_on(future),
            Self::AsyncStd => async_std::task::block_on(future),
        })
    }

    /// Starts a task now, and returns a future of its output.
    pub fn spawn<T: Send + 'static>(
        self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> BoxFuture<'static, T> {
        match self {
            Self::Tokio => tokio::spawn(future)
                .map(|joined| joined.expect("a task panicked"))
                .boxed(),
            Self::Smol => smol::spawn(future).boxed(),
            Self::AsyncStd => async_std::task::spawn(future).boxed(),
        }
    }

    /// Starts a task that nobody waits for.
    pub fn detach(self, future: impl Future<Output: Send> + Send + 'static) {
        match self {
            Self::Tokio => drop(tokio::spawn(future)),
            Self::Smol => smol::spawn(future).detach(),
            Self::AsyncStd => drop(async_std::task::spawn(future)),
        }
    }

    pub async fn connect(self, to: SocketAddr) -> io::Result<Box<dyn Socket>> {
        Ok(match self {
            Self::Tokio => Box::new(TokioIo::new(tokio::net::TcpStream::connect(to).await?)),
            Self::Smol => Box::new(FuturesIo::new(smol::net::TcpStream::connect(to).await?)),
            Self::AsyncStd => Box::new(FuturesIo::new(
                async_std::net::TcpStream::connect(to).await?,
            )),
        })
    }
}
