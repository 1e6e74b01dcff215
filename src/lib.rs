#![doc = include_str!("../README.md")]
#![cfg(not(all(doctest, loom)))]
#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(any(feature = "std", test, loom))]
extern crate std;

mod bounds;
mod queue;
mod semaphore;
mod sync;

pub use queue::Priority;
pub use semaphore::*;
