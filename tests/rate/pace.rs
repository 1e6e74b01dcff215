//! Streams that are paced by each item's cost.

use std::{pin::pin, sync::Arc};

use futures_util::{Stream, StreamExt, stream};
use permit_pool::{Quota, RateLimiter};

use crate::support::{Sim, Task, ms, now};

/// When each item comes, in milliseconds. An item is its own cost.
fn times<const N: usize>(quota: Quota, costs: [usize; N]) -> Vec<u64> {
    let sim = Sim::default();
    let limiter = RateLimiter::new(quota, sim.clock());
    let paced = limiter.pace(stream::iter(costs), |&cost| cost);
    let (items, times): (Vec<_>, _) = sim.run(paced.map(|item| (item, sim.millis())).unzip());
    assert_eq!(items, costs);
    times
}

#[test]
fn each_item_waits_for_its_own_cost() {
    let quota = Quota::per_second(1_000);
    assert_eq!(times(quota, [500, 100, 0, 1]), [0, 500, 500, 600]);
    assert_eq!(
        times(quota.burst(500), [500, 100, 0, 1]),
        [0, 100, 100, 101]
    );
}

#[test]
fn an_item_above_the_burst_is_paid_for_in_parts() {
    let quota = Quota::per_second(1_000);
    assert_eq!(times(quota, [2_500, 1]), [2_000, 2_500]);
    assert_eq!(times(quota.burst(100), [2_500, 1]), [2_400, 2_401]);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_cost_beyond_32_bits_is_paid_in_full() {
    let quota = Quota::per_second(1 << 31).burst(1 << 31);
    assert_eq!(times(quota, [1 << 33]), [3_000]);
}

#[test]
fn an_item_outlasts_a_dropped_call_and_a_quota_that_shrinks() {
    let sim = Sim::default();
    let quota = Quota::per_second(1_000).starting_empty();
    let limiter = RateLimiter::new(quota.burst(800), sim.clock());
    let mut paced = pin!(limiter.pace(stream::iter([800]), |&cost| cost));
    drop(Task::waiting(paced.next()));
    assert_eq!(paced.size_hint(), (1, Some(1)));
    limiter.set_quota(quota.burst(10));
    assert_eq!((sim.run(paced.next()), sim.millis()), (Some(800), 800));
    assert_eq!(now(paced.next()), None);
}

#[test]
fn owned_streams_share_a_quota_and_one_that_is_dropped_leaves_the_line() {
    fn body<S: Stream + Send + 'static>(stream: S) -> S {
        stream
    }
    let sim = Sim::default();
    let limiter = Arc::new(RateLimiter::new(Quota::new(10, ms(10)), sim.clock()));
    let upload = || body(limiter.clone().pace_owned(stream::iter([10; 3]), |&n| n));
    drop(Task::waiting(upload().count()));
    let both = stream::select(upload(), upload()).map(|_| sim.millis());
    assert_eq!(sim.run(both.collect::<Vec<_>>()), [10, 20, 30, 40, 50, 60]);
    assert_eq!(Arc::strong_count(&limiter), 1);
}
