//! How many of the keys' calls may be out at once.
//!
//! A crowd of keys must queue in the roster, where no token ages and no timeout runs. Behind a long
//! pipeline every token would lapse before its job saw it, and every key would ask again. A distant
//! server needs many calls out, though. So the depth grows until replies come late, and then shrinks.

use std::time::Duration;

const LEAST: usize = 32;
pub(super) const MOST: usize = 256;

/// How long a call may wait behind others. It is a small part of a token's life.
const QUEUEING: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Depth {
    calls: usize,
    /// The shortest round trip since the depth was last at its least.
    distance: Duration,
}

impl Depth {
    pub(super) fn new() -> Self {
        Self {
            calls: LEAST,
            distance: Duration::MAX,
        }
    }

    pub(super) fn get(&self) -> usize {
        self.calls
    }

    pub(super) fn observe(&mut self, round_trip: Duration) {
        self.distance = self.distance.min(round_trip);
        if round_trip - self.distance <= QUEUEING {
            self.calls = MOST.min(self.calls + 1);
        } else if self.calls > LEAST {
            self.calls -= 1;
        } else {
            // The pipeline is not the cause, so the server has moved further away.
            self.distance = round_trip;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The depth after many replies from a server that is `distance` ms away, and takes `each` µs a call.
    fn settle(depth: &mut Depth, distance: u64, each: u64) -> usize {
        for _ in 0..1000 {
            let micros = 1000 * distance + each * depth.get() as u64;
            depth.observe(Duration::from_micros(micros));
        }
        depth.get()
    }

    #[test]
    fn a_busy_server_gets_only_as_many_calls_as_it_answers_soon() {
        assert_eq!(settle(&mut Depth::new(), 0, 500), LEAST + 20);
    }

    #[test]
    fn a_distant_server_gets_a_whole_pipeline_even_if_it_was_near() {
        let mut depth = Depth::new();
        assert_eq!(settle(&mut depth, 0, 10), MOST);
        assert_eq!(settle(&mut depth, 80, 10), MOST);
    }
}
