//! A job from its acceptance to its end.

pub(super) mod attempt;
pub(super) mod guard;
pub(super) mod lifecycle;
