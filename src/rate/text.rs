//! A quota as people write it.

use core::{error::Error, fmt, str::FromStr, time::Duration};
use std::{
    format,
    string::{String, ToString},
    vec::Vec,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Quota, quota::is_forever};

/// The period `Duration::MAX`.
const FOREVER: &str = "forever";

/// The units that are printed, and their lengths in nanoseconds.
const UNITS: [(&str, u128); 7] = [
    ("day", 86_400_000_000_000),
    ("h", 3_600_000_000_000),
    ("min", 60_000_000_000),
    ("s", 1_000_000_000),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("ns", 1),
];

/// The words that start an option.
const OPTIONS: [&str; 4] = ["burst", "fixed", "in", "starting"];

/// What may follow the number of tokens, with an `s` or without. Any other word may be a multiple,
/// as in `5k` or `5 million`, so it is an error.
const NOUNS: [&str; 11] = [
    "r", "req", "request", "call", "token", "job", "op", "query", "queries", "message", "byte",
];

/// How much of a bad text an error repeats.
const QUOTED_CHARS: usize = 60;

/// A text is not a [`Quota`]. The message says why.
///
/// ```
/// let error = "50".parse::<permit_pool::Quota>().unwrap_err();
/// assert_eq!(error.to_string(), r#""50" is not a quota: it has no period, as in "50/s" or "500 per minute""#);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseQuotaError {
    text: String,
    cause: String,
}

impl fmt::Display for ParseQuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is not a quota: {}", self.text, self.cause)
    }
}

impl Error for ParseQuotaError {}

/// Prints a text that parses as the same quota.
///
/// ```
/// let quota = permit_pool::Quota::per_minute(500).burst(20).starting_empty();
/// assert_eq!(quota.to_string(), "500/min, burst 20, starting empty");
/// ```
impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format!("{}/{}", self.tokens, print_period(self.period));
        if self.is_fixed {
            text += ", fixed window";
        } else if self.states_burst {
            text += &format!(", burst {}", self.burst);
        }
        if self.is_windowed {
            text += ", in any window";
        }
        if self.starts_empty {
            text += ", starting empty";
        }
        f.pad(&text)
    }
}

fn print_period(period: Duration) -> String {
    if period == Duration::MAX {
        return FOREVER.into();
    }
    let nanos = period.as_nanos();
    let unit = UNITS.into_iter().find(|(_, length)| nanos % length == 0);
    let (unit, length) = unit.expect("the last is 1 ns");
    match nanos / length {
        1 => unit.into(),
        count if unit == "day" => format!("{count}days"),
        // humantime counts what is below a second in 64 bits of nanoseconds.
        count if period.subsec_nanos() == 0 || u64::try_from(nanos).is_ok() => {
            format!("{count}{unit}")
        }
        _ => format!("{}s {}ns", period.as_secs(), period.subsec_nanos()),
    }
}

/// Reads a number of tokens, then `/`, `per` or `every`, then a period: a unit, a duration as
/// humantime reads it, or `forever`. Any of `burst <n>`, `fixed window`, `in any window` and
/// `starting empty` may follow. Case, spaces and commas between the parts do not matter.
///
/// A noun may follow the number, as in `12r/s` or `80 requests per minute`, and `rpm`, `qps` and the
/// like stand for both noun and period. A fraction, or a number above `u32::MAX`, gives the same rate
/// over another period.
///
/// | text | quota |
/// |---|---|
/// | `50/s`, `500 per minute`, `90_000/MIN` | `per_second(50)`, `per_minute(500)`, `per_minute(90_000)` |
/// | `12r/s`, `80 requests per minute`, `80 rpm` | `per_second(12)`, `per_minute(80)`, `per_minute(80)` |
/// | `0.5/s`, `10_000_000_000/day` | the same rate in whole tokens that fit a `u32`: 1 in 2 s, and 1,000,000,000 in 144 min |
/// | `5/90s`, `5 every 1min 30s` | `new(5, Duration::from_secs(90))`. The period is any duration that humantime reads |
/// | `100/forever` | `new(100, Duration::MAX)`, which never refills |
/// | `60/min, burst 20, starting empty` | `per_minute(60).burst(20).starting_empty()` |
/// | `5000/hour, fixed window` | `fixed_window(5_000, HOUR)` |
/// | `36,000/h, burst 2,800, in any window` | `in_any_window(36_000, HOUR, 2_800)` |
///
/// A bare `M` is refused, since it could be a minute, a month or a million. So are `10.000`, which could
/// be ten thousand, and `12/minute;90/hour`, which is two quotas. `50/s, burst 1` states a burst and
/// `50/s` does not, and each prints as it was.
///
/// ```
/// use std::time::Duration;
///
/// use permit_pool::Quota;
///
/// assert_eq!("500 per minute".parse(), Ok(Quota::per_minute(500)));
/// assert_eq!("5000/hour, fixed window".parse(), Ok(Quota::fixed_window(5_000, Duration::from_secs(3600))));
/// assert_eq!("0.5 rps".parse(), Ok(Quota::new(1, Duration::from_secs(2))));
/// assert_eq!("90_000/MIN, burst 9,000".parse(), Ok(Quota::per_minute(90_000).burst(9_000)));
/// assert_eq!("5/90s starting empty".parse(), Ok(Quota::new(5, Duration::from_secs(90)).starting_empty()));
/// ```
impl FromStr for Quota {
    type Err = ParseQuotaError;

