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
    queue::{Host, Queue},
    rate::{Line, Place, Refusal, Throttle, TokenRequest},
    sync::{AtomicU64, Ordering::Relaxed},
};

/// A sum of waiters' costs. Relaxed, like a line's demand: the buckets have the last word.
pub(super) struct Costs(AtomicU64);

/// One waiter's part of a sum, until it is dropped.
struct Claim<'a>(&'a Costs, u32);

impl Costs {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn claim(&self, cost: u32) -> Claim<'_> {
        self.0.fetch_add(cost.into(), Relaxed);
        Claim(self, cost)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1.into(), Relaxed);
    }
}

/// The quota of all keys together.
pub(super) struct Overall {
    pub(super) throttle: Throttle,
    /// Waiters whose keys had their tokens when they came, and who are not yet their keys' heads.
    /// They reserve nothing against other keys, but a time to retry at must allow for them.
    pub(super) backlog: Costs,
}

pub(super) struct KeyLine {
    pub(super) line: Line,
    /// The head's cost, while it stands in the overall line.
    in_overall_line: Costs,
    /// This key's part of the overall backlog.
    pub(super) backlog: Costs,
}

impl KeyLine {
    pub(super) fn new() -> Self {
        Self {
            line: Line::new(),
            in_overall_line: Costs::new(),
            backlog: Costs::new(),
        }
    }

    /// What this key's waiters will need of the overall quota, and have not yet asked it for.
    pub(super) fn unposted(&self) -> u64 {
        self.line
            .demand()
            .saturating_sub(self.in_overall_line.get())
    }
}

// SAFETY: the line is a field, and a `Host`.
#[allow(unsafe_code)]
unsafe impl Host for KeyLine {
    fn queue(&self) -> &Queue {
        self.line.queue()
    }
}

impl AsRef<Line> for KeyLine {
    fn as_ref(&self) -> &Line {
        &self.line
    }
}

pin_project! {
    /// A waiter's places. The overall one comes first, so that it is given up first.
    pub(super) struct KeyWaiter<'a, S> {
        #[pin]
        overall_place: Option<Place<&'a Throttle, S>>,
        in_overall_line: Option<Claim<'a>>,
        backlog: Option<[Claim<'a>; 2]>,
        #[pin]
        own_place: Place<&'a KeyLine, S>,
        line: &'a KeyLine,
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
            overall_place: None,
            in_overall_line: None,
            backlog: backlog
                .map(|overall| [&overall.backlog, &line.backlog].map(|sum| sum.claim(cost))),
            own_place: Place::new(line, cost, since),
            line,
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
            return this.own_place.poll(clock, cx, take);
        };
        // At every poll, since a new quota or a charge may have taken the key's tokens away. Either
        // wakes the key's head, so one that comes after this look brings another poll.
        let has_own_tokens = this.own_place.poll(clock, cx, |request| {
            *this.backlog = None;
            buckets.with(key, request.now, |state, _| {
                buckets.gcra(state).take(state.full_at, request).map(drop)
            })
        });
        if has_own_tokens != Poll::Ready(Ok(())) {
            *this.in_overall_line = None;
            this.overall_place.set(None);
            return has_own_tokens;
        }
        if this.overall_place.is_none() {
            this.overall_place
                .set(Some(Place::new(&overall.throttle, *this.cost, *this.since)));
            *this.in_overall_line = Some(this.line.in_overall_line.claim(*this.cost));
        }
        let place = this.overall_place.as_pin_mut().expect("it was just set");
        place.poll(clock, cx, take)
    }
}
