use std::convert::Infallible;

use axum::http::{Request, Response};
use permit_pool::tower::HttpLayer;
use tower::{Layer, ServiceExt, service_fn};

use super::*;

#[tokio::test]
async fn one_round_trip_brings_a_slot_and_tokens_together_even_on_a_slow_link() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    proxy.delay_replies(millis(150));
    let (pool, _) = join(metered(proxy.url()).limit(4).rate(Quota::per_hour(1))).await;
    let before = server.script_calls();
    let calls = pool
        .job()
        .cost(TOKENS, 600)
        .spawn_limited(async { server.script_calls() - before });
    assert_eq!(soon(calls).await, Ok(1));
}

#[tokio::test]
async fn true_costs_and_what_remains_reach_every_member() {
    let server = Server::start();
    let builder = metered(server.url()).lease(millis(1000));
    let ((pool, _), (other, watcher)) = (join(builder.clone()).await, join(builder).await);
    let success = || Report::new(Outcome::Success);
    for (estimate, report, left) in [
        (600, success().cost(TOKENS, 200), 800),
        (100, success().cost(TOKENS, 300), 500),
        (100, success().remaining(TOKENS, 1_000_000), 400),
        (100, success().remaining(TOKENS, 50), 50),
        (10, success().cost(TOKENS, 1050), -1000),
    ] {
        soon(pool.job().cost(TOKENS, estimate).reserve())
            .await
            .unwrap()
            .finish(report)
            .unwrap();
        until(&format!("{left} are left"), || {
            watcher.available(TOKENS) == Some(left)
        })
        .await;
    }
    let job = other
        .job()
        .queue_timeout(millis(300))
        .spawn_limited(async {});
    assert_eq!(job.await, Err(PoolError::QueueTimeout));
}

#[tokio::test]
async fn a_delay_holds_back_a_member_that_has_an_allowance() {
    let server = Server::start();
    let builder = quiet(server.url()).limit(10);
    let ((pool, _), (other, fleet)) = (join(builder.clone()).await, join(builder).await);
    let (slot, _other) = (
        soon(pool.reserve()).await.unwrap(),
        soon(other.reserve()).await.unwrap(),
    );
    assert_eq!(fleet.status().allowance, 2);
    let reported = Instant::now();
    slot.finish(Report::new(Outcome::Overload).retry_after(millis(1000)))
        .unwrap();
    until("the other has heard", || fleet.status().allowance == 0).await;
    pool.pause_for(millis(1500));
    soon(other.spawn_limited(async {})).await.unwrap();
    assert!(reported.elapsed() >= millis(1500));
}

#[tokio::test]
async fn another_members_delay_counts_against_a_retrys_time_limit() {
    let server = Server::start();
    let builder = quiet(server.url()).limit(10);
    let ((pool, fleet), (other, _)) = (join(builder.clone()).await, join(builder).await);
    let retry = Retry::new(Backoff::exponential(millis(1))).time_limit(millis(60_000));
    let job = pool.retry(retry, || async {
        other.pause_for(millis(3_600_000));
        until("it has heard", || fleet.status().allowance == 0).await;
        Err::<(), _>("down")
    });
    assert_eq!(soon(job).await, Ok(Err("down")));
}

/// A keyed pool in a fleet that allows `tokens` a day.
async fn daily(
    server: &Server,
    tokens: u32,
    per_key: PerKey,
) -> (KeyedPool<u8, TokioClock>, Fleet) {
    let quota = Quota::new(tokens, Duration::from_secs(86_400)).burst(tokens);
    let (pool, fleet) = join(Fleet::builder("a", server.url()).rate(quota)).await;
    (pool.keyed(per_key), fleet)
}

#[tokio::test]
async fn a_keyed_map_pays_once_for_each_job() {
    let server = Server::start();
    let (pool, fleet) = daily(&server, 200, PerKey::new(2)).await;
    let results = soon(pool.map(0..100, |_| sleep(millis(2))).key_by(|_| 1)).await;
    assert_eq!(results, [Ok(()); 100]);
    expect_rate_tokens(&fleet, 100).await;
}

#[tokio::test]
async fn requests_that_a_full_key_refuses_cost_the_fleet_nothing() {
    let server = Server::start();
    let (pool, fleet) = daily(&server, 100, PerKey::new(1).max_queued(0)).await;
    let layer = HttpLayer::new(pool).job(|_: &Request<()>, job| job.key(&1));
    let hello = |_| async { Ok::<_, Infallible>(Response::new("hello".to_owned())) };
    let service = layer.layer(service_fn(hello));
    // The first body is never read, so its key stays full.
    let mut responses = Vec::new();
    for _ in 0..300 {
        let response = service.clone().oneshot(Request::new(()));
        responses.push(soon(response).await.unwrap());
        sleep(millis(1)).await;
    }
    let served = responses.iter().filter(|it| it.status() == 200);
    assert_eq!(served.count(), 1);
    expect_rate_tokens(&fleet, 99).await;
}

