//! Counts and times, as servers write them. Whatever is malformed or negative reads as `None`.

use core::time::Duration;
use std::time::SystemTime;

use http::{HeaderMap, header::DATE};

/// More seconds than this, 31 years, can only count from 1970.
const LEAST_EPOCH: f64 = 1e9;

/// The lines of the header `name` that are text.
pub(super) fn lines<'a>(
    headers: &'a HeaderMap,
    name: &str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values.filter_map(|value| Some(value.to_str().ok()?.trim()))
}

/// The standards allow only whole numbers, but servers send fractions too.
fn decimal(text: &str) -> Option<f64> {
    // `parse` alone would take signs, exponents and "inf".
    let is_decimal = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    text.parse().ok().filter(|_| is_decimal)
}

/// Rounded down, and at most `u32::MAX`.
pub(super) fn count(text: &str) -> Option<u32> {
    decimal(text).map(|count| count as u32)
}

/// What is left of `32/40`, which is the tokens used and the bucket's size.
pub(super) fn unused(text: &str) -> Option<u32> {
    let (used, size) = text.split_once('/')?;
    Some((decimal(size.trim())? - decimal(used.trim())?) as u32)
}

/// To the nearest microsecond, which an `f64` holds even of a time since 1970. The cast saturates.
pub(super) fn duration(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

pub(super) fn milliseconds(text: &str, _: &HeaderMap) -> Option<Duration> {
    decimal(text).map(|millis| duration(millis / 1e3))
}

pub(super) fn seconds_or_date(text: &str, headers: &HeaderMap) -> Option<Duration> {
    let until_date = || until(httpdate::parse_http_date(text).ok()?, headers);
    decimal(text).map(duration).or_else(until_date)
}

/// The time to a reset. One header has different forms at different servers, but no text fits two.
pub(super) fn reset(text: &str, headers: &HeaderMap) -> Option<Duration> {
    if let Some(seconds) = decimal(text).filter(|&seconds| seconds > LEAST_EPOCH) {
        let sent = sent_at(headers)?.duration_since(SystemTime::UNIX_EPOCH);
        return Some(duration(seconds).saturating_sub(sent.ok()?));
    }
    seconds_or_date(text, headers)
        .or_else(|| until(humantime::parse_rfc3339(text).ok()?, headers))
        .or_else(|| with_colons(text))
        .or_else(|| with_units(text))
}

/// `01:30:00`
fn with_colons(text: &str) -> Option<Duration> {
    let (hours, rest) = text.split_once(':')?;
    let (minutes, seconds) = rest.split_once(':')?;
    let minutes = decimal(hours)? * 60.0 + decimal(minutes)?;
    Some(duration(minutes * 60.0 + decimal(seconds)?))
}

/// `1m30.5s`. The terms are added here, since humantime's own sum can panic.
fn with_units(text: &str) -> Option<Duration> {
    let is_one_term =
        |last: &u8, next: &u8| !last.is_ascii_alphabetic() || next.is_ascii_alphabetic();
    let mut sum = None;
    for term in text.as_bytes().chunk_by(is_one_term) {
        let term = humantime::parse_duration(core::str::from_utf8(term).ok()?).ok()?;
        sum = Some(term.saturating_add(sum.unwrap_or_default()));
    }
    sum
}

fn until(deadline: SystemTime, headers: &HeaderMap) -> Option<Duration> {
    let left = deadline.duration_since(sent_at(headers)?);
    Some(left.unwrap_or_default())
}

/// By the server's own clock, if it says. `Date` is rounded down, so a wait from it is never short.
fn sent_at(headers: &HeaderMap) -> Option<SystemTime> {
    // `SystemTime::now` panics in a browser.
    let has_time = !cfg!(all(target_family = "wasm", target_os = "unknown"));
    let date = lines(headers, DATE.as_str()).find_map(|text| httpdate::parse_http_date(text).ok());
    date.or_else(|| has_time.then(SystemTime::now))
}
