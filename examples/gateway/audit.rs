//! Judges a run by what the upstreams logged. No limit's check depends on how fast the machine is.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{
    plans::{Bucket, KEY_AT_ONCE, KEY_TOKENS, MAX_TOKENS, TENANTS},
    upstreams::{self, OUTAGE, Visit},
};

const LEAST_USED: f64 = 0.95;
/// A waiter that is woken late may catch up on two of the timer's ticks, which are longest on Windows.
const CATCH_UP: Duration = Duration::from_millis(32);

fn check(faults: &mut Vec<String>, who: &str, what: &str, seen: f64, most: f64) {
    if seen > most {
        faults.push(format!("{who}: {what} of {seen:.0}, above {most}"));
    }
}

pub fn conclude(faults: &[String]) -> Result<()> {
    ensure!(faults.is_empty(), "the audit failed\n{}", faults.join("\n"));
    Ok(())
}

/// Prints a row for each tenant, and returns the faults. A quota may be ahead by what refills in `slack`.
pub fn audit_plans(visits: &[Visit], slack: Duration) -> Vec<String> {
    let mut faults = Vec::new();
    println!("tenant   plan   served  tokens  peak");
    for (tenant, plan) in TENANTS {
        let own = Vec::from_iter(visits.iter().filter(|visit| visit.tenant == tenant));
        let (served, tokens, peak) = (served(&own), tokens(&own), peak(&own));
        println!(
            "{tenant:<8} {:<6} {served:>6} {tokens:>7} {peak:>5}",
            plan.name
        );
        faults.extend((served == 0.0).then(|| format!("{tenant} was never served")));
        // A plan holds where requests start. Those that started before a span can arrive within it.
        let under_way = plan.at_once as f64;
        let most_requests = f64::from(plan.requests.burst) + under_way;
        let most_tokens = f64::from(plan.tokens.burst) + under_way * f64::from(MAX_TOKENS);
        let requests = burst(&own, plan.requests, slack, |_| 1.0);
        let tokens = burst(&own, plan.tokens, slack, cost);
        let mut check = |what, seen, most| check(&mut faults, tenant, what, seen, most);
        check("a peak", peak, under_way);
        check("a day's count", served, plan.daily.into());
        check("a request burst", requests, most_requests);
        check("a token burst", tokens, most_tokens);
    }
    faults
}

/// Prints a row for each tenant and upstream. Fails if a limit was passed, or the quota was not used.
pub fn audit(visits: &[Visit]) -> Result<()> {
    let mut faults = audit_plans(visits, CATCH_UP);
    println!("\nupstream        served  tokens  peak  burst  503s");
    for upstream in 0..upstreams::COUNT {
        let own = Vec::from_iter(visits.iter().filter(|visit| visit.upstream == upstream));
        let (served, tokens, peak) = (served(&own), tokens(&own), peak(&own));
        let (burst, failed) = (
            burst(&own, KEY_TOKENS, CATCH_UP, cost),
            own.len() as f64 - served,
        );
        let name = format!("key {upstream}");
        println!("{name:<15} {served:>6} {tokens:>7} {peak:>5} {burst:>6.0} {failed:>5}");
        let mut check = |what, seen, most| check(&mut faults, &name, what, seen, most);
        check("a peak", peak, KEY_AT_ONCE as f64);
        check("a token burst", burst, KEY_TOKENS.burst.into());
        // A 503 holds its upstream back before its slot passes on, so each slot can meet only one.
        check("a count of 503s", failed, KEY_AT_ONCE as f64);
    }

    let used = visits.iter().map(cost).sum::<f64>() / quota(visits).context("no request came")?;
    println!("\n{:.1}% of the upstreams' quota was used.", 100.0 * used);
    if used < LEAST_USED {
        faults.push(format!(
            "under {:.0}% of the quota was used",
            100.0 * LEAST_USED
        ));
    }
    if visits.iter().all(|visit| visit.tokens.is_some()) {
        faults.push("no request met the outage".to_owned());
    }
    conclude(&faults)?;
    println!("No limit of a plan or an API key was passed.");
    Ok(())
}

/// The most tokens that the upstreams allowed from the first request to the last. Each begins with a full
/// bucket. The one that fails loses its outage, and comes out of it with a full bucket again.
fn quota(visits: &[Visit]) -> Option<f64> {
    let span = visits.last()?.arrived - visits.first()?.arrived;
    let count = upstreams::COUNT as f64;
    let seconds = count * span.as_secs_f64() - (OUTAGE.end - OUTAGE.start).as_secs_f64();
    Some(seconds * f64::from(KEY_TOKENS.per_second) + (count + 1.0) * f64::from(KEY_TOKENS.burst))
}

fn cost(visit: &Visit) -> f64 {
    visit.tokens.unwrap_or(0).into()
}

fn served(visits: &[&Visit]) -> f64 {
    visits.iter().filter(|visit| visit.tokens.is_some()).count() as f64
}

fn tokens(visits: &[&Visit]) -> f64 {
    visits.iter().copied().map(cost).sum()
}

/// The most requests that were open at once.
fn peak(visits: &[&Visit]) -> f64 {
    let (mut open, mut most) = (Vec::new(), 0);
    for visit in visits {
        open.retain(|&answered| answered > visit.arrived);
        open.push(visit.answered);
        most = most.max(open.len());
    }
    most as f64
}

/// The smallest burst with which a bucket of that rate would have let every request through,
/// less what refills in `slack`.
fn burst(visits: &[&Visit], bucket: Bucket, slack: Duration, cost: fn(&Visit) -> f64) -> f64 {
    let refill = |time: Duration| f64::from(bucket.per_second) * time.as_secs_f64();
    let (mut spent, mut most, mut last) = (0.0_f64, 0.0_f64, None);
    for visit in visits {
        let before = last.replace(visit.arrived).unwrap_or(visit.arrived);
        spent = (spent - refill(visit.arrived - before)).max(0.0) + cost(visit);
        most = most.max(spent);
    }
    most - refill(slack)
}
