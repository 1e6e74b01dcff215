//! Processes that return from `main` without `leave`, as a cron job does.

use std::{
    env,
    future::pending,
    process::{self, Command, Stdio},
    sync::OnceLock,
    time::Instant,
};

use futures_util::{FutureExt, future::BoxFuture};
use permit_pool::{Outcome, Pool, Quota, Report, SharedPool, clock::AsyncIoClock};
use permit_pool_fleet::{Admin, Driver, Fleet, FleetBuilder, Snapshot};
use test_servers::{Proxy, Server};

use crate::support::{DAY, HOUR, LEEWAY, TOKENS, join, millis, pool, soon, until};

const STYLES: [&str; 6] = [
    "tokio",
    "tokio, with a job left running",
    "tokio, by process::exit",
    "smol",
    "smol, with a static pool",
    "smol, with a job left running",
];

fn builder(url: &str) -> FleetBuilder {
    let daily = Quota::new(1000, DAY).burst(1000);
    Fleet::builder("cron", url).limit(10).meter(TOKENS, daily)
}

/// Joins, and says whether there are tokens for a job.
async fn start(url: &str, spawn: impl FnOnce(Driver)) -> (SharedPool<AsyncIoClock>, bool) {
    let pool = Pool::builder(8).clock(AsyncIoClock::new()).build().shared();
    let (fleet, driver) = builder(url).join(&pool).await.unwrap();
    spawn(driver);
    let is_spent = fleet.available(TOKENS) < Some(10);
    (pool, !is_spent)
}

/// Its one job estimates 10 and reports 500, and if `url` ends in `/0` a delay too.
async fn report(pool: &SharedPool<AsyncIoClock>, url: &str) {
    let mut report = Report::new(Outcome::Success).cost(TOKENS, 500);
    if url.ends_with("/0") {
        report = report.retry_after(HOUR);
    }
    let slot = pool.job().cost(TOKENS, 10).reserve().await.unwrap();
    slot.finish(report).unwrap();
    println!("the job ran");
}

#[test]
#[ignore = "the main function of the processes that other tests start"]
fn process() {
    let (Ok(url), Ok(style)) = (env::var("CRON_URL"), env::var("CRON_STYLE")) else {
        return;
    };
    let main = async |spawn: fn(BoxFuture<'static, ()>)| {
        static KEPT: OnceLock<SharedPool<AsyncIoClock>> = OnceLock::new();
        let (pool, true) = start(&url, |driver| spawn(driver.boxed())).await else {
            return;
        };
        if style.ends_with("static pool") {
            KEPT.get_or_init(|| pool.clone());
        } else if style.ends_with("left running") {
            let slot = pool.job().cost(TOKENS, 0).reserve().await.unwrap();
            // tokio drops this task after the driver's, and never the pool.
            spawn(slot.run(pending::<()>()).map(drop).boxed());
            std::mem::forget(pool.clone());
        }
        report(&pool, &url).await;
        if style.ends_with("process::exit") {
            process::exit(0);
        }
    };
    if style.starts_with("smol") {
        return smol::block_on(main(|task| smol::spawn(task).detach()));
    }
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    runtime.block_on(main(|task| drop(tokio::spawn(task))));
}

/// Says whether its job ran.
fn run_process(url: &str, style: &str) -> bool {
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "exit::process", "--ignored", "--nocapture"])
        .envs([("CRON_URL", url), ("CRON_STYLE", style)])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success());
    String::from_utf8_lossy(&output.stdout).contains("the job ran")
}

async fn read(server: &Server) -> Snapshot {
    let admin = Admin::new("cron", server.url()).unwrap();
    admin.read().await.unwrap()
}

#[tokio::test]
async fn true_costs_and_slots_are_handed_in() {
    for style in STYLES {
        let server = Server::start();
        let ran = [(); 6].map(|()| run_process(&server.url(), style));
        assert_eq!(ran, [true, true, false, false, false, false], "{style}");
        let fleet = read(&server).await;
        assert_eq!(
            (fleet.buckets[0].available, fleet.members.len()),
            (0, 0),
            "{style}"
        );
    }
}

#[tokio::test]
async fn a_delay_is_handed_in() {
    for style in STYLES {
        let server = Server::start();
        assert!(run_process(&(server.url() + "/0"), style));
        assert!(
            read(&server).await.paused_for > Some(HOUR - millis(60_000)),
            "{style}"
        );
    }
}

#[tokio::test]
async fn a_silent_server_holds_the_exit_up_for_a_second() {
    let (server, pool) = (Server::start(), pool());
    let proxy = Proxy::new(&server);
    let (_, driver) = builder(&proxy.url()).join(&pool).await.unwrap();
    proxy.drop_everything(true);
    let began = Instant::now();
    drop((driver, pool));
    assert!((millis(900)..millis(1000) + LEEWAY).contains(&began.elapsed()));
}

#[tokio::test]
async fn a_daily_quota_is_not_drawn_ahead_and_leaving_loses_none_of_it() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    proxy.delay_replies(millis(10));
    let (pool, fleet) = join(builder(&proxy.url())).await;
    let results = pool.map(1..=3, |_| tokio::time::sleep(millis(5)));
    assert_eq!(soon(results).await, [Ok(()); 3]);
    soon(fleet.leave()).await;
    assert_eq!(read(&server).await.buckets[0].available, 997);

    // A kill at any of these moments would waste nothing.
    let (pool, fleet) = join(builder(&server.url())).await;
    for left in (990..997).rev() {
        soon(pool.spawn_limited(async {})).await.unwrap();
        assert_eq!(fleet.available(TOKENS), Some(left));
    }

    // This one leaves while the reply with its tokens is on the way.
    let (pool, fleet) = join(builder(&proxy.url())).await;
    proxy.delay_replies(millis(200));
    let calls = server.script_calls();
    tokio::spawn(pool.job().cost(TOKENS, 100).spawn_limited(async {}));
    until("it has drawn", || server.script_calls() > calls).await;
    soon(fleet.leave()).await;
    assert_eq!(read(&server).await.buckets[0].available, 990);
}
