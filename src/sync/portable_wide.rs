//! Stands in for `wide.rs` where there are no critical sections. portable-atomic may use a spin lock.

pub(crate) use portable_atomic::AtomicU64;
