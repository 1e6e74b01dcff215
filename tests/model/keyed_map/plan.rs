//! A keyed pool, and the inputs of its maps. Times are in nanoseconds.

use fastrand::Rng;

use crate::{bucket::Rate, nanos};

pub const ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Input {
    /// Its index in the plan.
    pub id: usize,
    pub map: usize,
    pub key: usize,
    /// How many of its attempts fail. With `ATTEMPTS`, all do.
    pub failures: usize,
    pub durations: [u64; ATTEMPTS],
    pub backoff: u64,
}

#[derive(Debug)]
pub struct Plan {
    pub limit: usize,
    /// Each key's limit and rate.
    pub keys: Vec<(usize, Option<Rate>)>,
    pub has_retries: bool,
    pub inputs: Vec<Input>,
}

/// The start of an attempt. One of a consumer's own jobs has no input.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    pub at: u64,
    pub key: usize,
    pub input: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A map takes this input from its source.
    Pull {
        at: u64,
        input: usize,
    },
    Start(Start),
}

impl Event {
    pub fn at(self) -> u64 {
        let (Self::Pull { at, .. } | Self::Start(Start { at, .. })) = self;
        at
    }

    pub fn start(self) -> Option<Start> {
        match self {
            Self::Start(start) => Some(start),
            Self::Pull { .. } => None,
        }
    }
}

impl Plan {
    pub fn new(seed: u64, maps: usize) -> Self {
        let random = &mut Rng::with_seed(seed);
        let (has_retries, has_rates) = (random.bool(), random.bool());
        let keys = Vec::from_iter((0..random.usize(1..6)).map(|_| {
            let rate = Rate {
                period: nanos(random, 20..60),
                burst: random.u32(1..4),
            };
            let has_rate = has_rates && random.bool();
            (random.usize(1..4), has_rate.then_some(rate))
        }));
        // The inputs come in runs of one key, so a map has to look ahead.
        let mut key = 0;
        let inputs = Vec::from_iter((0..random.usize(10..50)).map(|id| {
            if random.u8(..3) == 0 {
                key = random.usize(..keys.len());
            }
            Input {
                id,
                map: random.usize(..maps),
                key,
                failures: usize::from(has_retries && random.bool()) * random.usize(..=ATTEMPTS),
                durations: [(); ATTEMPTS].map(|()| nanos(random, 1..50)),
                backoff: nanos(random, 1..80),
            }
        }));
        Self {
            limit: random.choice([1, 2, 3, 5, 99, 99]).unwrap(),
            keys,
            has_retries,
            inputs,
        }
    }
}
