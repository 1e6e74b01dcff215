//! Waiters, tiers, debts, the overall quota and the cap together, against a model.
//!
//! A waiter whom a refund or a cancellation lets through may catch up on 4 ms, so the model keeps the
//! least and the most that each bucket can hold. Nobody may pass without the most, and nobody may be
//! left waiting, or be refused, beside the least.

use std::{pin::Pin, task::Poll, time::Duration};

use permit_pool::{
    KeyedRateLimiter, Quota, Refusal,
    clock::{Clock, ManualClock},
};

use crate::support::*;

const KEYS: [usize; 5] = [0, 1, 2, 3, 4];
const CAP: usize = 3;
/// Levels are counted in billionths of a token.
const TOKEN: i64 = 1_000_000_000;

#[derive(Clone, Copy, Debug)]
struct Bucket {
    quota: Quota,
    least: i64,
    most: i64,
}

impl Bucket {
    fn new(quota: Quota) -> Self {
        let mut bucket = Self {
            quota,
            least: 0,
            most: 0,
        };
        bucket.add(if quota.starts_empty() {
            0
        } else {
            bucket.capacity()
        });
        bucket
    }

    fn capacity(&self) -> i64 {
        i64::from(self.quota.burst_size()) * TOKEN
    }

    fn gain(&self, time: Duration) -> i64 {
        match self.quota.period() {
            Duration::MAX => 0,
            _ => i64::from(self.quota.tokens()) * time.as_nanos() as i64,
        }
    }

    fn add(&mut self, amount: i64) {
        self.least = self.capacity().min(self.least + amount);
        self.most = self.capacity().min(self.most + amount);
    }

    fn pass(&mut self, cost: u32, may_catch_up: bool) {
        let cost = i64::from(cost) * TOKEN;
        assert!(self.most >= cost, "{cost} passed {self:?}");
        let catch_up = if may_catch_up && self.most == self.capacity() {
            self.gain(ms(4))
        } else {
            0
        };
        (self.least, self.most) = (self.least.max(cost) - cost, self.most - cost + catch_up);
    }

    /// What was spent carries over, down to an empty bucket or the same debt. A level is rounded down
    /// to the new quota's step, which is a whole token if it never refills.
    fn converted(self, quota: Quota) -> Self {
        let mut new = Self { quota, ..self };
        let gained = new.capacity() - self.capacity();
        [new.least, new.most] = [new.least, new.most].map(|old| (old + gained).max(old.min(0)));
        let step = match new.gain(Duration::from_nanos(1)) {
            0 => TOKEN,
            step => step,
        };
        [new.least, new.most] = [new.least, new.most].map(|level| level.div_euclid(step) * step);
        new.add(0);
        new
    }

    /// The same for an ordinary key, which starts afresh if it is full.
    fn promoted(self, quota: Quota) -> Self {
        let (fresh, kept) = (Self::new(quota), self.converted(quota));
        match [self.least, self.most].map(|level| level == self.capacity()) {
            [true, _] => fresh,
            [_, false] => kept,
            _ => Self {
                quota,
                least: fresh.least.min(kept.least),
                most: fresh.most.max(kept.most),
            },
        }
    }
}

type Acquire<'a> = Pin<Box<dyn Future<Output = Result<(), Refusal>> + 'a>>;

struct Waiter<'a> {
    key: usize,
    cost: u32,
    task: Task<Acquire<'a>>,
}

struct Model<'a> {
    keys: [Bucket; KEYS.len()],
    has_tier: [bool; KEYS.len()],
    overall: Bucket,
    /// In the order of their first polls.
    waiters: Vec<Waiter<'a>>,
    /// How many waiters passed, and how many keys met the cap.
    seen: [usize; 2],
}