    fn from_str(text: &str) -> Result<Self, ParseQuotaError> {
        parse(text).map_err(|cause| ParseQuotaError {
            text: quote(text),
            cause,
        })
    }
}

fn parse(text: &str) -> Result<Quota, String> {
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|word| word == "M")
    {
        return Err(
            r#""M" could be a minute, a month or a million; write "min", "month" or the digits"#
                .into(),
        );
    }
    let text = normalise(text);
    let words = Vec::from_iter(text.split_whitespace().flat_map(spell_out));
    let is_per = |word: &&str| matches!(*word, "/" | "per" | "every");
    let Some(per) = words.iter().position(is_per) else {
        return Err(r#"it has no period, as in "50/s" or "500 per minute""#.into());
    };
    if words[per + 1..].iter().any(is_per) {
        return Err("it is two quotas; give each a meter or a limiter of its own".into());
    }
    let mut parts = words[per + 1..].chunk_by(|_, next| !OPTIONS.contains(next));
    let period = parts.next().filter(|part| !OPTIONS.contains(&part[0]));
    let period = parse_period(&period.ok_or("the period is missing")?.join(" "))?;

    let (mut burst, mut is_windowed, mut starts_empty) = (None, false, false);
    let mut is_fixed = false;
    for part in parts {
        match part {
            ["burst", number @ ..] if burst.is_none() => {
                burst = Some(parse_burst(&number.join(" "))?)
            }
            ["burst", ..] => return Err("it has two bursts".into()),
            ["fixed"] | ["fixed", "window" | "windows"] => is_fixed = true,
            ["in", "any", "window"] => is_windowed = true,
            ["starting", "empty"] => starts_empty = true,
            _ => {
                return Err(format!(
                    r#"{} is none of "burst <n>", "fixed window", "in any window" and "starting empty""#,
                    quote(&part.join(" "))
                ));
            }
        }
    }
    if is_fixed && is_windowed {
        return Err(r#"it has both "fixed window" and "in any window""#.into());
    }
    let amount = words[..per].join(" ");
    let (tokens, period) = parse_rate(&amount, period, is_windowed, is_fixed)?;
    let quota = match (is_windowed, burst) {
        _ if is_fixed => Quota::try_fixed_window(tokens, period)
            .and_then(|it| it.try_burst(burst.unwrap_or(tokens))),
        (true, _) => Quota::try_in_any_window(tokens, period, burst.unwrap_or(1)),
        (false, None) => Quota::try_new(tokens, period),
        (false, Some(burst)) => Quota::try_new(tokens, period).and_then(|it| it.try_burst(burst)),
    };
    let quota = quota.map_err(|invalid| invalid.to_string())?;
    Ok(Quota {
        starts_empty,
        ..quota
    })
}

/// Lower case, with spaces for the punctuation between words, and round a slash.
fn normalise(text: &str) -> String {
    let (mut words, mut chars) = (String::new(), text.chars().peekable());
    while let Some(c) = chars.next() {
        let is_in_number = words.ends_with(|c: char| c.is_ascii_digit())
            && chars.peek().is_some_and(char::is_ascii_digit);
        match c {
            '/' => words += " / ",
            '-' if words.ends_with("fixed") => words.push(' '),
            ',' | '_' if is_in_number => words.push(c),
            ',' | '_' | ';' | ':' | '=' | '(' | ')' | '\u{feff}' => words.push(' '),
            _ => words.push(c.to_ascii_lowercase()),
        }
    }
    words
}

/// `80rpm` as `80`, `/` and `m`. Any other word stays as it is.
fn spell_out(word: &str) -> Vec<&str> {
    let (number, letters) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
    match letters.as_bytes() {
        [b'r' | b'q' | b't', b'p', b's' | b'm' | b'h' | b'd'] => {
            [number, "/", &letters[2..]].into()
        }
        _ => [word].into(),
    }
}

/// `amount` in each `period`, as whole tokens that fit a `u32` and the time that they take. That time
/// is rounded up, so the rate is never above the one that was asked for.
fn parse_rate(
    amount: &str,
    period: Duration,
    is_windowed: bool,
    is_fixed: bool,
) -> Result<(u32, Duration), String> {
    let number = amount.trim_end_matches(char::is_alphabetic);
    let noun = &amount[number.len()..];
    let is_noun = NOUNS.contains(&noun) || NOUNS.contains(&noun.trim_end_matches('s'));
    let number = if is_noun { number } else { amount }.trim_end();
    let bad = |rule: &str| format!("the number of tokens {rule}, but is {}", quote(number));

    let (count, unit) =
        parse_decimal(number).ok_or_else(|| bad("must be like 50, 90,000 or 0.5"))?;
    if unit == 1000 && count >= unit && count % 10 == 0 {
        return Err(format!(
            "{} could be a fraction or thousands",
            quote(number)
        ));
    }
    let (mut tokens, is_whole) = (count / unit, count % unit == 0);
    match u32::try_from(tokens) {
        Ok(tokens) if is_whole => return Ok((tokens, period)),
        _ if is_forever(period) || is_fixed || (is_windowed && !is_whole) => {
            return Err(bad("must here be a whole number from 1 to 4294967295"));
        }
        _ => {}
    }
    while tokens > u32::MAX.into() {
        tokens /= 10;
    }
    let tokens = tokens.max(1);
    // The period is under 2^64 ns, and `tokens × unit` is at most `count` or `unit`.
    let scaled = period.as_nanos() * u128::from(tokens * unit);
    match u64::try_from(scaled.div_ceil(count.into())) {
        Err(_) => Err("the rate is too low: a token would take over 584 years".into()),
        Ok(_) if (1..count.into()).contains(&scaled) && tokens > 1 => {
            Err("the rate is too high to count in nanoseconds".into())
        }
        Ok(nanos) => Ok((tokens as u32, Duration::from_nanos(nanos))),
    }
}

/// A number as so many parts, and how many of those make 1: `2.5` is 25 and 10.
fn parse_decimal(text: &str) -> Option<(u64, u64)> {
    let Some((whole, decimals)) = text.split_once('.') else {
        return Some((parse_whole(text)?, 1));
    };
    let whole = if whole.is_empty() {
        0
    } else {
        parse_whole(whole)?
    };
    let is_digits = decimals.bytes().all(|byte| byte.is_ascii_digit());
    let parts = decimals.parse().ok().filter(|_| is_digits)?;
    let unit = 10u64.checked_pow(decimals.len().try_into().ok()?)?;
    Some((whole.checked_mul(unit)?.checked_add(parts)?, unit))
}

/// Underscores may stand between any digits, but commas and spaces only between thousands, so that
/// a decimal comma is an error and not a larger number.
fn parse_whole(text: &str) -> Option<u64> {
    let is_grouped = text.split([',', ' ']).skip(1).all(|group| group.len() == 3);
    let number = text.replace([',', ' ', '_'], "").parse().ok();
    number.filter(|_| is_grouped)
}

fn parse_burst(text: &str) -> Result<u32, String> {
    let burst = parse_whole(text).and_then(|burst| burst.try_into().ok());
    burst.ok_or_else(|| {
        let (max, text) = (u32::MAX, quote(text));
        format!("the burst must be a whole number from 1 to {max}, but is {text}")
    })
}

fn parse_period(text: &str) -> Result<Duration, String> {
    if text == FOREVER {
        return Ok(Duration::MAX);
    }
    let one = if text.starts_with(char::is_alphabetic) {
        "1"
    } else {
        ""
    };
    let chars = Vec::from_iter(one.chars().chain(text.chars().filter(|&c| c != '_')));
    sum_of_terms(&chars)
        .map_err(|cause| format!("the period {} cannot be read: {cause}", quote(text)))
}

/// Reads a duration term by term, because humantime panics on a sum that is 1 ns above
/// `Duration::MAX`.
pub(crate) fn sum_of_terms(chars: &[char]) -> Result<Duration, String> {
    let mut terms = chars.chunk_by(|last, next| !last.is_alphabetic() || next.is_alphabetic());
    terms.try_fold(Duration::ZERO, |sum, term| {
        let term = humantime::parse_duration(&String::from_iter(term))
            .map_err(|error| format!("{error}"))?;
        sum.checked_add(term).ok_or_else(|| "it is too long".into())
    })
}

fn quote(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// As the text that `Display` prints.
impl Serialize for Quota {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// From any text that `FromStr` reads.
impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(QuotaVisitor)
    }
}

struct QuotaVisitor;

impl de::Visitor<'_> for QuotaVisitor {
    type Value = Quota;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a quota, such as "50/s" or "500 per minute, burst 20""#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quota, E> {
        text.parse().map_err(E::custom)
    }
}
