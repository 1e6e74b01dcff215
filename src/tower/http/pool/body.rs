//! A response's body, which holds the request's slot.

use alloc::boxed::Box;
use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::{
    policy::{Outcome, Report},
    pool::{EndReason, JobGuard, PoolHandle},
};

pin_project! {
    /// The body of an [`HttpService`](super::HttpService)'s response. It gives the request's slot
    /// back when it ends, fails or is dropped.
    ///
    /// One that is made with `From` or `Default` has no slot, so that outer layers can answer too.
    ///
    /// ```
    /// use http_body_util::{BodyExt, Full};
    /// use permit_pool::{Pool, tower::HttpLayer};
    /// use tower::{Layer, ServiceExt, service_fn};
    ///
    /// # smol::block_on(async {
    /// let pool = Pool::new(8).shared();
    /// let hello = service_fn(async |_| http::Response::builder().body(Full::new(&b"hello"[..])));
    /// let response = HttpLayer::new(pool.clone()).layer(hello).oneshot(http::Request::new(())).await?;
    /// assert_eq!(pool.stats().running, 1);
    /// response.collect().await?;
    /// assert_eq!(pool.stats().running, 0);
    /// # anyhow::Ok(()) }).unwrap();
    /// ```
    pub struct SlotBody<B, P: PoolHandle> {
        // Before `sending`, so that it is gone before the slot is free.
        #[pin]
        body: Option<B>,
        sending: Option<Sending<P>>,
    }
}

/// A job whose response has begun. Dropping it ends the job.
pub(super) struct Sending<P: PoolHandle> {
    pub(super) guard: JobGuard<P>,
    /// What the head of the response said.
    pub(super) outcome: Outcome,
    pub(super) report: Option<Box<Report>>,
    /// The bytes that are still to come, and `u64::MAX` if nobody has said. A server drops a body
    /// that has reached its stated length without polling it again, and that is no client leaving.
    pub(super) unsent: u64,
}

impl<P: PoolHandle> Drop for Sending<P> {
    #[inline]
    fn drop(&mut self) {
        let reason = match (self.unsent, self.outcome) {
            (0, _) => EndReason::Completed,
            // The guard's own drop cancels the job, with no outcome.
            (_, Outcome::Success) => return,
            _ => EndReason::Cancelled,
        };
        self.guard
            .finish(self.outcome, self.report.as_deref(), reason);
    }
}

impl<B, P: PoolHandle> SlotBody<B, P> {
    #[inline]
    pub(super) fn new(body: B, sending: Option<Sending<P>>) -> Self {
        let body = Some(body);
        Self { body, sending }
    }
}

impl<B: Body, P: PoolHandle> Body for SlotBody<B, P> {
    type Data = B::Data;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let Some(mut body) = this.body.as_mut().as_pin_mut() else {
            return Poll::Ready(None);
        };
        let frame = ready!(body.as_mut().poll_frame(cx));
        let Some(sending) = this.sending else {
            return Poll::Ready(frame);
        };
        let data = match &frame {
            Some(Ok(frame)) => frame.data_ref(),
            Some(Err(_)) if sending.outcome == Outcome::Success => {
                sending.outcome = Outcome::Failure;
                None
            }
            _ => None,
        };
        if let Some(data) = data.filter(|_| !body.is_end_stream()) {
            sending.unsent = sending.unsent.saturating_sub(data.remaining() as u64);
            return Poll::Ready(frame);
        }
        // Nothing follows trailers, an error or the last of the data.
        sending.unsent = 0;
        this.body.set(None);
        *this.sending = None;
        Poll::Ready(frame)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(B::is_end_stream)
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        self.body
            .as_ref()
            .map_or(SizeHint::with_exact(0), B::size_hint)
    }
}

impl<B, P: PoolHandle> From<B> for SlotBody<B, P> {
    fn from(body: B) -> Self {
        Self::new(body, None)
    }
}

impl<B: Default, P: PoolHandle> Default for SlotBody<B, P> {
    fn default() -> Self {
        Self::new(B::default(), None)
    }
}

impl<B, P: PoolHandle> fmt::Debug for SlotBody<B, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlotBody")
            .field("has_slot", &self.sending.is_some())
            .finish_non_exhaustive()
    }
}
