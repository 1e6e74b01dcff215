//! The quotas that a response tells of.

use alloc::{string::String, vec::Vec};
use core::{cmp::Reverse, time::Duration};

use http::HeaderMap;
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};

use super::values::{count, duration, lines, reset, unused};

/// What a quota counts, unless the server says otherwise.
const REQUESTS: &str = "requests";

/// Headers that hold one figure each. A `*` stands for the same text throughout a row.
struct HeaderSet {
    name: QuotaName,
    remaining: &'static str,
    read: fn(&str) -> Option<u32>,
    /// The first that can be read counts.
    resets: &'static [&'static str],
}

enum QuotaName {
    /// The quota is named for what it counts.
    Is(&'static str),
    /// It counts requests, and one of these headers may name it.
    In(&'static [&'static str]),
}

#[rustfmt::skip]
const HEADER_SETS: &[HeaderSet] = {
    use QuotaName::{In, Is};
    const fn row(name: QuotaName, remaining: &'static str, read: fn(&str) -> Option<u32>, resets: &'static [&'static str]) -> HeaderSet {
        HeaderSet { name, remaining, read, resets }
    }
    &[
        // The IETF's drafts up to 6, and GitLab.
        row(In(&["ratelimit-name"]), "ratelimit-remaining", count, &["ratelimit-reset", "ratelimit-resettime"]),
        // GitHub, Discord and Reddit.
        row(In(&["x-ratelimit-resource", "x-ratelimit-bucket"]), "x-ratelimit-remaining", count, &["x-ratelimit-reset-after", "x-ratelimit-reset"]),
        // X.
        row(In(&[]), "x-rate-limit-remaining", count, &["x-rate-limit-reset"]),
        row(Is("*-24hour"), "x-*-limit-24hour-remaining", count, &["x-*-limit-24hour-reset"]),
        // OpenAI.
        row(Is("*"), "x-ratelimit-remaining-*", count, &["x-ratelimit-reset-*"]),
        // Anthropic.
        row(Is("*"), "anthropic-ratelimit-*-remaining", count, &["anthropic-ratelimit-*-reset"]),
        row(Is("priority-*"), "anthropic-priority-*-remaining", count, &["anthropic-priority-*-reset"]),
        // Azure.
        row(Is("*"), "x-ms-ratelimit-remaining-*", count, &[]),
        row(In(&[]), "x-ms-user-quota-remaining", count, &["x-ms-user-quota-resets-after"]),
        // Shopify.
        row(In(&[]), "x-shopify-shop-api-call-limit", unused, &[]),
    ]
};

/// The parameters of an item of `RateLimit` that say what remains and for how long: those of draft
/// 12, and those of drafts 8 to 11.
const PARAMETERS: [[&str; 2]; 2] = [["a", "w"], ["r", "t"]];

pub(super) struct ServerQuota {
    name: Option<String>,
    unit: Option<String>,
    pub(super) remaining: u32,
    pub(super) resets_in: Option<Duration>,
}

/// A response that has lain in a cache tells of none, as its figures are old.
pub(super) fn all(headers: &HeaderMap) -> Vec<ServerQuota> {
    let mut quotas = Vec::new();
    if lines(headers, "age").filter_map(count).any(|age| age > 0) {
        return quotas;
    }
    for header in headers.keys() {
        let read = |set: &HeaderSet| set.read(header.as_str(), headers);
        quotas.extend(HEADER_SETS.iter().filter_map(read));
    }
    let policies = Vec::from_iter(lines(headers, "ratelimit-policy").flat_map(items));
    for line in lines(headers, "ratelimit") {
        quotas.extend(items(line).filter_map(|item| of_item(&item, &policies)));
        quotas.extend(of_dictionary(line));
    }
    quotas
}

/// The tightest quota called `name`, or if there is none, the tightest that counts it.
pub(super) fn find(headers: &HeaderMap, name: &str) -> Option<ServerQuota> {
    let is_it = |text: &Option<String>| {
        text.as_ref()
            .is_some_and(|it| it.eq_ignore_ascii_case(name))
    };
    let quotas = all(headers).into_iter();
    quotas
        .filter(|quota| is_it(&quota.name) || is_it(&quota.unit))
        .min_by_key(|quota| {
            (
                !is_it(&quota.name),
                quota.remaining,
                Reverse(quota.resets_in),
            )
        })
}

impl HeaderSet {
    /// The quota, if `header` is the one of this set that says what remains.
    fn read(&self, header: &str, headers: &HeaderMap) -> Option<ServerQuota> {
        let star = match self.remaining.split_once('*') {
            Some((start, end)) => header.strip_prefix(start)?.strip_suffix(end)?,
            None => (header == self.remaining).then_some("")?,
        };
        let (name, unit) = match self.name {
            QuotaName::Is(name) => (Some(name.replace('*', star)), None),
            QuotaName::In(names) => {
                let name = names.iter().find_map(|name| lines(headers, name).next());
                (name.map(String::from), Some(REQUESTS.into()))
            }
        };
        let resets_in = self.resets.iter().find_map(|header| {
            let texts = lines(headers, &header.replace('*', star));
            texts.filter_map(|text| reset(text, headers)).max()
        });
        Some(ServerQuota {
            name,
            unit,
            remaining: lines(headers, header).filter_map(self.read).min()?,
            resets_in,
        })
    }
}

/// `"daily";a=50;w=30`
fn of_item(item: &Item, policies: &[Item]) -> Option<ServerQuota> {
    let name = text(&item.bare_item)?;
    let is_its_own =
        |it: &&Item| text(&it.bare_item).is_some_and(|it| it.eq_ignore_ascii_case(name));
    let policy = policies.iter().find(is_its_own);
    let unit = policy.and_then(|policy| text(policy.params.get("qu")?));
    let figure = |key: &str| number(item.params.get(key)?);
    let (remaining, window) = PARAMETERS
        .into_iter()
        .find_map(|[remaining, window]| Some((figure(remaining)?, figure(window))))?;
    let unit = unit.unwrap_or(REQUESTS);
    Some(ServerQuota::of_field(Some(name), unit, remaining, window))
}

/// `limit=100, remaining=50, reset=5`, of draft 7.
fn of_dictionary(line: &str) -> Option<ServerQuota> {
    let members: Dictionary = Parser::new(line).parse().ok()?;
    let figure = |key: &str| match members.get(key)? {
        ListEntry::Item(item) => number(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    let (remaining, reset) = (figure("remaining")?, figure("reset"));
    Some(ServerQuota::of_field(None, REQUESTS, remaining, reset))
}

impl ServerQuota {
    fn of_field(name: Option<&str>, unit: &str, remaining: f64, seconds: Option<f64>) -> Self {
        Self {
            name: name.map(String::from),
            unit: Some(unit.into()),
            remaining: remaining as u32,
            resets_in: seconds.map(duration),
        }
    }
}

/// The items of a structured field's list, of which a malformed line has none.
fn items(line: &str) -> impl Iterator<Item = Item> + use<> {
    let list: List = Parser::new(line).parse().unwrap_or_default();
    list.into_iter().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    })
}

fn text(item: &BareItem) -> Option<&str> {
    let token = || Some(item.as_token()?.as_str());
    item.as_string().map(|text| text.as_str()).or_else(token)
}

fn number(item: &BareItem) -> Option<f64> {
    let whole = item.as_integer().map(|number| i64::from(number) as f64);
    let number = whole.or_else(|| item.as_decimal().map(f64::from))?;
    (number >= 0.0).then_some(number)
}
