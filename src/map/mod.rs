//! Many inputs through one pool: see [`Map`].
//!
//! The `source` holds the inputs that have been pulled, and says which is admitted next. The
//! `runner` starts their jobs, keeps them in `entries`, on the heap or inline, and reports them as
//! they end. Each of the `forms` is a thin consumer of that.

// Every type here takes the item, the future and its output as parameters of their own. With
// projections such as `I::Item` in a field, a task whose closures borrow cannot be proved `Send`.

mod absence;
mod builder;
mod entries;
mod extras;
mod forms;
#[cfg(feature = "std")]
mod frontier;
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
mod is_result;
#[cfg(feature = "std")]
mod keyed;
mod options;
mod runner;
mod source;

pub use builder::Map;
pub use extras::{Extras, MapExtras, RateCost};
#[cfg(feature = "std")]
pub use frontier::{Feed, Frontier, PushError};
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub use is_result::IsResult;
pub use options::{Iter, MapRetry, NoRetry, Unweighted, Weigh};
