//! Seeing and steering a fleet: `Admin`, the program on it, and the metrics.

use std::process::Command;

use permit_pool::{Denial, Outcome, PoolCollector, Quota, Report};
use permit_pool_fleet::{Admin, Fleet, FleetBuilder, FleetCollector, FleetError};
use prometheus_client::{encoding::text, registry::Registry};
use serde_json::json;
use test_servers::Server;

use crate::support::{DAY, HOUR, TOKENS, join, millis, soon, until};

/// No poll or renewal comes within a test.
fn builder(server: &Server) -> FleetBuilder {
    let builder = Fleet::builder("a", server.url()).limit(4);
    let builder = builder.lease(millis(600_000)).poll(millis(60_000));
    builder.meter(TOKENS, Quota::new(100, DAY).burst(100))
}

#[tokio::test]
async fn a_delay_shows_everywhere_and_one_call_lifts_it_for_all() {
    let server = Server::start();
    let (reporter, reporters_fleet) = join(builder(&server)).await;
    let (pool, fleet) = join(builder(&server)).await;
    let (pools, fleets, mut registry) = (
        PoolCollector::new(),
        FleetCollector::new(),
        Registry::default(),
    );
    pools.insert("p", pool.clone());
    fleets.insert("a", fleet.clone());
    registry.register_collector(Box::new(pools));
    registry.register_collector(Box::new(fleets));
    let gauge = |series: &str| {
        let mut page = String::new();
        text::encode(&mut page, &registry).unwrap();
        let value = page.lines().find_map(|line| line.strip_prefix(series));
        value.expect(&page).trim().parse::<f64>().unwrap()
    };
    let (admin, nearly) = (
        Admin::new("a", server.url()).unwrap(),
        HOUR - millis(60_000),
    );

    for (reporter_leaves, by_admin) in [(false, false), (false, true), (true, true)] {
        let report = Report::new(Outcome::Overload).retry_after(HOUR);
        soon(reporter.reserve())
            .await
            .unwrap()
            .finish(report)
            .unwrap();
        if reporter_leaves {
            soon(reporters_fleet.leave()).await;
        }
        until("the other has heard", || pool.paused_for() > Some(nearly)).await;
        assert!(fleet.status().paused_for > Some(nearly));
        assert!(admin.read().await.unwrap().paused_for > Some(nearly));
        assert!(
            matches!(pool.try_admit(), Err(Denial::Paused { retry_after, .. }) if retry_after > Some(nearly))
        );
        assert!(gauge(r#"permit_pool_fleet_delay_seconds{fleet="a"}"#) > nearly.as_secs_f64());
        assert_eq!(gauge(r#"permit_pool_paused{pool="p"}"#), 1.0);

        let waiting = tokio::spawn(pool.spawn_limited(async {}));
        match by_admin {
            true => admin.end_delay().await.unwrap(),
            false => pool.end_delay(),
        }
        soon(waiting).await.unwrap().unwrap();
        assert_eq!((pool.paused_for(), fleet.status().paused_for), (None, None));
    }
    for (series, value) in [
        (r#"delay_seconds{fleet="a"}"#, 0.0),
        (r#"link_up{fleet="a"}"#, 1.0),
        (r#"limit{fleet="a"}"#, 4.0),
        (r#"on_fallback{fleet="a"}"#, 0.0),
        (r#"leases_lost_total{fleet="a"}"#, 0.0),
        (r#"tokens{fleet="a",bucket="meter:tokens"}"#, 94.0),
    ] {
        assert_eq!(
            gauge(&format!("permit_pool_fleet_{series}")),
            value,
            "{series}"
        );
    }
}

#[tokio::test]
async fn changes_made_at_once_are_all_kept_and_make_no_member_or_fleet() {
    let server = Server::start();
    let admin = Admin::new("a", server.url()).unwrap();
    for result in [
        admin.set_limit(1).await,
        admin.end_delay().await,
        admin.read().await.map(drop),
    ] {
        assert!(matches!(result, Err(FleetError::NoSuchFleet { .. })));
    }
    assert_eq!(server.run::<u32>(&["DBSIZE"]), 0);

    let (_pool, fleet) = join(builder(&server)).await;
    let (limit, rate) = tokio::join!(
        admin.set_limit(7),
        admin.set_rate(Quota::per_hour(1).burst(9))
    );
    limit.and(rate).unwrap();
    let seen = || {
        (
            fleet.status().limit,
            fleet.available(None),
            fleet.status().members,
        )
    };
    until("the member has heard", || seen() == (Some(7), Some(9), 1)).await;
}

/// What the program prints, or its error.
fn program(server: &Server, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_permit-pool-fleet"));
    let output = command
        .env("FLEET_URL", server.url())
        .args(arguments)
        .output()
        .unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    output.status.success().then_some(out).ok_or(error)
}

#[tokio::test]
async fn the_program_prints_and_steers() {
    let server = Server::start();
    let (pool, _) = join(builder(&server).label("web\x1b3")).await;
    let _slot = soon(pool.job().cost(TOKENS, 30).reserve()).await.unwrap();
    let run = |arguments: &[&str]| program(&server, arguments);

    run(&["a", "set-limit", "6"]).unwrap();
    let tables = run(&["a", "set-rate", "500/min, burst 10"]).unwrap();
    let expected = "\
LIMIT  DELAY  CHANGED LIVE
6      -      yes

BUCKET  QUOTA               SAME RATE               AVAILABLE  RESETS IN
tokens  100/day, burst 100  -                       70         -
(rate)  500/min, burst 10   30000/hour, 720000/day  10         -

MEMBER      ID        HELD  WANTED  WAITS FOR TOKENS  LEASE LEFT
web\\u{1b}3  ";
    assert!(tables.starts_with(expected), "{tables}");

    let printed = run(&["a", "set-meter", "tokens", "2/s, burst 50", "--json"]).unwrap();
    let fleet: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let meter = json!({
        "meter": "tokens", "per_second": 2.0, "burst": 50, "available": 50, "window": null, "resets_in": null
    });
    assert_eq!((&fleet["limit"], &fleet["buckets"][0]), (&json!(6), &meter));
    assert_eq!(fleet["members"][0]["wanted"], 1);

    run(&["a", "end-delay"]).unwrap();
    for (arguments, error) in [
        (
            &["b"][..],
            "the server has no fleet at permit-pool:{fleet:b}",
        ),
        (
            &["a", "set-limit", "0"],
            "must be from 1 to 4294967295, but is 0",
        ),
        (&["a", "set-rate", "fast"], "invalid value 'fast'"),
        (
            &["a", "set-meter", "token", "5/day"],
            r#"meters are ["tokens"]; to add "token", pass --force"#,
        ),
        (
            &["a", "set-rate", "5/day, fixed window"],
            "only one is a fixed window",
        ),
    ] {
        assert!(run(arguments).unwrap_err().contains(error), "{error}");
    }

    assert!(!run(&["a"]).unwrap().contains("5/day"));
    run(&["a", "set-meter", "calls", "5/day, fixed window", "--force"]).unwrap();
    let error = run(&["a", "set-meter", "calls", "9/day"]).unwrap_err();
    assert!(
        error.contains(r#"old quota "5/day, fixed window""#),
        "{error}"
    );
}

#[tokio::test]
async fn the_program_shows_a_quota_as_it_was_typed() {
    let server = Server::start();
    let _member = join(builder(&server)).await;
    // The columns of the quota and of its other forms.
    let shown = |change: &[&str], bucket: &str| {
        let tables = program(&server, &[&["a"], change].concat()).unwrap();
        let row = tables.lines().find(|row| row.starts_with(bucket)).unwrap();
        let cells = row.split("  ").map(str::trim).filter(|it| !it.is_empty());
        Vec::from_iter(cells.skip(1).take(2).map(str::to_owned))
    };
    for (quota, others) in [
        ("30000/day", "1250/hour"),
        ("30000/day, burst 30000", "1250/hour"),
        ("13337/day", "-"),
        ("120/min", "2/s, 7200/hour, 172800/day"),
    ] {
        let change = ["set-meter", "tokens", quota];
        assert_eq!(shown(&change, "tokens"), [quota, others]);
    }
    for (quota, others) in [("30000/day", "1250/hour"), ("7/day", "-")] {
        assert_eq!(shown(&["set-rate", quota], "(rate)"), [quota, others]);
    }
    // Nothing that the server keeps tells this from 1250/hour.
    assert_eq!(
        shown(&["set-rate", "30000/day, burst 5"], "(rate)"),
        ["1250/hour, burst 5", "30000/day"]
    );
}
