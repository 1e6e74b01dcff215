//! An attempt whose slot outlives its future, because the output is only the start of the work: the
//! head of an HTTP response, say, whose body is still to be sent.

use core::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use scopeguard::ScopeGuard;

use super::{
    attempt::{Attempt, Once, Stage},
    guard::JobGuard,
};
use crate::pool::{EndReason, JobOptions, PoolError, PoolHandle, Unwatched};

pin_project! {
    /// A timeout, a panic or a drop ends the job as it does any other. An output does not: it comes
    /// with the job's guard, for the caller to [`finish`](JobGuard::finish).
    pub(crate) struct Streamed<P: PoolHandle, F> {
        #[pin]
        attempt: Attempt<P, F>,
    }
}

impl<P: PoolHandle, F: Future> Streamed<P, F> {
    /// `guard` has its slot.
    #[inline]
    pub(crate) fn new(guard: JobGuard<P>, future: F) -> Self {
        let attempt = Attempt::new(guard, Some(future), Stage::Entered);
        Self { attempt }
    }

    #[inline]
    fn advance(mut attempt: Pin<&mut Attempt<P, F>>, cx: &mut Context<'_>) -> Poll<Ended<P, F>> {
        match attempt.as_mut().stage() {
            Stage::Entered => attempt.as_mut().start(|_| None),
            stage => assert!(
                stage == Stage::Running,
                "a job was polled after it had ended"
            ),
        }
        Poll::Ready(match ready!(attempt.as_mut().poll_result(cx)) {
            Ok(output) => {
                // The attempt is left a guard that owes nothing, so its end only drops the future.
                let guard = attempt.as_mut().fields().guard;
                let empty = JobGuard::new(guard.handle.clone(), JobOptions::new());
                let guard = core::mem::replace(guard, empty);
                attempt.end(EndReason::Completed);
                Ok((output, guard))
            }
            Err(error) => {
                attempt.as_mut().settle(&Err(error), &mut Once, &Unwatched);
                attempt.end(EndReason::of_error(error));
                Err(error)
            }
        })
    }
}

type Ended<P, F> = Result<(<F as Future>::Output, JobGuard<P>), PoolError>;

impl<P: PoolHandle, F: Future> Future for Streamed<P, F> {
    type Output = Ended<P, F>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // An executor may keep a future that has panicked, so the slot cannot wait for the drop.
        let attempt = self.project().attempt;
        let mut on_panic = scopeguard::guard(attempt, |it| it.end(EndReason::Cancelled));
        let progress = Self::advance(on_panic.as_mut(), cx);
        ScopeGuard::into_inner(on_panic);
        progress
    }
}
