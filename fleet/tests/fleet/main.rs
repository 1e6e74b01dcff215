//! Every test starts its own server, and fails without one.

mod acl;
mod admin;
mod cluster;
mod errors;
mod exit;
mod failover;
mod format;
mod limiter;
mod member;
mod passwords;
mod per_key;
mod processes;
mod release;
mod soak;
mod support;
mod tls;
