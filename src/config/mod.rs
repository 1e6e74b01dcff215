//! Settings from a file. `docs/configuration.md` is the format's reference.
//!
//! Everything is checked as it is read, so building cannot fail, and a reload can fail only before
//! it has changed anything.
//!
//! Files are stored data. A field may be added, but none is ever renamed or removed, and a meaning
//! changes only to a safer one, with a way to ask for the old.

mod error;
mod keyed;
mod pool;
mod scalar;
mod tables;
mod values;

pub use error::ConfigError;
pub use keyed::KeyedPoolConfig;
pub use pool::PoolConfig;
