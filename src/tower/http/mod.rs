//! Layers for HTTP services. They answer a refusal with a response, and so add no error.

mod address;
#[cfg(feature = "prometheus")]
mod collector;
mod grpc;
mod options;
#[cfg(feature = "axum")]
mod peer;
mod pool;
mod rate;
mod reason;
mod rejection;

pub use address::ClientAddress;
#[cfg(feature = "prometheus")]
pub use collector::LayerCollector;
#[doc(no_inline)]
pub use ipnet::IpNet;
#[cfg(feature = "axum")]
pub use peer::NoPeer;
pub use pool::{HttpFuture, HttpLayer, HttpService, SlotBody};
pub use rate::{Checked, KeyOf, RateCheck, RateDecision, RateFuture, RateLayer, RateService};
pub use rejection::{EmptyBody, Rejection, Respond};
