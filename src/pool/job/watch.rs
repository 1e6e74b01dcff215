//! The job options that show in types.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use crate::policy::{Outcome, Report};

/// The signal of a job without [`cancel_on`](crate::Job::cancel_on). It never comes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NoSignal;

impl Future for NoSignal {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

/// Marks a job with neither a [`timeout`](crate::Job::timeout) nor an
/// [`outcome`](crate::Job::outcome).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Unwatched;

/// Marks a job with a [`timeout`](crate::Job::timeout) or an [`outcome`](crate::Job::outcome).
/// `J` is the closure that reads its output.
#[derive(Clone, Copy)]
pub struct Watched<J = AnyOutput>(pub(crate) J);

impl<J> fmt::Debug for Watched<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watched").finish_non_exhaustive()
    }
}

/// Stands for the closure of a job that has a timeout alone: any output is a success.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AnyOutput;

/// Holds the closure of a job with a [`report`](crate::Job::report).
#[derive(Clone, Copy)]
pub struct Reporter<J>(pub(crate) J);

impl<J> fmt::Debug for Reporter<J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").finish_non_exhaustive()
    }
}

/// [`Unwatched`], or a [`Watched`] that can read outputs of type `T`. Sealed.
#[diagnostic::on_unimplemented(
    message = "this job's `outcome` or `report` cannot read outputs of type `{T}`",
    note = "its closure must take a `&{T}`, and return an `Outcome` for `outcome` or a `Report` for `report`"
)]
pub trait Watch<T>: Watchable {
    /// Whether the user has said how to read an output.
    #[doc(hidden)]
    #[inline]
    fn reads_output(&self) -> bool {
        false
    }

    #[doc(hidden)]
    fn outcome_of(&self, output: &T) -> Option<Outcome>;

    #[doc(hidden)]
    #[inline]
    fn report_of(&self, _output: &T) -> Option<Report> {
        None
    }
}

/// [`Unwatched`] or [`Watched`]. Sealed.
pub trait Watchable: Sealed {
    /// The closure that the job has once it is watched.
    type Reader;

    #[doc(hidden)]
    fn watched(self) -> Watched<Self::Reader>;
}

pub trait Sealed {}
impl Sealed for Unwatched {}
impl<J> Sealed for Watched<J> {}

impl Watchable for Unwatched {
    type Reader = AnyOutput;

    fn watched(self) -> Watched {
        Watched(AnyOutput)
    }
}

impl<J> Watchable for Watched<J> {
    type Reader = J;

    fn watched(self) -> Self {
        self
    }
}

impl<T> Watch<T> for Unwatched {
    #[inline]
    fn outcome_of(&self, _: &T) -> Option<Outcome> {
        None
    }
}

impl<T> Watch<T> for Watched {
    #[inline]
    fn outcome_of(&self, _: &T) -> Option<Outcome> {
        Some(Outcome::Success)
    }
}

impl<T, J: Fn(&T) -> Outcome> Watch<T> for Watched<J> {
    #[inline]
    fn reads_output(&self) -> bool {
        true
    }

    #[inline]
    fn outcome_of(&self, output: &T) -> Option<Outcome> {
        Some((self.0)(output))
    }
}

impl<T, J: Fn(&T) -> Report> Watch<T> for Watched<Reporter<J>> {
    #[inline]
    fn reads_output(&self) -> bool {
        true
    }

    #[inline]
    fn outcome_of(&self, output: &T) -> Option<Outcome> {
        Some((self.0.0)(output).outcome())
    }

    #[inline]
    fn report_of(&self, output: &T) -> Option<Report> {
        Some((self.0.0)(output))
    }
}
