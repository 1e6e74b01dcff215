//! Noise that load does not cause must not cost an adaptive limit, and must not hide true overload.
#![cfg(not(loom))]

mod latency;
mod overloads;
mod rig;
