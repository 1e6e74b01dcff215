//! Every test starts its own server, and fails without one.

mod cluster;
mod errors;
mod format;
mod limiter;
mod member;
mod processes;
mod soak;
mod support;
