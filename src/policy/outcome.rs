/// What a job's output says about whatever the job talked to.
///
/// [`Job::outcome`](crate::Job::outcome) says how to read it. It feeds the error rate in
/// [`Stats`](crate::Stats), and an adaptive limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Outcome {
    /// It worked.
    Success,
    /// It failed in a way that says nothing about load, such as a 404.
    Failure,
    /// The other side has too much to do: a 429, a 503 or a timeout.
    Overload,
}

impl Outcome {
    /// What a `Result` says when the user has not said how to read it.
    #[inline]
    pub(crate) fn of<T, E>(result: &Result<T, E>) -> Self {
        match result {
            Ok(_) => Self::Success,
            Err(_) => Self::Failure,
        }
    }
}
