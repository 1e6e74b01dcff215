//! Rate limiters, on a manual clock.

#![cfg(not(loom))]

mod bucket;
mod coarse;
mod debts;
mod exact;
mod extremes;
mod fixed;
mod fixed_model;
#[path = "../support/foreign.rs"]
mod foreign;
mod keyed;
mod keyed_model;
mod keyed_waiting;
mod pace;
mod panics;
mod priorities;
mod saving;
mod several;
#[path = "../support/mod.rs"]
mod support;
mod text;
mod unpolled;
mod unstated;
mod waiting;
mod window;

use std::{cell::Cell, time::Duration};

/// A clock that can also be set back.
#[derive(Default)]
struct Dial(Cell<Duration>);

impl permit_pool::clock::Clock for Dial {
    fn now(&self) -> Duration {
        self.0.get()
    }
}

/// How many calls pass before the first refusal.
fn passes<E>(mut call: impl FnMut() -> Result<(), E>) -> usize {
    (0..1_000_000).take_while(|_| call().is_ok()).count()
}
