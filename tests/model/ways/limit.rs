//! What one limit allows, worked out apart from the crate.

use std::time::Duration;

use permit_pool::{Adaptive, KeyStats, Meter, PerKey, Quota};

use crate::support::ms;

pub const METERS: [Meter; 2] = [Meter::new("first"), Meter::new("second")];
/// A waiter that is woken late may make good this much.
const CATCH_UP: i64 = 4_000_000;

/// The milliseconds for one token, and the burst.
pub type Rate = (u32, u32);

pub fn quota((millis, burst): Rate) -> Quota {
    Quota::new(1, ms(millis.into())).burst(burst)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub slots: u32,
    pub is_adaptive: bool,
    pub share: u16,
    /// The rate, and then each of `METERS`.
    pub quotas: [Option<Rate>; 3],
}

impl Settings {
    pub fn per_key(self) -> PerKey {
        let mut per_key = PerKey::new(self.slots as usize).share(self.share);
        if self.is_adaptive {
            per_key = per_key.adaptive(Adaptive::aimd(1..=self.slots as usize));
        }
        for (meter, rate) in METERS.into_iter().zip(&self.quotas[1..]) {
            per_key = rate.map_or(per_key, |rate| per_key.meter(meter, quota(rate)));
        }
        self.quotas[0].map_or(per_key, |rate| per_key.rate(quota(rate)))
    }
}

/// What a job asks of a limit.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub weight: u32,
    /// In the order of `Settings::quotas`.
    pub costs: [u32; 3],
}

/// It lacks between `least` and `most` nanoseconds of refill, by whether its waiters were late.
#[derive(Clone, Copy, Debug)]
struct Bucket {
    period: i64,
    burst: i64,
    least: i64,
    most: i64,
}

impl Bucket {
    fn full((millis, burst): Rate) -> Self {
        Self {
            period: i64::from(millis) * 1_000_000,
            burst: burst.into(),
            least: -CATCH_UP,
            most: 0,
        }
    }

    fn tokens(self, lack: i64) -> u32 {
        ((self.period * self.burst - lack.max(0)).max(0) / self.period) as u32
    }

    fn change(&mut self, change: impl Fn(i64) -> i64) {
        self.least = change(self.least).max(-CATCH_UP);
        self.most = change(self.most).max(0);
    }
}

#[derive(Debug)]
pub struct Limit {
    pub settings: Settings,
    buckets: [Option<Bucket>; 3],
    pub in_use: u32,
    pub delay: Duration,
    since_start: Option<Duration>,
    /// An upstream's, in a row.
    pub failures: u32,
}

impl Limit {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            buckets: settings.quotas.map(|rate| rate.map(Bucket::full)),
            in_use: 0,
            delay: Duration::ZERO,
            since_start: None,
            failures: 0,
        }
    }

    fn buckets(&self, need: &Need) -> impl Iterator<Item = (Bucket, u32)> {
        let buckets = self.buckets.into_iter().zip(need.costs);
        buckets.filter_map(|(bucket, cost)| Some((bucket?, cost)))
    }

    pub fn pass(&mut self, time: Duration) {
        self.delay = self.delay.saturating_sub(time);
        self.since_start = self.since_start.map(|since| since + time);
        for bucket in self.buckets.iter_mut().flatten() {
            bucket.change(|lack| lack - time.as_nanos() as i64);
        }
    }

    pub fn could_ever_pass(&self, need: &Need) -> bool {
        need.weight <= self.settings.slots
            && self
                .buckets(need)
                .all(|(bucket, cost)| i64::from(cost) <= bucket.burst)
    }

    /// `slots` is the limit as it has adapted. Unless it `is_sure`, this counts on waiters having been late.
    pub fn has_room(&self, need: &Need, (slots, in_use): (u32, u32), is_sure: bool) -> bool {
        let lack = |bucket: Bucket| if is_sure { bucket.most } else { bucket.least };
        self.could_ever_pass(need)
            && self.delay.is_zero()
            && (in_use == 0 || in_use + need.weight <= slots)
            && self
                .buckets(need)
                .all(|(bucket, cost)| cost <= bucket.tokens(lack(bucket)))
    }

    pub fn start(&mut self, need: &Need, slots: u32) {
        let has_slots = self.in_use == 0 || self.in_use + need.weight <= slots;
        let has_tokens = self
            .buckets(need)
            .all(|(bucket, cost)| cost <= bucket.tokens(bucket.least));
        assert!(
            has_slots && has_tokens && self.delay.is_zero(),
            "{need:?} passed {self:?}"
        );
        self.in_use += need.weight;
        self.since_start = Some(Duration::ZERO);
        (0..3).for_each(|at| self.charge(at, need.costs[at].into()));
    }

    pub fn charge(&mut self, at: usize, tokens: i64) {
        if let Some(bucket) = &mut self.buckets[at] {
            let period = bucket.period;
            bucket.change(|lack| lack + tokens * period);
        }
    }

    /// Says whether it has that meter.
    pub fn lower_to(&mut self, at: usize, tokens: u32) -> bool {
        let lower = |bucket: &mut Bucket| {
            let floor = (bucket.burst - i64::from(tokens)) * bucket.period;
            bucket.change(|lack| if floor > 0 { lack.max(floor) } else { lack });
        };
        self.buckets[at].as_mut().map(lower).is_some()
    }

    /// What was spent carries over, down to an empty bucket, and so does a debt.
    pub fn set(&mut self, settings: Settings) {
        if std::mem::replace(&mut self.settings, settings) == settings {
            return;
        }
        for (at, rate) in settings.quotas.into_iter().enumerate() {
            let old = self.buckets[at];
            self.buckets[at] = rate.map(Bucket::full).map(|new| {
                let since = self.since_start.filter(|_| at == 0);
                let counted = since.map_or(-CATCH_UP, |since| new.period - since.as_nanos() as i64);
                let carry = |lack: fn(Bucket) -> i64, rounding: i64| {
                    let carried = old.map_or(0, |old| {
                        let spent = lack(old).max(0) * new.period / old.period;
                        let debt = (spent - old.burst * new.period).max(0);
                        spent.min(new.burst * new.period + debt) + rounding * spent.min(1)
                    });
                    carried.max(counted)
                };
                Bucket {
                    least: Some(carry(|old| old.least, 0))
                        .filter(|&lack| lack > 0)
                        .unwrap_or(-CATCH_UP),
                    most: carry(|old| old.most, 1),
                    ..new
                }
            });
        }
    }

    /// For when no grant is open.
    pub fn assert_shown_by(&self, stats: KeyStats) {
        let shown = [stats.tokens, stats.meter(METERS[0]), stats.meter(METERS[1])];
        let are_tokens_right = self.buckets.into_iter().zip(shown).all(|pair| match pair {
            (Some(own), Some(shown)) => {
                (own.tokens(own.most)..=own.tokens(own.least)).contains(&shown)
            }
            (own, shown) => own.is_none() && shown.is_none(),
        });
        let rest = (stats.in_use as u32, stats.paused_for.unwrap_or_default());
        assert!(
            are_tokens_right && rest == (self.in_use, self.delay),
            "{stats:?} is not {self:?}"
        );
    }
}
