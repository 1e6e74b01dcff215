//! Every test starts its own server, and fails without one.

mod acl;
mod cluster;
mod errors;
mod format;
mod limiter;
mod member;
mod passwords;
mod processes;
mod release;
mod soak;
mod support;
