use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::BoxError;
use crate::{
    policy::Outcome,
    pool::{Job, Limited, Plan, PoolClock, SharedPool, Watch},
};

/// One attempt, whose `Err` is a failure.
pub(super) struct OneRequest;

impl<T, E> Plan<Result<T, E>> for OneRequest {
    fn outcome(output: &Result<T, E>) -> Option<Outcome> {
        Some(Outcome::of(output))
    }
}

pin_project! {
    /// The future of a [`PoolService`](super::PoolService). Dropping it cancels the job.
    #[must_use = "the request is not made until this is awaited"]
    pub struct ResponseFuture<S, Request, F, C: PoolClock, X, W> {
        #[pin]
        job: Limited<SharedPool<C>, Call<S, Request, F>, X, W>,
    }
}

impl<S, Request, C, X, W> ResponseFuture<S, Request, S::Future, C, X, W>
where
    S: Service<Request>,
    C: PoolClock,
    X: Future,
    W: Watch<Result<S::Response, S::Error>>,
{
    pub(super) fn new(job: Job<SharedPool<C>, X, W>, ready: S, request: Request) -> Self {
        Self {
            job: job.spawn_limited(Call {
                unsent: Some((ready, request)),
                response: None,
            }),
        }
    }
}

impl<S, Request, C, X, W> Future for ResponseFuture<S, Request, S::Future, C, X, W>
where
    S: Service<Request, Error: Into<BoxError>>,
    C: PoolClock,
    X: Future,
    W: Watch<Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project()
            .job
            .poll_with(&mut OneRequest, cx)
            .map(|result| result?.map_err(Into::into))
    }
}

impl<S, Request, F, C: PoolClock, X, W> fmt::Debug for ResponseFuture<S, Request, F, C, X, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResponseFuture").field(&self.job).finish()
    }
}

pin_project! {
    /// Calls the service at its first poll, because a service may start its work in `call`.
    struct Call<S, Request, F> {
        unsent: Option<(S, Request)>,
        #[pin]
        response: Option<F>,
    }
}

impl<S: Service<Request>, Request> Future for Call<S, Request, S::Future> {
    type Output = Result<S::Response, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some((mut service, request)) = this.unsent.take() {
            this.response.set(Some(service.call(request)));
        }
        this.response
            .as_pin_mut()
            .expect("the service was called")
            .poll(cx)
    }
}
