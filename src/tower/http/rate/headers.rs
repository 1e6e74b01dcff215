//! The headers that tell a client its quotas. They count in whole seconds, and hold only numbers.

use core::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::{
    rate::{BucketLevel, Levels, Quota},
    tower::http::rejection::whole_seconds,
};

/// The largest integer of a structured field.
const MAX_INTEGER: u64 = 999_999_999_999_999;
/// Clients take a larger `X-RateLimit-Reset` for a time since 1970.
const MAX_RESET: u64 = 999_999_999;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// Which headers a layer sends.
#[derive(Clone, Copy)]
pub(super) struct Fields {
    /// `RateLimit` and `RateLimit-Policy`.
    pub(super) standard: bool,
    /// `X-RateLimit-*`.
    pub(super) legacy: bool,
}

impl Levels {
    /// A client may read `Retry-After` or these, so beside that they name the same moment, and leave
    /// out the levels of the quotas that it is not about.
    pub(super) fn write(
        &self,
        fields: Fields,
        retry_after: Option<Duration>,
        headers: &mut HeaderMap,
    ) {
        let mut first = self.first;
        first.next_token = retry_after.unwrap_or(first.next_token);
        for (index, level) in [&first].into_iter().chain(&self.others).enumerate() {
            let is_shown = index == 0 || retry_after.is_none();
            if fields.standard {
                let name = append_policy(level.quota, headers);
                if is_shown {
                    level.append(name, retry_after.is_some(), headers);
                }
            }
            if fields.legacy && is_shown {
                level.set_legacy(headers);
            }
        }
    }
}

/// Returns the policy's name, which is its quota: `"60/60s"`. Both fields are lists, to which stacked
/// layers each add, so a name that is taken gets a number.
fn append_policy(quota: Quota, headers: &mut HeaderMap) -> Text {
    const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
    let (tokens, window) = policy(quota);
    let mut name = Text::new();
    name.number("\"", tokens);
    if let Some(window) = window {
        name.number("/", window);
        name.push("s");
    }
    let stem = name.length;
    name.push("\"");
    for number in 2.. {
        let has_name = |line: &HeaderValue| {
            let mut parts = line.as_bytes().windows(name.length);
            parts.any(|part| part == &name.bytes[..name.length])
        };
        if !headers.get_all(POLICY).iter().any(has_name) {
            break;
        }
        name.length = stem;
        name.number("-", number);
        name.push("\"");
    }

    let mut policy = name.clone();
    policy.number(";q=", tokens);
    if let Some(window) = window {
        policy.number(";w=", window);
    }
    headers.append(POLICY, policy.value());
    name
}

impl BucketLevel {
    /// `r` and `t` are of the drafts up to 11, and `a` and `w` of draft 12.
    fn append(&self, mut item: Text, is_refused: bool, headers: &mut HeaderMap) {
        item.number(";r=", self.remaining.into());
        if self.next_token == Duration::MAX {
            item.number(";a=", self.remaining.into());
        } else {
            let as_it_is = (self.remaining.into(), whole_seconds(self.next_token));
            let (available, window) = self.pace().filter(|_| !is_refused).unwrap_or(as_it_is);
            item.number(";t=", as_it_is.1);
            item.number(";a=", available);
            item.number(";w=", window);
        }
        headers.append(const { HeaderName::from_static("ratelimit") }, item.value());
    }

    /// Tokens, and whole seconds to spread them over, at 90% to 100% of the quota's rate. They are
    /// those in the bucket, and as few of those to come as will do. `None` if the client should wait for
    /// the next token, as in a debt or a fixed window.
    fn pace(&self) -> Option<(u64, u64)> {
        let (quota, period) = (self.quota, self.quota.period().as_nanos());
        if quota.is_fixed_window() {
            // No window is open, so the next request opens one.
            let whole = (self.remaining.into(), whole_seconds(quota.period()));
            return self.next_token.is_zero().then_some(whole);
        }
        let refill = u128::from(quota.refill());
        let is_in_debt = self.next_token.as_nanos().saturating_sub(1) * refill >= period;
        if is_in_debt || period > u64::MAX.into() {
            return None;
        }
        // In these units a token takes `period`. Each product stays below 2^101.
        let (second, mut wanted) = (NANOS_PER_SECOND * refill, u128::from(self.remaining.max(1)));
        loop {
            let window = (wanted * period).div_ceil(second);
            let tokens = window * second / period;
            // By ten tokens this holds, as less than one is lost.
            if 10 * tokens * period >= 9 * window * second {
                return Some((tokens as u64, u64::try_from(window).unwrap_or(u64::MAX)));
            }
            wanted = tokens + 1;
        }
    }

    /// These headers hold one quota, so of several the one with the least left stays.
    fn set_legacy(&self, headers: &mut HeaderMap) {
        let number = |name| headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
        let reset = whole_seconds(self.next_token).min(MAX_RESET);
        let is_tighter = |left| match u64::from(self.remaining).cmp(&left) {
            core::cmp::Ordering::Equal => number("x-ratelimit-reset") < Some(reset),
            order => order.is_lt(),
        };
        if number("x-ratelimit-remaining").is_none_or(is_tighter) {
            headers.insert("x-ratelimit-limit", policy(self.quota).0.into());
            headers.insert("x-ratelimit-remaining", self.remaining.into());
            match self.next_token {
                Duration::MAX => headers.remove("x-ratelimit-reset"),
                _ => headers.insert("x-ratelimit-reset", reset.into()),
            };
        }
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
    /// Room for seven integers of 15 digits, and their punctuation.
    bytes: [u8; 128],
    length: usize,
}

impl Text {
    fn new() -> Self {
        Self {
            bytes: [0; 128],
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
