#![doc = include_str!("../README.md")]

mod attempt;
mod body;
mod host;
mod middleware;

pub use host::Host;
pub use middleware::{HostLimits, Hosts, Refused};
