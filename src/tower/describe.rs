//! How a layer gets a job's options from a request.

use crate::pool::{Job, NoSignal, PoolHandle, Unwatched};

/// Marks a layer without [`job`](super::PoolLayer::job).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PlainJob;

/// [`PlainJob`], or the closure that was passed to a layer's [`job`](super::PoolLayer::job). Sealed.
///
/// ```
/// use permit_pool::{NoClock, Pool, SharedPool, tower::{DescribeJob, PoolLayer}};
///
/// fn by_length() -> PoolLayer<NoClock, impl DescribeJob<String, SharedPool> + Clone> {
///     PoolLayer::new(Pool::new(64).shared()).job(|text: &String, job| job.weight(text.len().min(64) as u32))
/// }
/// # by_length();
/// ```
pub trait DescribeJob<Request, P: PoolHandle>: Sealed<Request, P> {
    /// The job's [`cancel_on`](Job::cancel_on) signal, or [`NoSignal`].
    type Signal: Future;
    /// [`Unwatched`], or the [`Watched`](crate::job::Watched) of a job with a timeout or an outcome.
    type Watch;

    #[doc(hidden)]
    fn describe(&self, request: &Request, job: Job<P>) -> Job<P, Self::Signal, Self::Watch>;
}

pub trait Sealed<Request, P> {}

impl<Request, P> Sealed<Request, P> for PlainJob {}

impl<Request, P: PoolHandle> DescribeJob<Request, P> for PlainJob {
    type Signal = NoSignal;
    type Watch = Unwatched;

    #[inline]
    fn describe(&self, _: &Request, job: Job<P>) -> Job<P> {
        job
    }
}

impl<Request, P: PoolHandle, J, X, W> Sealed<Request, P> for J where
    J: Fn(&Request, Job<P>) -> Job<P, X, W>
{
}

impl<Request, P: PoolHandle, J, X: Future, W> DescribeJob<Request, P> for J
where
    J: Fn(&Request, Job<P>) -> Job<P, X, W>,
{
    type Signal = X;
    type Watch = W;

    #[inline]
    fn describe(&self, request: &Request, job: Job<P>) -> Job<P, X, W> {
        self(request, job)
    }
}
