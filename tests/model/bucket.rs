//! A token bucket that keeps its level, where the crate keeps the moment at which it is full.

use std::time::Duration;

use permit_pool::Quota;

/// One token in each `period` of nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub period: u64,
    pub burst: u32,
}

impl Rate {
    pub fn quota(self) -> Quota {
        Quota::new(1, Duration::from_nanos(self.period)).burst(self.burst)
    }

    fn worth(self, tokens: impl Into<i128>) -> i128 {
        tokens.into() * i128::from(self.period)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub rate: Rate,
    /// In nanoseconds of refilling. A debt is negative.
    level: i128,
}

impl Bucket {
    pub fn full(rate: Rate) -> Self {
        let level = rate.worth(rate.burst);
        Self { rate, level }
    }

    pub fn is_full(&self) -> bool {
        self.tokens() == self.rate.burst
    }

    pub fn tokens(&self) -> u32 {
        (self.level.max(0) / self.rate.worth(1)) as u32
    }

    /// How long until `cost` tokens are there.
    pub fn wait_for(&self, cost: u32) -> u64 {
        match cost {
            0 => 0,
            _ => (self.rate.worth(cost) - self.level).max(0) as u64,
        }
    }

    pub fn refill(&mut self, nanos: u64) {
        self.level += i128::from(nanos);
        self.lower_to(self.rate.burst);
    }

    pub fn add(&mut self, tokens: i64) {
        self.level += self.rate.worth(tokens);
        self.lower_to(self.rate.burst);
    }

    pub fn lower_to(&mut self, tokens: u32) {
        self.level = self.level.min(self.rate.worth(tokens));
    }

    /// Lacks what `old` did, down to none, and at least what a start `since` ago took.
    pub fn for_key(rate: Rate, old: Option<Self>, since: Option<u64>) -> Self {
        let lack = |old: Self| {
            -rate
                .worth(old.level - old.rate.worth(old.rate.burst))
                .div_euclid(old.rate.worth(1))
        };
        let counted = since.map_or(0, |since| rate.period.saturating_sub(since));
        let level = rate.worth(rate.burst) - old.map_or(0, lack).max(counted.into());
        Self {
            rate,
            level: level.max(0),
        }
    }

    /// Keeps the tokens, up to the new burst, or the debt.
    pub fn with_rate(self, rate: Rate) -> Self {
        let level = rate.worth(self.level).div_euclid(self.rate.worth(1));
        let mut bucket = Self { rate, level };
        bucket.lower_to(rate.burst);
        bucket
    }
}
