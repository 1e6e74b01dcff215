//! What programs written against the release in `.ci/baseline` rely on, and cargo-semver-checks
//! cannot see: that the futures can be spawned. To compile is to pass.

use permit_pool::{PerKey, Quota};
use permit_pool_fleet::{Admin, Fleet, FleetRateLimiter};

use crate::support::{TOKENS, Tenants, pool};

fn _every_future_is_send(fleet: Fleet, limiter: FleetRateLimiter, admin: Admin, quota: Quota) {
    fn send(_: impl Future + Send) {}
    send(Fleet::builder("", "").join(&pool()));
    let tenants: Tenants = pool().keyed(PerKey::new(1));
    send(Fleet::builder("", "").join_keyed(&tenants));
    send(fleet.set_limit(1));
    send(fleet.set_rate(quota));
    send(fleet.set_meter(TOKENS, quota));
    send(fleet.lease_lost());
    send(fleet.leave());
    send(FleetRateLimiter::new("", "", quota));
    send(limiter.try_acquire("", 1));
    send(admin.read());
    send(admin.set_limit(1));
    send(admin.set_rate(quota));
    send(admin.set_meter(TOKENS, quota));
    send(admin.end_delay());
}

fn _every_new_type_can_be_shared() {
    use permit_pool_fleet::{BucketSnapshot, FleetCollector, MemberSnapshot, Snapshot};
    fn shared<T: Clone + Send + Sync + Unpin>() {}
    shared::<(
        Admin,
        FleetCollector,
        Snapshot,
        BucketSnapshot,
        MemberSnapshot,
    )>();
}
