//! Maps, polled by hand or on virtual time.

#![cfg(not(loom))]

mod forms;
mod inline_body;
mod polling;
mod scheduling;
mod slow_consumer;
mod stopping;
#[path = "../support/mod.rs"]
mod support;

use std::pin::Pin;

use futures_util::stream::FusedStream;

type AnyStream<'a, T> = Pin<Box<dyn FusedStream<Item = Result<T, permit_pool::PoolError>> + 'a>>;

/// The three streams of one map, each made afresh when its turn comes.
macro_rules! for_each_stream {
    ({ $($setup:tt)* }, $stream:ident = $map:expr, $test:block) => {
        for form in ["ordered", "unordered", "inline"] {
            println!("{form}");
            $($setup)*
            #[allow(unused_mut)]
            let mut $stream: crate::AnyStream<'_, _> = match form {
                "ordered" => Box::pin($map.ordered()),
                "unordered" => Box::pin($map.unordered()),
                _ => Box::pin($map.inline::<16>()),
            };
            $test
        }
    };
}
use for_each_stream;