#[tokio::test]
async fn a_jobs_cost_on_a_rate_is_taken_from_the_fleets() {
    let server = Server::start();
    let (pool, fleet) = daily(&server, 100, PerKey::new(1)).await;
    let job = |cost| pool.job().key(&1).rate_cost(cost).spawn_limited(async {});
    for cost in [30, 0, 7] {
        soon(job(cost)).await.unwrap();
    }
    assert!(matches!(
        soon(job(101)).await,
        Err(PoolError::TooCostlyForRate {
            cost: 101,
            burst: 100,
            ..
        })
    ));
    expect_rate_tokens(&fleet, 63).await;
}

/// Waits until the tokens that were drawn ahead have gone back.
async fn expect_rate_tokens(fleet: &Fleet, left: i64) {
    let deadline = Instant::now() + millis(10_000);
    while fleet.available(None) != Some(left) && Instant::now() < deadline {
        sleep(millis(2)).await;
    }
    assert_eq!(fleet.available(None), Some(left));
}

#[tokio::test]
async fn tokens_whose_reply_is_lost_are_counted_once() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let (pool, fleet) =
        join(metered(proxy.url()).meter(TOKENS, Quota::per_second(1).burst(1000))).await;
    proxy.drop_next_reply();
    soon(pool.job().cost(TOKENS, 400).spawn_limited(async {}))
        .await
        .unwrap();
    assert!(
        (599..610).contains(&fleet.available(TOKENS).unwrap()),
        "{:?}",
        fleet.available(TOKENS)
    );
}

#[tokio::test]
async fn the_pools_own_limit_and_rate_still_hold() {
    let (server, gauge) = (Server::start(), Gauge::default());
    let pool = Pool::builder(3)
        .clock(TokioClock::new())
        .rate(Quota::per_hour(1).burst(20))
        .build();
    let (fleet, driver) = metered(server.url()).limit(10).join(&pool).await.unwrap();
    tokio::spawn(driver);
    let job = |_| {
        pool.job()
            .queue_timeout(millis(1500))
            .spawn_limited(gauge.run())
    };
    let results = join_all((0..25).map(job)).await;
    assert_eq!(
        (results.iter().flatten().count(), gauge.take_peak()),
        (20, 3)
    );
    assert!(
        fleet.available(TOKENS) >= Some(979),
        "{:?}",
        fleet.available(TOKENS)
    );
}

#[tokio::test]
async fn costs_go_to_the_right_meters_whether_the_pool_has_them_or_not() {
    let (server, quota) = (Server::start(), Quota::per_hour(1).burst(100));
    let [own, both, later] = ["own", "both", "later"].map(Meter::new);
    let pool = Pool::builder(5)
        .clock(TokioClock::new())
        .meter(own, quota)
        .meter(both, quota)
        .build();
    let (fleet, driver) = metered(server.url())
        .meter(both, quota)
        .join(&pool)
        .await
        .unwrap();
    tokio::spawn(driver);
    let job = || {
        pool.job()
            .cost(own, 10)
            .cost(both, 20)
            .cost(TOKENS, 30)
            .cost(later, 40)
    };
    assert!(matches!(
        job().reserve().await,
        Err(PoolError::UnknownMeter { .. })
    ));

    fleet.set_meter(later, quota).await.unwrap();
    soon(job().spawn_limited(async {})).await.unwrap();
    assert_eq!(
        [own, both].map(|meter| pool.meter_available(meter)),
        [Ok(90), Ok(80)]
    );
    let shared = [own, both, TOKENS, later].map(|meter| fleet.available(meter));
    assert_eq!(shared, [None, Some(80), Some(970), Some(60)]);
}

#[tokio::test]
async fn with_no_stated_burst_a_dear_job_starts_on_any_member_and_the_next_waits() {
    let (server, quota) = (Server::start(), Quota::per_minute(90_000));
    let builder = || Fleet::builder("a", server.url()).meter(TOKENS, quota.burst(1));
    let ((pool, fleet), (other, _)) = (join(builder()).await, join(builder()).await);
    let dear = |cost| other.job().cost(TOKENS, cost);
    let most = || match dear(u32::MAX).try_reserve() {
        Err(PoolError::TooCostly { burst, .. }) => burst,
        other => panic!("{other:?}"),
    };
    assert_eq!(most(), 1);
    fleet.set_meter(TOKENS, quota).await.unwrap();
    until("the other has heard", || most() == 90_000).await;

    let started = Instant::now();
    drop(soon(pool.job().cost(TOKENS, 1500).reserve()).await.unwrap());
    assert!(fleet.available(TOKENS) <= Some(-1499));
    drop(soon(dear(1500).reserve()).await.unwrap());
    // The bucket lends 25 ms ahead.
    assert!(started.elapsed() >= millis(975));

    let (_, _newcomer) = join(builder().overwrite()).await;
    until("the burst is stated again", || most() == 1).await;
}

#[tokio::test]
async fn a_true_cost_is_charged_in_full_beyond_the_cap_on_delays() {
    let daily = Quota::new(1000, millis(86_400_000)).burst(1000);
    let server = Server::start();
    let builder = Fleet::builder("a", server.url()).meter(TOKENS, daily);
    let (pool, fleet) = join(builder).await;
    let slot = soon(pool.reserve()).await.unwrap();
    slot.finish(Report::new(Outcome::Success).cost(TOKENS, 2500))
        .unwrap();
    until("all is owed", || fleet.available(TOKENS) == Some(-1500)).await;
}

