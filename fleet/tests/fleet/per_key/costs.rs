//! What keys cost the server, by counts.

use smol::future::poll_once;

use super::*;

/// The driver is polled by hand, so no reply is seen until both the key's and the fleet's call are in.
#[tokio::test]
async fn a_cold_keys_first_job_waits_for_one_round_trip() {
    let server = Server::start();
    let tenants: Tenants = crate::support::pool().keyed(PerKey::new(1));
    let builder = quiet(server.url(), PerKey::new(2)).limit(500);
    let (_, mut driver) = builder.join_keyed(&tenants).await.unwrap();
    let before = server.script_calls();
    let mut job = std::pin::pin!(tenants.job().key("acme").reserve().into_future());
    assert!(poll_once(&mut job).await.is_none());
    // The first poll makes the key's call, and the second the fleet's. Nothing else runs between them.
    for _ in 0..2 {
        assert!(poll_once(&mut driver).await.is_none());
    }
    until("both are in", || server.script_calls() == before + 2).await;
    sleep(millis(200)).await;
    assert!(poll_once(&mut driver).await.is_none());
    drop(
        poll_once(&mut job)
            .await
            .expect("it needs another call")
            .unwrap(),
    );
}

#[tokio::test]
async fn a_cold_keys_first_call_brings_its_tokens_too() {
    let server = Server::start();
    let (tenants, _) = join_keyed(quiet(server.url(), metered(2, 10))).await;
    // Tokens lapse if the machine stalls, so the best of a few counts.
    let mut calls = Vec::new();
    for key in ["a", "b", "c", "d", "e"] {
        let _unkeyed = soon(tenants.pool().reserve()).await.unwrap();
        sleep(millis(20)).await;
        let before = server.script_calls();
        let slot = soon(tenants.job().key(key).reserve()).await.unwrap();
        calls.push((server.script_calls() - before, slot));
    }
    assert_eq!(calls.iter().map(|it| it.0).min(), Some(1));
}

#[tokio::test]
async fn a_busy_key_makes_under_one_call_for_20_jobs() {
    let server = Server::start();
    let per_key = PerKey::new(8).rate(Quota::per_second(1_000_000).burst(100_000));
    let (tenants, _) = join_keyed(builder(server.url(), per_key)).await;
    let jobs = tenants.map(0..10_000, |_| tokio::task::yield_now());
    let results = soon(jobs.key_by(|job| (job % 2).to_string())).await;
    assert!(results.iter().all(Result::is_ok));
    let calls = server.script_calls();
    println!("{calls} calls for 10,000 jobs");
    assert!(calls < 10_000 / 20);
}

#[tokio::test]
async fn calls_for_many_keys_share_a_pipeline_on_one_connection() {
    let server = Server::start();
    let (tenants, _) = join_keyed(builder(server.url(), PerKey::new(1))).await;
    let reads = || server.info::<u64>("total_reads_processed").unwrap();
    let before = reads();
    let keys = Vec::from_iter((0..400).map(|key| key.to_string()));
    join_all(keys.iter().map(|key| run(&tenants, key))).await;
    let (reads, calls) = (reads() - before, server.script_calls());
    println!("{calls} calls in {reads} reads");
    assert!(calls >= 400 && reads < calls / 4);
    let clients: String = server.run(&["CLIENT", "LIST"]);
    assert_eq!(clients.matches("resp=3").count(), 1);
}

/// Or each of them would draw tokens whenever a slot fell free.
#[tokio::test]
async fn keys_that_wait_for_the_pool_make_no_calls() {
    let server = Server::start();
    let (tenants, fleet) = join_keyed(builder(server.url(), metered(1, 10))).await;
    tenants.pool().set_limit(1);
    let jobs = (0..300).map(|key| tenants.job().key(&key.to_string()).reserve().into_future());
    let (slot, ..) = soon(futures_util::future::select_all(jobs.map(Box::pin))).await;
    assert!(slot.is_ok() && fleet.status().keys < 30);
}

#[tokio::test]
async fn keys_that_wait_for_the_fleets_limit_make_no_calls() {
    let server = Server::start();
    let (tenants, _) = join_keyed(builder(server.url(), metered(1, 10)).limit(2)).await;
    let jobs = (0..300).map(|key| tenants.job().key(&key.to_string()).reserve().into_future());
    let mut jobs = futures_util::stream::FuturesUnordered::from_iter(jobs);
    let mut slot = None;
    for _ in 0..5 {
        slot = soon(futures_util::StreamExt::next(&mut jobs)).await;
    }
    // The quota is long, so the server still has each key that has drawn a token.
    let called = stored(&server).len();
    assert!(slot.unwrap().is_ok() && called < 30, "{called} keys");
}

/// A key's member leaves after each lone job, and a long quota keeps the key.
#[tokio::test]
async fn a_key_remembers_only_its_last_few_members() {
    let server = Server::start();
    for _ in 0..30 {
        let (tenants, fleet) = join_keyed(builder(server.url(), metered(1, 1000))).await;
        let slot = soon(tenants.job().key("acme").reserve()).await.unwrap();
        let report = Report::new(Outcome::Success).cost(TOKENS, 5);
        slot.finish(report).unwrap();
        soon(fleet.leave()).await;
    }
    let fields: Vec<String> = server.run(&["HKEYS", "permit-pool:{key:a:acme}"]);
    let former = fields.iter().filter(|field| field.starts_with("former:"));
    assert_eq!(former.count(), 16);
}
