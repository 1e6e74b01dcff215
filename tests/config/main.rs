//! Settings from files.

#![cfg(not(loom))]

mod errors;
mod fixture;
mod keys;
mod reload;
#[cfg(not(lean))]
mod spelling;
#[path = "../support/mod.rs"]
mod support;

#[track_caller]
fn read<T: serde::de::DeserializeOwned>(text: &str) -> T {
    toml::from_str(text).unwrap()
}