#[tokio::test]
async fn a_window_gets_back_only_what_has_not_refilled() {
    // A token comes each 4.5 ms, with the slack.
    let (server, window) = (
        Server::start(),
        Quota::in_any_window(2250, millis(1000), 2000),
    );
    let builder = Fleet::builder("a", server.url()).meter(TOKENS, window);
    let (pool, fleet) = join(builder).await;
    let reserve = async |cost| soon(pool.job().cost(TOKENS, cost).reserve()).await.unwrap();
    let unused = Report::new(Outcome::Success).cost(TOKENS, 0);
    let mut slow = Vec::new();
    for _ in 0..10 {
        slow.push(reserve(100).await);
    }
    sleep(millis(500)).await;
    let (quick, before) = (reserve(1000).await, Instant::now());
    let refilled = || before.elapsed().as_millis() as i64 / 4;
    let left = fleet.available(TOKENS).unwrap();
    for slot in slow {
        slot.finish(unused).unwrap();
    }
    sleep(millis(100)).await;
    drop(reserve(1).await);
    assert!(fleet.available(TOKENS) <= Some(left + refilled() + 100));

    quick.finish(unused).unwrap();
    let is_back = || fleet.available(TOKENS) >= Some(left + refilled() + 400);
    until("most of a recent estimate is back", is_back).await;
}

#[tokio::test]
async fn a_refund_reaches_every_member_that_waits_without_polling() {
    let server = Server::start();
    let builder = metered(server.url()).lease(millis(600_000));
    let (spender, _) = join(builder.clone()).await;
    let slot = soon(spender.job().cost(TOKENS, 1000).reserve())
        .await
        .unwrap();
    let mut waiters = Vec::new();
    for _ in 0..3 {
        let (pool, _) = join(builder.clone()).await;
        waiters.push(tokio::spawn(
            pool.job().cost(TOKENS, 100).spawn_limited(async {}),
        ));
    }
    sleep(millis(600)).await;
    slot.finish(Report::new(Outcome::Success).cost(TOKENS, 700))
        .unwrap();
    for waiter in waiters {
        soon(waiter).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_job_that_gives_up_on_a_spent_quota_leaves_no_demand_behind() {
    let server = Server::start();
    let (pool, fleet) = join(metered(server.url()).lease(millis(600_000))).await;
    let job = || pool.job().cost(TOKENS, 1000).queue_timeout(millis(1000));
    soon(job().spawn_limited(async {})).await.unwrap();
    assert_eq!(
        job().spawn_limited(async {}).await,
        Err(PoolError::QueueTimeout)
    );
    until("the demand has gone", || fleet.status().held == 0).await;
}

#[tokio::test]
async fn a_layer_answers_a_spent_quota_with_429_and_the_true_wait() {
    for has_keys in [false, true] {
        let server = Server::start();
        let (pool, _) = join(Fleet::builder("a", server.url()).rate(Quota::per_hour(1))).await;
        let _keys = has_keys.then(|| pool.clone().keyed::<u8>(PerKey::new(1)));
        soon(pool.spawn_limited(async {})).await.unwrap();
        let layer = HttpLayer::new(pool).job(|_: &Request<()>, job| job.queue_timeout(millis(50)));
        let hello = |_| async { Ok::<_, Infallible>(Response::new("hello".to_owned())) };
        let response = layer.layer(service_fn(hello)).oneshot(Request::new(()));
        let response = soon(response).await.unwrap();
        let wait = response.headers()["retry-after"].to_str().unwrap();
        assert_eq!(response.status(), 429);
        assert!((3570..=3600).contains(&wait.parse().unwrap()), "{wait}");
    }
}

#[tokio::test]
async fn ready_in_counts_the_fleets_quota_and_its_delay() {
    let server = Server::start();
    let (pool, _) = join(quiet(server.url()).rate(Quota::per_hour(1))).await;
    let is_about = |wait: Duration| {
        let ready_in = pool.ready_in().unwrap();
        wait - millis(60_000) < ready_in && ready_in <= wait
    };
    assert_eq!(pool.ready_in(), Some(Duration::ZERO));
    soon(pool.spawn_limited(async {})).await.unwrap();
    assert!(is_about(HOUR), "{:?}", pool.ready_in());
    pool.pause_for(2 * HOUR);
    assert!(is_about(2 * HOUR), "{:?}", pool.ready_in());
}

#[tokio::test]
async fn a_rate_that_states_no_burst_takes_a_cost_up_to_its_periods_tokens() {
    let server = Server::start();
    let (pool, fleet) = join(quiet(server.url()).rate(Quota::per_hour(10))).await;
    let job = |cost| pool.job().rate_cost(cost).spawn_limited(async {});
    assert!(matches!(
        soon(job(11)).await,
        Err(PoolError::TooCostlyForRate { burst: 10, .. })
    ));
    assert_eq!(soon(job(10)).await, Ok(()));
    assert_eq!(fleet.available(None), Some(-9));
}