impl Model<'_> {
    fn demand(&self, key: Option<usize>) -> i64 {
        let waiters = self
            .waiters
            .iter()
            .filter(|waiter| key.is_none_or(|key| key == waiter.key));
        waiters.map(|waiter| i64::from(waiter.cost) * TOKEN).sum()
    }

    /// Whether the key counts towards the cap, if its bucket has this level.
    fn counts(&self, key: usize, level: fn(&Bucket) -> i64) -> bool {
        let bucket = &self.keys[key];
        !self.has_tier[key] && (level(bucket) < bucket.capacity() || self.demand(Some(key)) > 0)
    }

    fn tiers(&self) -> usize {
        self.has_tier.iter().filter(|&&has_tier| has_tier).count()
    }

    fn counted(&self, level: fn(&Bucket) -> i64) -> usize {
        KEYS.iter().filter(|&&key| self.counts(key, level)).count()
    }

    fn pass(&mut self, key: usize, cost: u32, may_catch_up: bool) {
        self.keys[key].pass(cost, may_catch_up);
        self.overall.pass(cost, may_catch_up);
    }

    /// Checks the answer to one who was not waiting. `None` is that it now is.
    fn newcomer(
        &mut self,
        key: usize,
        cost: u32,
        answer: Option<Result<(), Refusal>>,
        may_catch_up: bool,
    ) {
        let (own, overall, need) = (self.keys[key], self.overall, i64::from(cost) * TOKEN);
        match answer {
            Some(Ok(())) => {
                let need = need + self.demand(Some(key));
                assert!(
                    own.most >= need && overall.most >= need,
                    "it overtook its key's waiters"
                );
                self.pass(key, cost, may_catch_up);
            }
            Some(Err(Refusal::TooManyKeys { .. })) => {
                assert!(self.counted(|bucket| bucket.least) >= CAP, "there was room");
                assert!(
                    !self.has_tier[key] && !self.counts(key, |bucket| bucket.most),
                    "the key was stored"
                );
                self.seen[1] += 1;
            }
            Some(Err(Refusal::TooCostly { .. })) => {
                assert!(need > own.capacity().min(overall.capacity()))
            }
            _ => assert!(
                own.least < need + self.demand(Some(key))
                    || overall.least < need + self.demand(None),
                "there was enough for all"
            ),
        }
    }

    /// Polls whoever is woken, and checks that those who are left must wait.
    fn settle(&mut self) {
        while let Some(index) = self
            .waiters
            .iter()
            .position(|waiter| waiter.task.is_woken())
        {
            let Some(answer) = self.waiters[index].task.settle() else {
                continue;
            };
            let Waiter { key, cost, .. } = self.waiters.remove(index);
            assert!(
                self.waiters[..index]
                    .iter()
                    .all(|earlier| earlier.key != key),
                "out of turn"
            );
            match answer {
                Ok(()) => self.pass(key, cost, true),
                Err(_) => assert!(cost > self.keys[key].quota.burst_size()),
            }
            self.seen[0] += 1;
        }
        let ready_heads = |level: fn(&Bucket) -> i64| {
            let heads = KEYS
                .iter()
                .filter_map(|&key| self.waiters.iter().find(|waiter| waiter.key == key));
            let needs =
                heads.map(|head| (i64::from(head.cost) * TOKEN, level(&self.keys[head.key])));
            needs
                .filter(|(need, level)| need <= level)
                .map(|(need, _)| need)
                .max()
        };
        if ready_heads(|bucket| bucket.least).is_some() {
            let largest = ready_heads(|bucket| bucket.most).unwrap();
            assert!(
                self.overall.least < largest,
                "a head waits beside its tokens"
            );
        }
    }
}

fn random_quota(random: &mut fastrand::Rng) -> Quota {
    Quota::per_second(random.choice([1, 2, 5, 10]).unwrap()).burst(random.u32(2..5))
}

fn random_tier(random: &mut fastrand::Rng) -> Quota {
    match random.u8(..6) {
        0 => Quota::new(1, Duration::MAX).burst(2).starting_empty(),
        1 => random_quota(random).starting_empty(),
        2 => random_quota(random).burst(1),
        _ => random_quota(random),
    }
}

