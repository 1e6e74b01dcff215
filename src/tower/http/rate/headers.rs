//! `RateLimit` and `RateLimit-Policy`. They are structured fields, which count in whole seconds.

use core::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::check::BucketLevel;
use crate::{rate::Quota, tower::http::rejection::whole_seconds};

/// The largest integer of a structured field.
const MAX_INTEGER: u64 = 999_999_999_999_999;

impl BucketLevel {
    /// Both fields are lists, so stacked layers each add an item. A policy is named for its quota,
    /// which tells those items apart.
    pub(super) fn append_to(&self, headers: &mut HeaderMap) {
        let (tokens, window) = policy(self.quota);
        let mut name = Text::new();
        name.number("\"", tokens);
        if let Some(window) = window {
            name.number("/", window);
            name.push("s");
        }
        name.push("\"");

        let mut level = name.clone();
        level.number(";r=", self.remaining.into());
        if self.next_token != Duration::MAX {
            level.number(";t=", whole_seconds(self.next_token));
        }
        headers.append(
            const { HeaderName::from_static("ratelimit") },
            level.value(),
        );

        let mut policy = name;
        policy.number(";q=", tokens);
        if let Some(window) = window {
            policy.number(";w=", window);
        }
        headers.append(
            const { HeaderName::from_static("ratelimit-policy") },
            policy.value(),
        );
    }
}

/// So many tokens in a window of whole seconds, or in all if the quota never refills.
fn policy(quota: Quota) -> (u64, Option<u64>) {
    let (tokens, period) = (u64::from(quota.tokens()), quota.period());
    if period.as_nanos() > u64::MAX.into() {
        return (quota.burst_size().into(), None);
    }
    let window = whole_seconds(period);
    if period.subsec_nanos() == 0 {
        return (tokens, Some(window));
    }
    let scaled = u128::from(tokens) * Duration::from_secs(window).as_nanos() / period.as_nanos();
    (u64::try_from(scaled).unwrap_or(u64::MAX), Some(window))
}

/// Every response pays for these headers, so they are built on the stack and without `fmt`.
#[derive(Clone)]
struct Text {
    /// Room for four integers of 15 digits, and their punctuation.
    bytes: [u8; 72],
    length: usize,
}

impl Text {
    fn new() -> Self {
        Self {
            bytes: [0; 72],
            length: 0,
        }
    }

    #[inline]
    fn push(&mut self, text: &str) {
        self.bytes[self.length..][..text.len()].copy_from_slice(text.as_bytes());
        self.length += text.len();
    }

    #[inline]
    fn number(&mut self, prefix: &str, number: u64) {
        self.push(prefix);
        self.push(itoa::Buffer::new().format(number.min(MAX_INTEGER)));
    }

    fn value(&self) -> HeaderValue {
        HeaderValue::from_bytes(&self.bytes[..self.length]).expect("it is all visible ASCII")
    }
}
