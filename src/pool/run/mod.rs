//! A job from its acceptance to its end.
//!
//! | file | has |
//! |---|---|
//! | `guard` | `JobGuard`: all that a job has taken from its pool, and the one function that gives it back |
//! | `attempt` | `Attempt`: a guard and the user's future, which it runs, and the backoff before a retry |
//! | `lifecycle` | `JobFuture`: an `Attempt`, a cancel signal and an `Admission`. A map's jobs share one `Admission` instead |
//! | `retries` | whether another attempt follows |
//! | `streamed` | an attempt that passes its guard on with its output |

pub(super) mod attempt;
pub(super) mod guard;
pub(super) mod lifecycle;
pub(super) mod retries;
#[cfg(feature = "http")]
pub(super) mod streamed;
