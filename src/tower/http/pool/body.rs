//! A response's body, which holds the request's slot.

use alloc::{boxed::Box, sync::Arc};
use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use scopeguard::ScopeGuard;

use super::{LayerState, stalls::ParkedId};
use crate::{
    policy::{Outcome, Report},
    pool::{EndReason, JobGuard, PoolHandle},
    tower::http::grpc,
};

pin_project! {
    /// The body of an [`HttpService`](super::HttpService)'s response. It gives the request's slot
    /// back when it ends, fails or is dropped, or has [stalled](super::HttpLayer::stall_timeout).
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
        sending: Sending<P>,
        parking: Parking<P>,
    }
}

/// Where the job is while it is the server's turn to ask for more. Dropping it ends a job that is there.
struct Parking<P: PoolHandle> {
    layer: Option<Arc<LayerState<P>>>,
    ticket: Option<ParkedId>,
}

impl<P: PoolHandle> Parking<P> {
    #[inline]
    fn park(&mut self, sending: &mut Sending<P>) {
        if let Some(layer) = &self.layer {
            layer.stalls.park(sending, &mut self.ticket);
        }
    }

    /// The job, unless it has been ended meanwhile.
    #[inline(never)]
    fn take_back(&mut self) -> Sending<P> {
        let parked = self.layer.as_ref().zip(self.ticket.take());
        let job = parked.and_then(|(layer, ticket)| layer.stalls.take_back(ticket));
        job.unwrap_or_else(|| Sending::new(None))
    }
}

impl<P: PoolHandle> Drop for Parking<P> {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.take_back();
        }
    }
}

/// A job whose response has begun. Dropping it ends the job.
pub(super) struct Sending<P: PoolHandle> {
    /// `None` once the job has ended.
    guard: Option<JobGuard<P>>,
    /// What the head of the response said. A report always has one.
    pub(super) outcome: Option<Outcome>,
    pub(super) report: Option<Box<Report>>,
    /// Whether the outcome is still to come, as the `grpc-status` of the trailers.
    pub(super) awaits_status: bool,
    /// The bytes that are still to come, and `u64::MAX` if nobody has said. A server drops a body
    /// that has reached its stated length without polling it again, and that is no client leaving.
    pub(super) unsent: u64,
}

impl<P: PoolHandle> Sending<P> {
    /// Until its fields are filled in, ending it cancels the job.
    #[inline]
    pub(super) fn new(guard: Option<JobGuard<P>>) -> Self {
        Self {
            guard,
            outcome: None,
            report: None,
            awaits_status: false,
            unsent: u64::MAX,
        }
    }

    #[inline(never)]
    fn read_status(&mut self, trailers: Option<&http::HeaderMap>) {
        let outcome = trailers.and_then(grpc::outcome_in);
        self.outcome = outcome.unwrap_or(Some(Outcome::Failure));
    }

    #[inline]
    fn end(&mut self) {
        let mut guard = scopeguard::guard(&mut self.guard, |guard| *guard = None);
        let (outcome, reason) = match (self.unsent, self.outcome) {
            (0, outcome) => (outcome, EndReason::Completed),
            // A client that leaves is no success, but what its request cost still counts.
            (_, Some(Outcome::Success)) => (None, EndReason::Cancelled),
            (_, outcome) => (outcome, EndReason::Cancelled),
        };
        if let Some(guard) = &mut **guard {
            guard.finish(outcome, self.report.as_deref(), reason);
        }
    }
}

impl<P: PoolHandle> Drop for Sending<P> {
    #[inline]
    fn drop(&mut self) {
        if self.guard.is_some() {
            self.end();
        }
    }
}

impl<B, P: PoolHandle> SlotBody<B, P> {
    #[inline]
    pub(super) fn new(body: B, sending: Sending<P>, layer: Option<Arc<LayerState<P>>>) -> Self {
        Self {
            body: Some(body),
            sending,
            parking: Parking {
                layer,
                ticket: None,
            },
        }
    }

    #[inline(never)]
    pub(super) fn parked(mut self) -> Self {
        self.parking.park(&mut self.sending);
        self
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
        if this.parking.ticket.is_some() {
            *this.sending = this.parking.take_back();
        }
        // An executor may keep a body that has panicked, so the slot cannot wait for the drop.
        let mut sending = scopeguard::guard(this.sending, Sending::end);
        let Poll::Ready(frame) = body.as_mut().poll_frame(cx) else {
            ScopeGuard::into_inner(sending);
            return Poll::Pending;
        };
        if sending.guard.is_none() {
            return Poll::Ready(frame);
        }
        let data = match &frame {
            Some(Ok(frame)) => frame.data_ref(),
            Some(Err(_)) if matches!(sending.outcome, None | Some(Outcome::Success)) => {
                sending.outcome = Some(Outcome::Failure);
                None
            }
            _ => None,
        };
        if let Some(data) = data.filter(|_| !body.is_end_stream()) {
            sending.unsent = sending.unsent.saturating_sub(data.remaining() as u64);
            this.parking.park(&mut sending);
            ScopeGuard::into_inner(sending);
            return Poll::Ready(frame);
        }
        // Nothing follows trailers, an error or the last of the data.
        sending.unsent = 0;
        if sending.awaits_status {
            let last = frame.as_ref().and_then(|it| it.as_ref().ok());
            sending.read_status(last.and_then(Frame::trailers_ref));
        }
        this.body.set(None);
        // Moved, so that only this path has to keep it in memory across a call that may panic.
        let held = frame;
        drop(sending);
        Poll::Ready(held)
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
        Self::new(body, Sending::new(None), None)
    }
}

impl<B: Default, P: PoolHandle> Default for SlotBody<B, P> {
    fn default() -> Self {
        Self::from(B::default())
    }
}

impl<B, P: PoolHandle> fmt::Debug for SlotBody<B, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlotBody").finish_non_exhaustive()
    }
}