fn run(seed: u64) -> [usize; 2] {
    let (random, clock) = (&mut fastrand::Rng::with_seed(seed), ManualClock::new());
    let (common, overall) = (random_quota(random), random_quota(random));
    let limiter = KeyedRateLimiter::<usize, _>::new(common, clock.clone())
        .overall(overall)
        .max_keys(CAP);
    let mut model = Model {
        keys: KEYS.map(|_| Bucket::new(common)),
        has_tier: KEYS.map(|_| false),
        overall: Bucket::new(overall),
        waiters: Vec::new(),
        seen: [0; 2],
    };
    for _ in 0..150 {
        let (key, cost) = (random.usize(..KEYS.len()), random.u32(1..3));
        let (worth, stored, tiers) = (
            i64::from(cost) * TOKEN,
            limiter.stored_keys(),
            model.tiers(),
        );
        match random.u8(..16) {
            0..4 => {
                let mut task = Task::new(Box::pin(limiter.acquire(&KEYS[key], cost)) as Acquire);
                match task.poll() {
                    Poll::Ready(answer) => model.newcomer(key, cost, Some(answer), true),
                    Poll::Pending => {
                        model.newcomer(key, cost, None, true);
                        model.waiters.push(Waiter { key, cost, task });
                    }
                }
            }
            4 | 5 => model.newcomer(key, cost, Some(limiter.try_acquire(&key, cost)), false),
            6 if !model.waiters.is_empty() => {
                drop(model.waiters.remove(random.usize(..model.waiters.len())))
            }
            7 => {
                limiter.refund(&key, cost);
                model.keys[key].add(worth);
                model.overall.add(worth);
            }
            8 => match limiter.charge(&key, cost) {
                Ok(()) => [&mut model.keys[key], &mut model.overall]
                    .into_iter()
                    .for_each(|bucket| bucket.add(-worth)),
                refused => model.newcomer(key, cost, Some(refused), false),
            },
            9 => {
                let (tier, bucket) = (random_tier(random), model.keys[key]);
                limiter.set_key_quota(key, tier);
                model.keys[key] = if model.has_tier[key] {
                    bucket.converted(tier)
                } else {
                    bucket.promoted(tier)
                };
                model.has_tier[key] = true;
            }
            10 | 11 => {
                limiter.remove_key_quota(&key);
                model.keys[key] = model.keys[key].converted(common);
                model.has_tier[key] = false;
            }
            _ => {
                let end = clock.now() + ms(random.u64(..1500));
                while clock.now() < end {
                    let step = clock.next_deadline().unwrap_or(end).min(end) - clock.now();
                    clock.advance(step);
                    for bucket in model.keys.iter_mut().chain([&mut model.overall]) {
                        bucket.add(bucket.gain(step));
                    }
                    model.settle();
                }
            }
        }
        model.settle();
        // Only a key that loses its tier may join the others above the cap.
        let ordinary = limiter.stored_keys() - model.tiers();
        assert!(
            ordinary <= CAP.max(stored.saturating_sub(tiers.min(model.tiers()))),
            "over the cap"
        );
        assert!(
            ordinary >= model.counted(|bucket| bucket.most),
            "a live key has left"
        );
    }
    model.seen
}

#[test]
fn nobody_passes_without_tokens_and_nobody_waits_beside_them() {
    let mut seen = [0; 2];
    for seed in 0..many(1000) as u64 {
        let _name_the_seed = scopeguard::guard((), |()| {
            if std::thread::panicking() {
                eprintln!("seed {seed}");
            }
        });
        let [passed, capped] = run(seed);
        seen = [seen[0] + passed, seen[1] + capped];
    }
    assert!(
        seen.iter().all(|&count| count >= many(1000) / 2),
        "{seen:?}"
    );
}
