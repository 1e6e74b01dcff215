//! A job from its acceptance to its end: admit, run, settle, back off.
//!
//! A `guard` holds all that a job owes its pool, and has the one ending. An `attempt` runs a future
//! under it, and backs off. The `lifecycle` of a lone job adds an admission of its own to that; a
//! map's jobs share one. A `streamed` attempt passes its guard on with its output.

pub(super) mod attempt;
pub(super) mod guard;
pub(super) mod lifecycle;
pub(super) mod retries;
#[cfg(feature = "http")]
pub(super) mod streamed;
