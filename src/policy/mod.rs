//! Decisions that are plain arithmetic. They are handed the time, and know nothing of pools.

mod adaptive;
mod backoff;
mod budget;
#[cfg(feature = "http")]
mod from_http;
mod meter;
mod outcome;
mod report;
mod retry;
mod shares;

pub use adaptive::Adaptive;
pub(crate) use adaptive::{Controller, Sample};
pub use backoff::Backoff;
pub use budget::RetryBudget;
pub(crate) use meter::MAX_METERS;
pub use meter::{JobCosts, RATE};
pub use meter::{Meter, MeterName};
pub use outcome::Outcome;
pub use report::Report;
pub(crate) use retry::History;
pub use retry::{AnyError, Retry, RetryWhen, Verdict};
pub(crate) use shares::{Debts, Shares};
