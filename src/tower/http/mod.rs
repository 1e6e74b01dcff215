//! Layers for HTTP services. They answer a refusal with a response, and so add no error.

mod rate;
mod rejection;

pub use rate::{Checked, RateCheck, RateDecision, RateFuture, RateLayer, RateService};
pub use rejection::{EmptyBody, Rejection, Respond};
