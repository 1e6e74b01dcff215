//! Layers for HTTP services. They answer a refusal with a response, and so add no error.

mod pool;
mod rate;
mod rejection;

pub use pool::{HttpFuture, HttpLayer, HttpService, SlotBody};
pub use rate::{Checked, RateCheck, RateDecision, RateFuture, RateLayer, RateService};
pub use rejection::{EmptyBody, Rejection, Respond};
