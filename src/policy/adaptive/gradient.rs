//! The latency gradient: the rule for servers that slow down and never refuse.
//!
//! Past a server's capacity, latency grows in step with the load. So `load × target / latency` is
//! the load at which latency would meet the target, which is set a little above the unloaded latency:
//! enough of a queue to keep the server busy.
//!
//! The hard part is to know the unloaded latency. The lowest ever seen goes stale when the server
//! changes, and a running average creeps up under load and takes the limit with it. So it is measured,
//! by a *probe*: halve the load until latency stops falling with it.
//!
//! A probe holds jobs back, so it waits for a reason: see [`Pressure`].

use super::pressure::Pressure;
use super::window::{LatencyReading, LatencyWindow};
use super::{Sample, is_well_used};

/// The latency to aim at, in percent of the unloaded latency.
const TARGET_PERCENT: u64 = 130;

/// Up to this percentage of the unloaded latency, the server is taken to have room.
const NO_QUEUE_PERCENT: u64 = 110;

/// Half the load gives 50% of the latency while the server stays saturated, and 100% if it never
/// was. Below this the probe cannot be sure that it has reached the bottom.
const STILL_FALLING_PERCENT: u64 = 62;

/// A figure under this share of what it was has changed by more than noise.
const CHANGED_PERCENT: u64 = 75;

/// Readings between routine probes, each of which idles part of the server for one reading.
const READINGS_PER_PROBE: u32 = 32;

/// A probe that finds a change is soon repeated: the server may have changed in the middle of it.
const READINGS_BEFORE_SECOND_LOOK: u32 = 4;

/// Steers the limit to where latency is a little above the unloaded latency.
#[derive(Debug)]
pub(super) struct Gradient {
    window: LatencyWindow,
    pressure: Pressure,
    /// In nanoseconds.
    unloaded: Option<u64>,
    state: GradientPhase,
}

#[derive(Clone, Copy, Debug)]
enum GradientPhase {
    Steering {
        readings_left: u32,
        highest_limit: usize,
    },
    Probing(Probe),
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    limit_before: usize,
    before: LatencyReading,
    /// The reading before the latest halving.
    previous: LatencyReading,
}

impl Gradient {
    pub(super) const fn new() -> Self {
        Self {
            window: LatencyWindow::new(),
            pressure: Pressure::new(),
            unloaded: None,
            state: GradientPhase::Steering {
                readings_left: 0,
                highest_limit: 0,
            },
        }
    }

    /// Returns the limit after a job that succeeded.
    pub(super) fn succeeded(&mut self, limit: usize, job: &Sample) -> usize {
        let is_slow = |unloaded| job.nanos() > percent(unloaded, NO_QUEUE_PERCENT);
        self.pressure
            .add(limit, job, self.unloaded.is_some_and(is_slow));
        let Some(mut reading) = self.window.add(job) else {
            return limit;
        };
        reading.load = reading.load.min(limit);
        let unloaded = *self.unloaded.get_or_insert(reading.latency);
        let is_over_target = reading.latency - reading.doubt > percent(unloaded, TARGET_PERCENT);
        let may_lower = self
            .pressure
            .has_lasted(is_well_used(reading.mean_load, limit), is_over_target);
        match self.state {
            GradientPhase::Probing(probe) => self.continue_probe(probe, reading),
            GradientPhase::Steering {
                readings_left,
                highest_limit,
            } => {
                let highest_limit = highest_limit.max(limit);
                let next = if may_lower {
                    self.steer(limit, reading, readings_left == 0, highest_limit)
                } else {
                    // Only a rise stands. A probe that is due waits until there is pressure.
                    let next = self.steer(limit, reading, false, highest_limit);
                    Some(next.map_or(limit, |next| next.max(limit)))
                };
                match next {
                    Some(next) => {
                        let readings_left = readings_left.saturating_sub(1);
                        self.state = GradientPhase::Steering {
                            readings_left,
                            highest_limit,
                        };
                        next
                    }
                    None => self.halve(Probe {
                        limit_before: limit,
                        before: reading,
                        previous: reading,
                    }),
                }
            }
        }
    }

    pub(super) fn is_probing(&self) -> bool {
        matches!(self.state, GradientPhase::Probing(_))
    }

