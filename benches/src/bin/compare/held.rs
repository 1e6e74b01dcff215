//! tower's `ConcurrencyLimit`, as it would be if it kept its permit until the body has ended.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::Response;
use http_body::{Body, Frame};
use pin_project_lite::pin_project;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;
use tower::Service;

pub struct HeldLimit<S> {
    inner: S,
    semaphore: PollSemaphore,
    permit: Option<OwnedSemaphorePermit>,
}

impl<S> HeldLimit<S> {
    pub fn new(inner: S, limit: usize) -> Self {
        Self {
            inner,
            semaphore: PollSemaphore::new(Arc::new(Semaphore::new(limit))),
            permit: None,
        }
    }
}

impl<S: Clone> Clone for HeldLimit<S> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            semaphore: self.semaphore.clone(),
            permit: None,
        }
    }
}

impl<S: Service<R, Response = Response<B>>, R, B> Service<R> for HeldLimit<S> {
    type Response = Response<Holding<B>>;
    type Error = S::Error;
    type Future = Holding<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        if self.permit.is_none() {
            self.permit = ready!(self.semaphore.poll_acquire(cx));
        }
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        Holding {
            permit: self.permit.take(),
            inner: self.inner.call(request),
        }
    }
}

pin_project! {
    /// A response's future, or its body.
    pub struct Holding<T> {
        #[pin]
        inner: T,
        permit: Option<OwnedSemaphorePermit>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for Holding<F> {
    type Output = Result<Response<Holding<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.inner.poll(cx))?;
        let permit = this.permit.take();
        Poll::Ready(Ok(response.map(|inner| Holding { inner, permit })))
    }
}

/// The permit goes back when the body is dropped.
impl<B: Body> Body for Holding<B> {
    type Data = B::Data;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        self.project().inner.poll_frame(cx)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }
}
