//! Many inputs through one pool: see [`Map`].

// One `Runner` starts jobs and reports them as they end, and keeps them in `Entries`, on the heap or
// inline. Each form is a thin consumer of that.
//
// Every type here takes the item, the future and its output as parameters of their own. With
// projections such as `I::Item` in a field, a task whose closures borrow cannot be proved `Send`.

mod admitter;
mod builder;
mod entries;
mod forms;
mod options;
mod runner;

pub use builder::Map;
pub use options::{Iter, MapRetry, NoRetry, Unweighted, Weigh};
