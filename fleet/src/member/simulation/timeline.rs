//! True time, and each process's view of it.

use std::{collections::BTreeMap, time::Duration};

use super::millis;

/// The events that are to come, each for the process with some index.
pub(super) struct Timeline<E> {
    pub(super) now: Duration,
    /// How many have ever been scheduled. Those of one moment come in that order.
    pub(super) scheduled: u64,
    events: BTreeMap<(Duration, u64), (usize, E)>,
}

impl<E> Timeline<E> {
    pub(super) fn new() -> Self {
        Self {
            now: Duration::ZERO,
            scheduled: 0,
            events: BTreeMap::new(),
        }
    }

    pub(super) fn schedule(&mut self, delay: Duration, index: usize, event: E) {
        self.scheduled += 1;
        (self.events).insert((self.now + delay, self.scheduled), (index, event));
    }

    /// Moves on to the next event, or to `end` if that comes first.
    pub(super) fn next_until(&mut self, end: Duration) -> Option<(usize, E)> {
        let first = self.events.first_entry().filter(|it| it.key().0 <= end);
        self.now = first.as_ref().map_or(end, |first| first.key().0);
        Some(first?.remove())
    }
}

/// A process's clock, which is up to 1% off, its driver's alarm, and its freezes.
pub(super) struct Host {
    origin: Duration,
    speed: f64,
    /// These two are in true time.
    frozen_until: Duration,
    alarm: Duration,
}

impl Host {
    pub(super) fn new(origin: Duration, random: &mut fastrand::Rng) -> Self {
        Self {
            origin,
            speed: 0.99 + 0.02 * random.f64(),
            frozen_until: Duration::ZERO,
            alarm: Duration::ZERO,
        }
    }

    pub(super) fn clock(&self, now: Duration) -> Duration {
        self.origin + now.mul_f64(self.speed)
    }

    /// How long an event must wait for the process to thaw. If there are `odds`, one event in so many
    /// freezes it.
    pub(super) fn frozen_for(
        &mut self,
        now: Duration,
        odds: Option<u16>,
        random: &mut fastrand::Rng,
    ) -> Option<Duration> {
        if self.frozen_until <= now && odds.is_some_and(|odds| random.u16(..odds) == 0) {
            self.frozen_until = now + millis(random.u64(..2500));
        }
        (self.frozen_until > now).then(|| self.frozen_until - now)
    }

    /// How long until the process's clock reads `due`, unless its alarm rings by then anyway.
    pub(super) fn set_alarm(
        &mut self,
        now: Duration,
        due: Duration,
        seed: u64,
    ) -> Option<Duration> {
        assert!(due > self.clock(now), "seed {seed}: the driver would spin");
        if due == Duration::MAX {
            return None;
        }
        let delay = (due - self.clock(now)).div_f64(self.speed) + Duration::from_micros(1);
        if now < self.alarm && self.alarm <= now + delay {
            return None;
        }
        self.alarm = now + delay;
        Some(delay)
    }
}
