//! Waiting for a key's tokens and the overall quota's.
//!
//! A waiter stands in its key's line. The head of that line also stands in the overall line, but
//! only for as long as its key's tokens are there, so a key that has none holds up no other key.

use core::{
    borrow::Borrow,
    hash::{BuildHasher, Hash},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};
use std::borrow::ToOwned;

use pin_project_lite::pin_project;

use super::KeyedRateLimiter;
use crate::{
    clock::Timer,
    rate::{Line, Refusal, Throttle, TokenRequest, TokenWaiter},
    sync::{AtomicU64, Ordering::Relaxed},
};

/// A sum of waiters' costs. Relaxed: it only goes into a refusal's `retry_after`.
pub(super) struct CostSum(AtomicU64);

/// One waiter's part of a sum, until it is dropped.
struct CostPart<'a>(&'a CostSum, u32);

impl CostSum {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn add(&self, cost: u32) -> CostPart<'_> {
        self.0.fetch_add(cost.into(), Relaxed);
        CostPart(self, cost)
    }
}

impl Drop for CostPart<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1.into(), Relaxed);
    }
}

/// The quota of all keys together.
pub(super) struct Overall {
    pub(super) throttle: Throttle,
    /// Waiters whose keys had their tokens when they came, and who are not yet their keys' heads.
    /// They reserve nothing against other keys, but a time to retry at must allow for them.
    pub(super) backlog: CostSum,
}

pub(super) struct KeyLine {
    pub(super) line: Line,
    /// This key's part of the overall backlog.
    pub(super) backlog: CostSum,
}

impl KeyLine {
    pub(super) fn new() -> Self {
        Self {
            line: Line::new(),
            backlog: CostSum::new(),
        }
    }
}

pin_project! {
    /// Fields drop in order, so it has left the overall line before its key's next head can join that.
    pub(super) struct KeyWaiter<'a, S> {
        #[pin]
        overall_waiter: Option<TokenWaiter<'a, S>>,
        backlog: Option<[CostPart<'a>; 2]>,
        #[pin]
        own: TokenWaiter<'a, S>,
        cost: u32,
        since: Duration,
    }
}

impl<'a, S: Future<Output = ()>> KeyWaiter<'a, S> {
    /// `backlog` is the overall quota, if the waiter lacks only its tokens.
    pub(super) fn new(
        line: &'a KeyLine,
        backlog: Option<&'a Overall>,
        cost: u32,
        since: Duration,
    ) -> Self {
        Self {
            overall_waiter: None,
            backlog: backlog
                .map(|overall| [&overall.backlog, &line.backlog].map(|sum| sum.add(cost))),
            own: TokenWaiter::new(&line.line, cost, since),
            cost,
            since,
        }
    }

    /// The key stays in the table while its line is held, so each look finds it.
    pub(super) fn poll<K, Q, H: BuildHasher>(
        self: Pin<&mut Self>,
        limiter: &'a KeyedRateLimiter<K, impl Timer<Sleep = S>, H>,
        key: &Q,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Refusal>>
    where
        K: Hash + Eq + Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let (mut this, KeyedRateLimiter { buckets, clock, .. }) = (self.project(), limiter);
        let take = |request: TokenRequest| {
            buckets.with(key, request.now, |state, _| limiter.take(state, request, 0))
        };
        let Some(overall) = &limiter.overall else {
            return this.own.poll(clock, cx, take);
        };
        // At every poll, since a new quota or a charge may have taken the key's tokens away. Either
        // wakes the key's head, so one that comes after this look brings another poll.
        let has_own_tokens = this.own.as_mut().poll(clock, cx, |request| {
            *this.backlog = None;
            buckets.with(key, request.now, |state, _| {
                limiter.ask_key(state, request).map(drop)
            })
        });
        if has_own_tokens != Poll::Ready(Ok(())) {
            this.overall_waiter.set(None);
            return has_own_tokens;
        }
        if this.overall_waiter.is_none() {
            this.overall_waiter.set(Some(TokenWaiter::new(
                overall.throttle.line(),
                *this.cost,
                *this.since,
            )));
        }
        let mut waiter = this.overall_waiter.as_pin_mut().expect("it was just set");
        let result = waiter.as_mut().poll(clock, cx, take);
        if result.is_pending() {
            this.own.sleep_as(waiter, cx);
        }
        result
    }
}
