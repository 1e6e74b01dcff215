//! Settings from a file. The docs of [`PoolConfig`] and [`KeyedPoolConfig`] are the format's reference.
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