    /// Returns the next limit, or `None` if the unloaded latency is in doubt.
    fn steer(
        &mut self,
        limit: usize,
        reading: LatencyReading,
        probe_due: bool,
        highest_limit: usize,
    ) -> Option<usize> {
        let unloaded = *self.unloaded.get_or_insert(reading.latency);
        let target = percent(unloaded, TARGET_PERCENT);
        // Doubt counts in favour of growth: a higher limit has more jobs to measure, and so
        // corrects itself, where a limit that noise has pushed down would stay there.
        let latency = reading.latency - reading.doubt;
        if !is_well_used(reading.mean_load, limit) {
            // The limit holds nothing back, so it is left alone for as long as latency is good.
            return (latency <= target).then_some(limit);
        }
        if probe_due || reading.at_most() < percent(unloaded, CHANGED_PERCENT) {
            return None;
        }
        let ideal = scale(limit, target, latency);
        if ideal < scale(highest_limit, CHANGED_PERCENT, 100) {
            // Less capacity, or slower work? Only the first calls for a lower limit.
            return None;
        }
        // Going half way damps the noise, and is needless while there is no sign of a queue.
        Some(if latency <= percent(unloaded, NO_QUEUE_PERCENT) {
            ideal.max(limit.saturating_add(1))
        } else if latency < target {
            limit.midpoint(ideal).max(limit.saturating_add(1))
        } else {
            limit.midpoint(ideal)
        })
    }

    fn halve(&mut self, probe: Probe) -> usize {
        self.state = GradientPhase::Probing(probe);
        probe.previous.load / 2
    }

    fn continue_probe(&mut self, probe: Probe, reading: LatencyReading) -> usize {
        let still_falling =
            reading.latency < percent(probe.previous.latency, STILL_FALLING_PERCENT);
        // Less load cannot raise latency: the server has changed, and the two do not compare.
        let rose = probe.previous.latency < percent(reading.latency, CHANGED_PERCENT);
        if (still_falling || rose) && reading.load < probe.previous.load {
            return self.halve(Probe {
                previous: reading,
                ..probe
            });
        }
        let (unloaded, readings_left) = match self.unloaded {
            Some(known) if is_near(known, reading.at_most()) => {
                (known.midpoint(reading.at_most()), READINGS_PER_PROBE)
            }
            _ => (reading.at_most(), READINGS_BEFORE_SECOND_LOOK),
        };
        self.unloaded = Some(unloaded);
        self.state = GradientPhase::Steering {
            readings_left,
            highest_limit: 0,
        };
        let target = percent(unloaded, TARGET_PERCENT);
        if probe.before.latency <= target {
            probe.limit_before
        } else {
            scale(probe.before.load, target, probe.before.latency)
        }
    }
}

fn percent(nanos: u64, percent: u64) -> u64 {
    nanos.saturating_mul(percent).div_ceil(100)
}

fn is_near(a: u64, b: u64) -> bool {
    a.min(b) >= percent(a.max(b), CHANGED_PERCENT)
}

/// `limit × numerator / denominator`, rounded down.
fn scale(limit: usize, numerator: u64, denominator: u64) -> usize {
    let scaled = limit as u128 * u128::from(numerator) / u128::from(denominator);
    usize::try_from(scaled).unwrap_or(usize::MAX)
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;

    fn reading(latency: u64, load: usize) -> LatencyReading {
        LatencyReading {
            latency,
            doubt: 0,
            load,
            mean_load: load,
        }
    }

    /// The step from a limit of 100, with an unloaded latency of 1000.
    fn step(reading: LatencyReading) -> Option<usize> {
        let mut gradient = Gradient::new();
        gradient.unloaded = Some(1000);
        gradient.steer(100, reading, false, 100)
    }

    #[test]
    fn each_band_of_latency_has_its_own_step() {
        for (latency, next) in [
            (749, None),
            (750, Some(173)),
            (1100, Some(118)),
            (1101, Some(109)),
            (1299, Some(101)),
            (1300, Some(100)),
            (1733, Some(87)),
            (1734, None),
        ] {
            assert_eq!(step(reading(latency, 100)), next, "at {latency}");
        }
    }

    #[test]
    fn doubt_counts_in_favour_of_growth() {
        let rough = LatencyReading {
            doubt: 300,
            ..reading(1500, 100)
        };
        assert_eq!(step(rough), Some(104));
    }

    #[test]
    fn a_probe_goes_on_while_less_load_moves_the_latency() {
        let probe = Probe {
            limit_before: 100,
            before: reading(1000, 100),
            previous: reading(1000, 100),
        };
        for (latency, load, next, goes_on) in [
            (619, 50, 25, true),
            (620, 50, 80, false),
            (1333, 50, 100, false),
            (1334, 50, 25, true),
            (619, 100, 80, false),
        ] {
            let mut gradient = Gradient::new();
            let limit = gradient.continue_probe(probe, reading(latency, load));
            assert_eq!(
                (limit, gradient.is_probing()),
                (next, goes_on),
                "at {latency}"
            );
        }
    }
}
