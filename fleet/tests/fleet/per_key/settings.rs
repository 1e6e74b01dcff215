use super::*;

#[tokio::test]
async fn a_keys_own_settings_count_before_a_jobs_and_those_before_the_default() {
    let server = Server::start();
    let builder = quiet(server.url(), PerKey::new(1));
    let ((a, _), (b, _)) = (
        join_keyed(builder.clone()).await,
        join_keyed(builder.clone()).await,
    );
    let (c, third) = join_keyed(builder).await;
    let pro = || a.job().key("acme").key_settings(PerKey::new(3)).reserve();
    let first = soon(pro()).await.unwrap();
    let mut slots = vec![soon(b.job().key("acme").reserve()).await.unwrap()];
    slots.push(soon(pro()).await.unwrap());
    assert_waits(pro()).await;

    c.set_key("acme".to_owned(), PerKey::new(5));
    slots.push(soon(c.job().key("acme").reserve()).await.unwrap());
    slots.push(soon(pro()).await.unwrap());
    assert_waits(c.job().key("acme").reserve()).await;

    // Once `c` has no settings of its own, the job's count again.
    c.reset_key("acme");
    drop(slots.remove(2));
    drop(first);
    until("it has left the key", || third.status().keys == 0).await;
    assert_waits(c.job().key("acme").reserve()).await;
    assert_waits(pro()).await;
}

#[tokio::test]
async fn among_equals_the_latest_settings_count_while_their_member_uses_the_key() {
    let server = Server::start();
    let (a, _) = join_keyed(builder(server.url(), PerKey::new(4))).await;
    let (b, second) = join_keyed(builder(server.url(), PerKey::new(2))).await;
    let _first = soon(a.job().key("acme").reserve()).await.unwrap();
    let slot = soon(b.job().key("acme").reserve()).await.unwrap();
    assert_waits(a.job().key("acme").reserve()).await;
    drop(slot);
    soon(second.leave()).await;
    let three = (0..3).map(|_| a.job().key("acme").reserve().into_future());
    assert!(soon(join_all(three)).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn an_upgrade_takes_effect_at_once_and_a_downgrade_forgives_nothing() {
    let server = Server::start();
    let builder = builder(server.url(), metered(1, 10));
    let mut members = Vec::new();
    for _ in 0..3 {
        members.push(join_keyed(builder.clone()).await.0);
    }
    let [a, b, c] = &members[..] else { panic!() };
    soon(spend(a, "acme", 10)).await.unwrap();
    a.set_key("acme".to_owned(), metered(1, 100));
    soon(spend(a, "acme", 60)).await.unwrap();
    b.set_key("acme".to_owned(), metered(1, 10));
    assert_waits(spend(b, "acme", 1)).await;
    c.set_key("acme".to_owned(), metered(1, 100));
    assert_waits(spend(c, "acme", 31)).await;
    soon(spend(c, "acme", 30)).await.unwrap();
}

#[tokio::test]
async fn settings_that_no_fleet_can_hold_are_refused() {
    let server = Server::start();
    let slow = PerKey::new(1).rate(Quota::new(1, 24 * HOUR).burst(100_000));
    let tenants: Tenants = crate::support::pool().keyed(PerKey::new(1));
    let error = builder(server.url(), slow).join_keyed(&tenants).await;
    assert!(error.unwrap_err().to_string().contains("years"));
    let error = builder(server.url(), PerKey::new(1)).join(tenants.pool());
    let error = error.await.unwrap_err().to_string();
    assert_eq!(error, "`per_key` needs `join_keyed`, in place of `join`");

    let (tenants, _) = join_keyed(builder(server.url(), PerKey::new(1))).await;
    let job = tenants.job().key("acme").key_settings(slow).reserve();
    let error = soon(job).await.unwrap_err();
    assert!(matches!(
        error,
        PoolError::TooCostlyForRate { burst: 0, .. }
    ));
}
