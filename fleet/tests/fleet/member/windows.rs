//! Fixed windows. The simulation checks that no token is used outside its own.

use permit_pool::SharedPool;

use super::*;

fn hourly(server: &Server) -> FleetBuilder {
    Fleet::builder("a", server.url()).meter(TOKENS, Quota::fixed_window(1000, HOUR))
}

fn success() -> Report {
    Report::new(Outcome::Success)
}

async fn run(pool: &SharedPool<TokioClock>, estimate: u32, report: Report) {
    let slot = soon(pool.job().cost(TOKENS, estimate).reserve()).await;
    slot.unwrap().finish(report).unwrap();
}

/// Waits until the server has `tokens`, and returns the minutes to its reset, rounded up.
async fn expect(server: &Server, tokens: i64) -> u64 {
    let admin = Admin::new("a", server.url()).unwrap();
    let deadline = Instant::now() + millis(10_000);
    loop {
        let bucket = admin.read().await.unwrap().buckets.remove(0);
        if bucket.available == tokens {
            return bucket.resets_in.unwrap().as_secs().div_ceil(60);
        }
        assert!(Instant::now() < deadline, "not {tokens}: {bucket:?}");
        sleep(millis(5)).await;
    }
}

#[tokio::test]
async fn members_share_a_rate_that_comes_all_at_once() {
    let server = Server::start();
    let builder = Fleet::builder("a", server.url()).rate(Quota::fixed_window(10, millis(1500)));
    let ((a, _), (b, _)) = (join(builder.clone()).await, join(builder).await);
    let began = Instant::now();
    let job = async |_| began.elapsed().as_millis() / 1500;
    let (a, b) = soon(async { tokio::join!(a.map(0..10, job), b.map(0..10, job)) }).await;
    let mut windows = Vec::from_iter(a.into_iter().chain(b).flatten());
    windows.sort();
    assert_eq!(windows, [[0; 10], [1; 10]].concat());
}

#[tokio::test]
async fn a_report_moves_the_reset_for_a_member_that_waits() {
    let server = Server::start();
    let builder = hourly(&server).lease(millis(600_000));
    let ((pool, _), (other, _)) = (join(builder.clone()).await, join(builder).await);
    run(
        &pool,
        1,
        success()
            .remaining(TOKENS, 10)
            .resets_in(TOKENS, HOUR * 3 / 4),
    )
    .await;
    assert_eq!(expect(&server, 10).await, 45);

    let slot = soon(pool.job().cost(TOKENS, 10).reserve()).await.unwrap();
    let waiting = tokio::spawn(
        other
            .job()
            .cost(TOKENS, 600)
            .spawn_limited(async { Instant::now() }),
    );
    sleep(millis(300)).await;
    let reported = Instant::now();
    slot.finish(success().resets_in(TOKENS, millis(500)))
        .unwrap();
    assert!(soon(waiting).await.unwrap().unwrap() >= reported + millis(500));
    assert_eq!(expect(&server, 400).await, 60);
}

#[tokio::test]
async fn a_debt_carries_over_and_a_refund_or_a_late_reading_does_not() {
    let server = Server::start();
    let (pool, _) = join(hourly(&server)).await;
    run(&pool, 500, success().cost(TOKENS, 100)).await;
    expect(&server, 900).await;

    let slow = soon(pool.job().cost(TOKENS, 300).reserve()).await.unwrap();
    run(
        &pool,
        1,
        success().cost(TOKENS, 850).resets_in(TOKENS, millis(100)),
    )
    .await;
    assert_eq!(expect(&server, 750).await, 60);
    run(&pool, 50, success()).await;
    slow.finish(
        success()
            .cost(TOKENS, 0)
            .remaining(TOKENS, 0)
            .resets_in(TOKENS, millis(1000)),
    )
    .unwrap();
    run(&pool, 1, success().cost(TOKENS, 100)).await;
    assert_eq!(expect(&server, 600).await, 60);
}

#[tokio::test]
async fn a_reading_of_the_enforcers_next_window_starts_one_less_the_jobs_that_run() {
    let server = Server::start();
    let (pool, _) = join(hourly(&server)).await;
    run(&pool, 900, success().resets_in(TOKENS, millis(60_000))).await;
    run(&pool, 1, success().cost(TOKENS, 10)).await;
    assert_eq!(expect(&server, 90).await, 1);

    let _running = soon(pool.job().cost(TOKENS, 10).reserve()).await.unwrap();
    run(
        &pool,
        10,
        success().remaining(TOKENS, 800).resets_in(TOKENS, HOUR),
    )
    .await;
    assert_eq!(expect(&server, 790).await, 60);
}

#[tokio::test]
async fn a_window_is_another_setting_than_a_bucket_and_is_stored_in_the_second_format() {
    let server = Server::start();
    let format = || server.run::<u8>(&["HGET", "permit-pool:{fleet:a}", "format"]);
    let bucket = Fleet::builder("a", server.url()).meter(TOKENS, Quota::per_hour(1000).burst(1000));
    let (pool, fleet) = join(bucket).await;
    let error = hourly(&server)
        .join(&self::pool())
        .await
        .unwrap_err()
        .to_string();
    assert!(error.contains("1000 in a fixed window of 3600s"), "{error}");
    run(&pool, 400, success()).await;
    assert_eq!(format(), 1);

    fleet
        .set_meter(TOKENS, Quota::fixed_window(100, HOUR))
        .await
        .unwrap();
    run(&pool, 100, success()).await;
    assert_eq!((expect(&server, 0).await, format()), (60, 2));
}

#[tokio::test]
async fn a_new_limit_holds_in_the_window_that_is_open_and_forgets_no_spending() {
    let server = Server::start();
    let (pool, fleet) = join(hourly(&server)).await;
    let set = |limit| fleet.set_meter(TOKENS, Quota::fixed_window(limit, HOUR));
    run(&pool, 1000, success()).await;
    let waiting = tokio::spawn(pool.job().cost(TOKENS, 200).spawn_limited(async {}));
    set(2000).await.unwrap();
    soon(waiting).await.unwrap().unwrap();
    for (limit, left) in [(1500, 300), (100, 0), (200, 0), (3000, 1800)] {
        set(limit).await.unwrap();
        assert_eq!(expect(&server, left).await, 60);
    }
}

#[tokio::test]
async fn a_refund_that_covers_one_job_of_several_calls_their_member_in() {
    let server = Server::start();
    let builder = || quiet(server.url()).meter(TOKENS, Quota::fixed_window(1000, HOUR));
    let ((spender, _), (pool, _)) = (join(builder()).await, join(builder()).await);
    let slot = spender.job().cost(TOKENS, 1000).reserve();
    let slot = soon(slot).await.unwrap();
    let job = || tokio::spawn(pool.job().cost(TOKENS, 100).spawn_limited(async {}));
    let [first, _, _] = [(); 3].map(|()| job());
    sleep(millis(100)).await;
    // Any call does, to tell the server of all three.
    pool.end_delay();
    sleep(millis(100)).await;

    slot.finish(Report::new(Outcome::Success).cost(TOKENS, 900))
        .unwrap();
    soon(first).await.unwrap().unwrap();
    assert_eq!(pool.stats().queued, 2);
}
