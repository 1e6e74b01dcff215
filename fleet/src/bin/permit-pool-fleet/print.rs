use std::{
    io::{self, Write},
    time::Duration,
};

use permit_pool::Quota;
use permit_pool_fleet::{BucketSnapshot, Snapshot};
use serde_json::json;
use tabwriter::TabWriter;

pub fn json(fleet: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let seconds = |time: Duration| time.as_secs_f64();
    let buckets = fleet.buckets.iter().map(|it| {
        json!({
            "meter": it.meter, "per_second": it.per_second, "burst": it.burst, "available": it.available,
            "window": it.window.map(seconds), "resets_in": it.resets_in.map(seconds),
        })
    });
    let members = fleet.members.iter().map(|it| {
        json!({
            "id": it.id, "label": it.label, "held": it.held, "wanted": it.wanted,
            "waits_for_tokens": it.waits_for_tokens,
            "last_call": seconds(it.last_call), "lease_left": seconds(it.lease_left),
        })
    });
    let fleet = json!({
        "limit": fleet.limit, "is_changed": fleet.is_changed, "paused_for": fleet.paused_for.map(seconds),
        "buckets": Vec::from_iter(buckets), "members": Vec::from_iter(members),
    });
    writeln!(out, "{fleet:#}")
}

/// Names and labels are escaped, since whoever wrote them could otherwise steer the terminal.
pub fn tables(fleet: &Snapshot, out: &mut dyn Write) -> io::Result<()> {
    let mut out = TabWriter::new(out);
    let limit = fleet.limit.map_or("-".to_owned(), |it| it.to_string());
    let (delay, changed) = (time(fleet.paused_for), yes_or_no(fleet.is_changed));
    writeln!(
        out,
        "LIMIT\tDELAY\tCHANGED LIVE\n{limit}\t{delay}\t{changed}"
    )?;

    writeln!(out, "\nBUCKET\tQUOTA\tSAME RATE\tAVAILABLE\tRESETS IN")?;
    for it in &fleet.buckets {
        let name = it.meter.as_deref().unwrap_or("(rate)").escape_debug();
        writeln!(
            out,
            "{name}\t{}\t{}\t{}\t{}",
            quota(it),
            same_rate(it),
            it.available,
            time(it.resets_in)
        )?;
    }

    writeln!(
        out,
        "\nMEMBER\tID\tHELD\tWANTED\tWAITS FOR TOKENS\tLEASE LEFT"
    )?;
    for it in &fleet.members {
        let (label, id) = (it.label.escape_debug(), it.id.escape_debug().to_string());
        let (waits, lease) = (yes_or_no(it.waits_for_tokens), time(Some(it.lease_left)));
        writeln!(
            out,
            "{label}\t{id:.8}\t{}\t{}\t{waits}\t{lease}",
            it.held, it.wanted
        )?;
    }
    out.flush()
}

pub fn quota(bucket: &BucketSnapshot) -> String {
    if let Some(window) = bucket.window {
        return Quota::fixed_window(bucket.burst, window).to_string();
    }
    let (tokens, unit) = likeliest_rate(bucket);
    match bucket.max_cost > bucket.burst {
        true => format!("{tokens}/{unit}"),
        false => format!("{tokens}/{unit}, burst {}", bucket.burst),
    }
}

/// The other ways to write the quota's rate, since it may have been given in any of them.
fn same_rate(bucket: &BucketSnapshot) -> String {
    let others = whole_rates(bucket).filter(|&rate| rate != likeliest_rate(bucket));
    let others = Vec::from_iter(others.map(|(tokens, unit)| format!("{tokens}/{unit}")));
    match others.is_empty() || bucket.window.is_some() {
        true => "-".to_owned(),
        false => others.join(", "),
    }
}

/// The server keeps a rate in lowest terms, and not its period. But with no burst stated, `max_cost` is
/// the period's tokens. Failing that, this takes the shortest unit that makes the rate whole.
fn likeliest_rate(bucket: &BucketSnapshot) -> (f64, &'static str) {
    let told = whole_rates(bucket).find(|&(tokens, _)| tokens == f64::from(bucket.max_cost));
    let [.., daily] = rates(bucket);
    told.or(whole_rates(bucket).next()).unwrap_or(daily)
}

fn whole_rates(bucket: &BucketSnapshot) -> impl Iterator<Item = (f64, &'static str)> {
    let is_whole = |&(tokens, _): &(f64, _)| tokens >= 1.0 && tokens.fract() == 0.0;
    rates(bucket).into_iter().filter(is_whole)
}

/// The tokens in each unit of time, to four decimal places.
fn rates(bucket: &BucketSnapshot) -> [(f64, &'static str); 4] {
    let units = [(1, "s"), (60, "min"), (3600, "hour"), (86_400, "day")];
    let tokens = |seconds| (bucket.per_second * f64::from(seconds) * 1e4).round() / 1e4;
    units.map(|(seconds, unit)| (tokens(seconds), unit))
}

/// To the millisecond under a second, and otherwise to the second.
fn time(time: Option<Duration>) -> String {
    let rounded = time.map(|time| match time.as_secs() {
        0 => Duration::from_millis(time.subsec_millis().into()),
        seconds => Duration::from_secs(seconds),
    });
    rounded.map_or("-".to_owned(), |it| {
        humantime::format_duration(it).to_string()
    })
}

fn yes_or_no(is: bool) -> &'static str {
    if is { "yes" } else { "no" }
}
