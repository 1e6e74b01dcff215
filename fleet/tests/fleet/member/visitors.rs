//! What outlasts an empty fleet.

use super::*;

async fn visit(builder: FleetBuilder) -> (Option<usize>, Option<i64>) {
    let (_pool, fleet) = join(builder).await;
    let seen = (fleet.status().limit, fleet.available(TOKENS));
    soon(fleet.leave()).await;
    seen
}

fn visitors(server: &Server) -> [FleetBuilder; 3] {
    let other = || Fleet::builder("a", server.url());
    let with = |quota| other().meter(TOKENS, quota);
    [
        other().limit(1),
        with(Quota::per_second(1000)),
        with(Quota::per_second(1000).burst(5000)),
    ]
}

#[tokio::test]
async fn no_visitor_erases_what_was_spent() {
    for spent in [1000, 10] {
        let server = Server::start();
        let (pool, fleet) = join(metered(server.url())).await;
        drop(
            soon(pool.job().cost(TOKENS, spent).reserve())
                .await
                .unwrap(),
        );
        soon(fleet.leave()).await;
        for visitor in visitors(&server) {
            visit(visitor).await;
            sleep(millis(50)).await;
            assert_eq!(
                visit(metered(server.url())).await.1,
                Some(1000 - i64::from(spent))
            );
        }
    }
}

#[tokio::test]
async fn a_live_change_holds_for_the_old_settings_until_they_are_overwritten() {
    let server = Server::start();
    let old = Fleet::builder("a", server.url()).limit(10);
    let (_pool, fleet) = join(old.clone()).await;
    fleet.set_limit(3).await.unwrap();
    soon(fleet.leave()).await;
    assert!(server.run::<u64>(&["TTL", "permit-pool:{fleet:a}"]) > 29 * 86_400);
    assert_eq!(visit(old.clone()).await.0, Some(3));

    assert_eq!(visit(old.clone().limit(1)).await.0, Some(1));
    assert_eq!(visit(old.clone()).await.0, Some(3));

    assert_eq!(visit(old.clone().overwrite()).await.0, Some(10));
    assert_eq!(server.run::<u32>(&["DBSIZE"]), 0);
}
