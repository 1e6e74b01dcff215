use super::*;

#[tokio::test]
async fn loose_jobs_maps_and_retries_all_fill_the_fleets_limit_and_no_more() {
    let (server, gauge) = (Server::start(), Gauge::default());
    let (pool, fleet) = join(Fleet::builder("a", server.url()).limit(5)).await;
    soon(join_all((0..50).map(|_| pool.spawn_limited(gauge.run())))).await;
    assert_eq!(gauge.take_peak(), 5);
    until("an idle member holds nothing", || fleet.status().held == 0).await;

    assert_eq!(soon(pool.map(0..50, |_| gauge.run())).await, [Ok(()); 50]);
    assert_eq!(gauge.take_peak(), 5);

    let retry = Retry::new(Backoff::exponential(millis(1))).attempts(3);
    let failing = || async {
        gauge.run().await;
        Err::<(), ()>(())
    };
    soon(join_all((0..20).map(|_| pool.retry(retry, failing)))).await;
    assert_eq!((gauge.take_peak(), fleet.status().running), (5, 0));
}

#[tokio::test]
async fn an_idle_members_first_job_takes_one_round_trip_and_later_ones_none() {
    let server = Server::start();
    let (pool, _) = join(quiet(server.url()).limit(64)).await;
    let before = server.script_calls();
    for _ in 0..1000 {
        soon(pool.spawn_limited(tokio::task::yield_now()))
            .await
            .unwrap();
    }
    assert_eq!(server.script_calls() - before, 1);
}

#[tokio::test]
async fn a_job_that_waits_for_the_fleet_is_queued_and_priorities_hold() {
    let server = Server::start();
    let builder = quiet(server.url()).limit(1);
    let ((holder, _), (pool, _)) = (join(builder.clone()).await, join(builder).await);
    let slot = soon(holder.reserve()).await.unwrap();
    let order = &AtomicU32::new(0);
    let job = |priority| {
        pool.job()
            .priority(priority)
            .spawn_limited(async { order.fetch_add(1, Relaxed) })
    };
    let release = async {
        sleep(millis(200)).await;
        assert_eq!((pool.stats().running, pool.stats().queued), (0, 2));
        drop(slot);
    };
    let (low, high, ()) =
        soon(async { tokio::join!(biased; job(Priority::Low), job(Priority::High), release) })
            .await;
    assert_eq!((low, high), (Ok(1), Ok(0)));
}

#[tokio::test]
async fn only_a_job_above_the_whole_limit_or_burst_is_refused() {
    let server = Server::start();
    let (pool, fleet) = join(metered(server.url()).limit(4)).await;
    let job = |weight, cost| {
        pool.job()
            .weight(weight)
            .cost(TOKENS, cost)
            .spawn_limited(async {})
    };
    assert!(matches!(
        soon(job(5, 1)).await,
        Err(PoolError::TooHeavy {
            weight: 5,
            limit: 4,
            ..
        })
    ));
    assert!(matches!(
        soon(job(1, 1001)).await,
        Err(PoolError::TooCostly {
            cost: 1001,
            burst: 1000,
            ..
        })
    ));
    assert_eq!(soon(job(4, 1000)).await, Ok(()));

    let queued = tokio::spawn(job(1, 800));
    sleep(millis(100)).await;
    fleet
        .set_meter(TOKENS, Quota::per_hour(1).burst(500))
        .await
        .unwrap();
    assert!(matches!(
        soon(queued).await.unwrap(),
        Err(PoolError::TooCostly { burst: 500, .. })
    ));
}

#[tokio::test]
async fn a_keyed_pool_keeps_to_its_keys_and_to_the_fleet() {
    let (server, all, frail) = (Server::start(), &Gauge::default(), &Gauge::default());
    let pool = Pool::builder(50).clock(TokioClock::new()).build();
    let hosts: KeyedPool<u32, _> = pool.keyed(PerKey::new(2));
    let builder = Fleet::builder("a", server.url()).limit(5);
    let (fleet, driver) = builder.join(hosts.pool()).await.unwrap();
    tokio::spawn(driver);
    let fetch = |input: u32| async move {
        match input % 4 {
            0 => drop(tokio::join!(all.run(), frail.run())),
            _ => all.run().await,
        }
    };
    let results = soon(hosts.map(0..80, fetch).key_by(|input| input % 4)).await;
    assert_eq!(results, [Ok(()); 80]);
    assert_eq!((all.take_peak(), fleet.status().running), (5, 0));
    assert!(frail.take_peak() <= 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_wake_up_is_lost_among_threads_priorities_and_jobs_that_give_up() {
    let server = Server::start();
    let (pool, fleet) = join(quiet(server.url()).limit(3)).await;
    let caller = |seed| {
        let (pool, mut random) = (pool.clone(), fastrand::Rng::with_seed(seed));
        tokio::spawn(async move {
            for _ in 0..500 {
                let priority = [Priority::High, Priority::Normal, Priority::Low][random.usize(..3)];
                let job = pool.job().priority(priority).weight(random.u32(1..=3));
                match random.u8(..4) {
                    0 => {
                        _ = job
                            .cancel_on(tokio::task::yield_now())
                            .spawn_limited(async {})
                            .await
                    }
                    _ => job.spawn_limited(tokio::task::yield_now()).await.unwrap(),
                }
            }
        })
    };
    soon(futures_util::future::try_join_all((0..16).map(caller)))
        .await
        .unwrap();
    assert_eq!(fleet.status().running, 0);
}
