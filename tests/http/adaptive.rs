//! What a server's own replies teach its adaptive limit.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use http::{Request, Response};
use permit_pool::{Adaptive, Pool, Stats, clock::TokioClock, tower::HttpLayer};
use tower::{Layer, ServiceExt, service_fn};

/// From a limit of 32, 64 clients make 50 requests each. `reply` gives the nth request's status, and
/// the milliseconds that it takes.
async fn serve(rule: Adaptive, reply: impl Fn(u32) -> (u16, u64) + Copy) -> Stats {
    let builder = Pool::builder(32).clock(TokioClock::new());
    let pool = builder.adaptive(rule).build().shared();
    let app = service_fn(async |request: Request<u32>| {
        let (status, millis) = reply(*request.body());
        tokio::time::sleep(Duration::from_millis(millis)).await;
        let response = Response::builder().status(status).body(String::new());
        Ok::<_, Infallible>(response.unwrap())
    });
    let service = HttpLayer::new(pool.clone()).layer(app);
    let client = async |first| {
        for n in (first..64 * 50).step_by(64) {
            service.clone().oneshot(Request::new(n)).await.unwrap();
        }
    };
    join_all((0..64).map(client)).await;
    pool.stats()
}

#[tokio::test(start_paused = true)]
async fn the_apps_own_429_does_not_cut_the_limit_and_its_503_does() {
    let one_in_ten = |status| move |n| (if n % 10 == 0 { status } else { 200 }, 10);
    let stats = serve(Adaptive::aimd(2..=64), one_in_ten(429)).await;
    assert_eq!((stats.limit, stats.completed), (64, 3_200));
    assert_eq!((stats.failed, stats.overloaded), (0, 0));

    let stats = serve(Adaptive::aimd(2..=64), one_in_ten(503)).await;
    assert_eq!(stats.overloaded, 320);
    assert!(stats.limit < 32, "{stats:?}");
}

/// As successes, they would raise the limit, and pass for the latency of an idle server.
#[tokio::test(start_paused = true)]
async fn a_flood_of_bad_requests_teaches_nothing() {
    for rule in [Adaptive::aimd(2..=64), Adaptive::gradient(2..=64)] {
        let stats = serve(rule, |_| (401, 1)).await;
        assert_eq!((stats.limit, stats.error_rate), (32, 0.0));
    }
}
