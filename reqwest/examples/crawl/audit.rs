//! Judges a crawl by what the hosts counted.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::server::{CRAWL_DELAY, Host, Kind, PAGES};

/// What every host asks of a crawler.
pub const AT_ONCE: usize = 2;
pub const PER_SECOND: u32 = 5;

/// The most requests that may arrive in any span, beyond `PER_SECOND` for each second of it.
///
/// One is the rate's burst. The rest allow for the journey: a rate holds where requests start, and
/// they arrive later. But each holds its slot meanwhile, so however loaded the machine is, at most
/// `AT_ONCE` that started before a span can arrive within it.
const ALLOWANCE: usize = 1 + AT_ONCE;
/// The same under a crawl delay, where the crawler sends one request at a time.
const FRAIL_ALLOWANCE: usize = 1 + 1;
/// A waiter that is woken late may catch up on two of the timer's ticks, which are longest on Windows.
const CATCH_UP: Duration = Duration::from_millis(32);

/// Prints a row for each host, and fails if a limit was passed or a reachable page is missing.
pub fn audit(web: &[Arc<Host>], fetched: &HashSet<String>, start: Instant) -> Result<()> {
    let mut faults = Vec::new();
    println!("host                    pages  peak  a second  burst  429s  last request");
    for host in web {
        let (address, visits) = (host.address.to_string(), host.visits());
        let note = match host.kind {
            Kind::Fast | Kind::Redirects => "",
            Kind::Frail => "frail",
            Kind::Slow => "slow",
            Kind::Busy => "busy",
            Kind::Down => {
                println!("{address:<16} down");
                continue;
            }
        };
        let pages = (0..PAGES).filter(|&page| fetched.contains(&host.url(page)));
        let (pages, peak, refused) = (pages.count(), visits.peak, visits.refused);
        let beyond_delay = burst(&visits.arrivals, 1.0 / CRAWL_DELAY.as_secs_f64());
        let (rate, burst) = (
            mean_rate(&visits.arrivals),
            burst(&visits.arrivals, PER_SECOND.into()),
        );
        let last = (visits.arrivals.last()).map_or(0.0, |&last| (last - start).as_secs_f64());
        println!(
            "{address:<16} {note:<5} {pages:>6} {peak:>5} {rate:>9.1} {burst:>6.1} {refused:>5} {last:>11.1} s"
        );

        if pages < PAGES {
            faults.push(format!("{address}: only {pages} pages of {PAGES} came"));
        }
        if peak > AT_ONCE {
            faults.push(format!("{address}: a peak of {peak}, above {AT_ONCE}"));
        }
        if burst > ALLOWANCE as f64 {
            faults.push(format!(
                "{address}: a burst of {burst:.1} beyond {PER_SECOND} a second, above {ALLOWANCE}"
            ));
        }
        if host.kind == Kind::Frail && beyond_delay > FRAIL_ALLOWANCE as f64 {
            faults.push(format!(
                "{address}: {beyond_delay:.1} requests beyond its crawl delay, above {FRAIL_ALLOWANCE}"
            ));
        }
        // A 429 holds the host back before its slot passes on, so each slot can meet only one.
        if refused > AT_ONCE {
            faults.push(format!(
                "{address}: {refused} requests during its Retry-After, above {AT_ONCE}"
            ));
        }
    }
    ensure!(faults.is_empty(), "the crawl failed\n{}", faults.join("\n"));
    println!(
        "No host saw over {AT_ONCE} requests at once, or in any span over {ALLOWANCE} and {PER_SECOND} a second, and the crawl delay was kept."
    );
    Ok(())
}

fn mean_rate(arrivals: &[Instant]) -> f64 {
    match arrivals {
        [first, .., last] => (arrivals.len() - 1) as f64 / (*last - *first).as_secs_f64(),
        _ => 0.0,
    }
}

/// The most by which the requests in any span passed `per_second`.
fn burst(arrivals: &[Instant], per_second: f64) -> f64 {
    let mut most = 0.0_f64;
    for (index, &first) in arrivals.iter().enumerate() {
        for (count, &last) in (1..).zip(&arrivals[index..]) {
            let earned = per_second * (last - first + CATCH_UP).as_secs_f64();
            most = most.max(f64::from(count) - earned);
        }
    }
    most
}
