use std::future::pending;

use axum::{Router, body::Body, extract::Request, routing::get};
use permit_pool::tower::HttpLayer;
use tower::ServiceExt;

use super::*;

async fn until_up(fleet: &Fleet) {
    until("the link is up", || {
        matches!(fleet.status().link, LinkState::Up { .. })
    })
    .await;
}

#[tokio::test]
async fn one_option_cancels_every_running_job_and_no_queued_one() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let builder = Fleet::builder("a", proxy.url())
        .limit(4)
        .lease(millis(1500));
    let (pool, fleet) = join(builder.cancel_on_lease_lost()).await;
    // Renewals cancel nothing.
    soon(pool.spawn_limited(sleep(millis(1600)))).await.unwrap();

    let retry = Retry::new(Backoff::exponential(millis(1)));
    let running = async {
        tokio::join!(
            pool.spawn_limited(pending::<()>()),
            pool.retry(retry, pending::<Result<(), ()>>),
            pool.map(0..2, |_| pending::<()>()),
        )
    };
    let cutting = async {
        until("all run", || fleet.status().running == 4).await;
        proxy.drop_everything(true);
        (tokio::spawn(pool.spawn_limited(async {})),)
    };
    let (results, (queued,)) = soon(async { tokio::join!(running, cutting) }).await;
    const CANCELLED: PoolError = PoolError::Cancelled;
    assert_eq!(
        results,
        (Err(CANCELLED), Err(CANCELLED), vec![Err(CANCELLED); 2])
    );
    let (status, stats) = (fleet.status(), pool.stats());
    assert_eq!((status.running, status.leases_lost), (0, 1));
    assert_eq!((stats.cancelled, stats.overloaded), (4, 0));

    proxy.drop_everything(false);
    soon(queued).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_handler_that_is_cancelled_does_not_pass_for_one_that_never_ran() {
    let mut server = Server::start();
    let builder = Fleet::builder("a", server.url()).lease(millis(1000));
    let (pool, fleet) = join(builder.cancel_on_lease_lost()).await;
    let app = Router::new().route("/", get(pending::<()>));
    let app = app.layer(HttpLayer::new(pool));
    let response = tokio::spawn(app.oneshot(Request::new(Body::empty())));
    until("it runs", || fleet.status().running == 1).await;
    server.stop();
    let response = soon(response).await.unwrap().unwrap();
    assert_eq!(response.status(), 500);
    assert_eq!(response.headers().get("retry-after"), None);
}

#[tokio::test]
async fn cancelling_spares_the_jobs_of_a_fallback() {
    let mut server = Server::start();
    let builder = Fleet::builder("a", server.url())
        .limit(10)
        .lease(millis(1000));
    let (pool, fleet) = join(builder.fallback(2, None).cancel_on_lease_lost()).await;
    server.stop();
    soon(fleet.lease_lost()).await;
    assert!(fleet.status().is_on_fallback);
    let job = || pool.job().cancel_on(fleet.lease_lost());
    assert_eq!(soon(job().spawn_limited(sleep(millis(20)))).await, Ok(()));

    // One that outlasts the outage is cancelled with the next lease.
    let long = tokio::spawn(job().spawn_limited(pending::<()>()));
    server.restart();
    until_up(&fleet).await;
    assert!(!long.is_finished() && !fleet.status().is_on_fallback);
    server.stop();
    assert_eq!(soon(long).await.unwrap(), Err(PoolError::Cancelled));
}

#[tokio::test]
async fn with_a_fallback_a_member_joins_once_the_server_is_there() {
    let mut server = Server::start();
    server.stop();
    let (pool, fleet) = join(metered(server.url()).limit(10).fallback(2, None)).await;
    let job = pool.job().cost(TOKENS, 100).cancel_on(fleet.lease_lost());
    assert_eq!(soon(job.spawn_limited(sleep(millis(20)))).await, Ok(()));
    server.restart();
    until_up(&fleet).await;
    let status = fleet.status();
    assert_eq!(
        (status.members, status.leases_lost, fleet.available(TOKENS)),
        (1, 0, Some(900))
    );
}

#[tokio::test]
async fn what_a_fallback_spends_empties_a_bucket_at_most_however_long_the_outage() {
    let case = async |outlasts_lease: bool, cost, left| {
        let server = Server::start();
        let proxy = Proxy::new(&server);
        let lease = millis(if outlasts_lease { 600 } else { 600_000 });
        let (pool, fleet) = join(metered(proxy.url()).lease(lease).fallback(2, None)).await;
        let mut dead = Server::start();
        dead.stop();
        proxy.redirect(&dead);
        proxy.cut();
        for _ in 0..3 {
            let slot = soon(pool.job().cost(TOKENS, 50).reserve()).await.unwrap();
            slot.finish(Report::new(Outcome::Success).cost(TOKENS, cost))
                .unwrap();
        }
        sleep(millis(800)).await;
        proxy.redirect(&server);
        until_up(&fleet).await;
        assert_eq!(fleet.available(TOKENS), Some(left));
    };
    join_all([
        case(false, 100, 700),
        case(true, 100, 700),
        case(false, 900, 0),
        case(true, 900, 0),
    ])
    .await;
}

#[tokio::test]
async fn a_true_cost_outlasts_a_lost_lease() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let (pool, fleet) = join(metered(proxy.url()).lease(millis(1000))).await;
    let slot = soon(pool.reserve()).await.unwrap();
    proxy.drop_everything(true);
    soon(fleet.lease_lost()).await;
    slot.finish(Report::new(Outcome::Success).cost(TOKENS, 1200))
        .unwrap();
    sleep(millis(200)).await;
    proxy.drop_everything(false);
    until_up(&fleet).await;
    assert_eq!(fleet.available(TOKENS), Some(-200));
}

#[tokio::test]
async fn a_true_cost_is_charged_once_though_its_reply_and_then_the_lease_are_lost() {
    let server = Server::start();
    let proxy = Proxy::new(&server);
    let (pool, fleet) = join(metered(proxy.url()).lease(millis(1000))).await;
    let (_other_pool, other) = join(metered(server.url()).lease(millis(1000))).await;
    let slot = soon(pool.reserve()).await.unwrap();
    let mut dead = Server::start();
    dead.stop();
    proxy.redirect(&dead);
    proxy.drop_next_reply();
    slot.finish(Report::new(Outcome::Success).cost(TOKENS, 300))
        .unwrap();
    until("it is forgotten", || other.status().members == 1).await;
    proxy.redirect(&server);
    until_up(&fleet).await;
    assert_eq!(fleet.available(TOKENS), Some(700));
}

#[tokio::test]
async fn a_policy_that_can_evict_is_noticed_and_a_full_server_stops_no_member() {
    let server = Server::start();
    let set = |name, value| server.run::<()>(&["CONFIG", "SET", name, value]);
    let policy = async || join(quiet(server.url())).await.1.status().eviction_policy;
    set("maxmemory-policy", "volatile-lru");
    assert_eq!(policy().await, None);
    set("maxmemory", "1gb");
    assert_eq!(policy().await.as_deref(), Some("volatile-lru"));
    set("maxmemory-policy", "noeviction");
    assert_eq!(policy().await, None);

    let (pool, _) = join(quiet(server.url())).await;
    set("maxmemory", "1");
    soon(pool.spawn_limited(async {})).await.unwrap();
}
