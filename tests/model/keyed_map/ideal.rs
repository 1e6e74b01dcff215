//! A scheduler that starts each attempt at the first moment that any could, and pulls no input that
//! it has no use for. Where several could be next, it follows the real maps.

use std::collections::{BTreeMap, VecDeque};

use super::plan::{ATTEMPTS, Event, Input, Plan};
use crate::bucket::Bucket;

/// What one map has for one key. The head has asked already, and retries go before the rest.
#[derive(Default)]
struct Lane {
    head: Option<Input>,
    retries: VecDeque<Input>,
    inputs: VecDeque<Input>,
}

impl Lane {
    fn move_up(&mut self) {
        self.head = self
            .head
            .or_else(|| self.retries.pop_front())
            .or_else(|| self.inputs.pop_front());
    }
}

struct Ideal<'a> {
    plan: &'a Plan,
    now: u64,
    in_source: Vec<Input>,
    /// By key and map.
    lanes: BTreeMap<(usize, usize), Lane>,
    /// The map of each lane that a start has emptied at this moment, until it has pulled once more.
    emptied: Vec<usize>,
    buckets: Vec<Option<Bucket>>,
    attempts: Vec<usize>,
    /// Each with the time at which that is over.
    running: Vec<(u64, Input)>,
    backing_off: Vec<(u64, Input)>,
    /// How many starts of the first key the second is sitting through.
    passes: BTreeMap<(usize, usize), usize>,
    most_passes: usize,
}

/// Panics unless `events` are ideal. Returns the most starts of one key that another sat through.
pub fn follow(plan: &Plan, mut events: &[Event]) -> usize {
    let mut ideal = Ideal {
        plan,
        now: 0,
        in_source: plan.inputs.clone(),
        lanes: BTreeMap::new(),
        emptied: Vec::new(),
        buckets: Vec::from_iter(plan.keys.iter().map(|(_, rate)| rate.map(Bucket::full))),
        attempts: vec![0; plan.inputs.len()],
        running: Vec::new(),
        backing_off: Vec::new(),
        passes: BTreeMap::new(),
        most_passes: 0,
    };
    loop {
        while let Some((&event, later)) = events
            .split_first()
            .filter(|(event, _)| event.at() <= ideal.now)
        {
            assert_eq!(event.at(), ideal.now, "nothing led to {event:?}");
            match event {
                Event::Pull { input, .. } => ideal.pull(plan.inputs[input], later),
                Event::Start(start) => ideal.start(plan.inputs[start.input.unwrap()]),
            }
            events = later;
        }
        ideal.assert_at_rest();
        if !ideal.advance() {
            assert!(events.is_empty(), "nothing led to {events:?}");
            return ideal.most_passes;
        }
    }
}

impl Ideal<'_> {
    /// How many more jobs the key could start.
    fn room(&self, key: usize) -> usize {
        let running = self.running.iter().filter(|(_, job)| job.key == key);
        let tokens = self.buckets[key].map_or(u32::MAX, |bucket| bucket.tokens());
        (self.plan.keys[key].0 - running.count()).min(tokens as usize)
    }

    fn heads(&self) -> impl Iterator<Item = Input> {
        self.lanes.values().filter_map(|lane| lane.head)
    }

    fn ready(&self) -> impl Iterator<Item = Input> {
        self.heads().filter(|head| self.room(head.key) > 0)
    }

    fn pull(&mut self, input: Input, later: &[Event]) {
        // The other map may be ahead in a key's line, or have been granted its room already.
        let is_rival = |head: Input, other: Input| other.key == head.key && other.map != head.map;
        let at_once = later.iter().take_while(|event| event.at() == self.now);
        let starting = Vec::from_iter(at_once.filter_map(|event| event.start()?.input));
        let rivals = || {
            self.heads()
                .chain(starting.iter().map(|&id| self.plan.inputs[id]))
        };
        let is_sure = |head: Input| !rivals().any(|other| is_rival(head, other));
        if self
            .ready()
            .any(|head| head.map == input.map && is_sure(head))
        {
            let emptied = self.emptied.iter().position(|&map| map == input.map);
            self.emptied
                .remove(emptied.unwrap_or_else(|| panic!("{input:?} is pulled too soon")));
        }
        self.in_source.retain(|other| other.id != input.id);
        let lane = self.lanes.entry((input.key, input.map)).or_default();
        lane.inputs.push_back(input);
        lane.move_up();
    }

    fn start(&mut self, input: Input) {
        let Input { id, key, map, .. } = input;
        let ready = Vec::from_iter(self.ready());
        assert!(
            self.running.len() < self.plan.limit && ready.iter().any(|head| head.id == id),
            "{input:?} starts at {}, and only {ready:?} are ready",
            self.now
        );
        let lane = self.lanes.get_mut(&(key, map)).unwrap();
        lane.head = None;
        lane.move_up();
        if lane.head.is_none() {
            self.emptied.push(map);
        }
        self.buckets[key]
            .iter_mut()
            .for_each(|bucket| bucket.add(-1));
        self.running
            .push((self.now + input.durations[self.attempts[id]], input));
        self.attempts[id] += 1;

        let is_passed = |other| other != key && ready.iter().any(|head| head.key == other);
        self.passes.retain(|&(_, other), _| is_passed(other));
        for other in (0..self.plan.keys.len()).filter(|&other| is_passed(other)) {
            let count = self.passes.entry((key, other)).or_default();
            *count += 1;
            self.most_passes = self.most_passes.max(*count);
        }
    }

    /// No slot is idle while any input could start, whether it has been pulled or not.
    fn assert_at_rest(&self) {
        let mut waiting = self.heads().chain(self.in_source.iter().copied());
        if let Some(input) = waiting.find(|input| self.room(input.key) > 0) {
            let (running, now) = (self.running.len(), self.now);
            assert_eq!(running, self.plan.limit, "{input:?} could start at {now}");
        }
    }

    /// Goes to the next moment at which anything ends, or a token comes, if there is one.
    fn advance(&mut self) -> bool {
        let waits = self
            .buckets
            .iter()
            .flatten()
            .map(|bucket| bucket.wait_for(1));
        let tokens = waits.filter(|&wait| wait > 0).map(|wait| self.now + wait);
        let ends = self
            .running
            .iter()
            .chain(&self.backing_off)
            .map(|&(at, _)| at);
        let Some(now) = ends.chain(tokens).min() else {
            return false;
        };
        for bucket in self.buckets.iter_mut().flatten() {
            bucket.refill(now - self.now);
        }
        self.now = now;
        self.emptied.clear();
        for &(_, input) in self.running.iter().filter(|&&(at, _)| at == now) {
            if self.attempts[input.id] <= input.failures && self.attempts[input.id] < ATTEMPTS {
                self.backing_off.push((now + input.backoff, input));
            }
        }
        for &(_, input) in self.backing_off.iter().filter(|&&(at, _)| at == now) {
            let lane = self.lanes.get_mut(&(input.key, input.map)).unwrap();
            lane.retries.push_back(input);
            lane.move_up();
        }
        self.running.retain(|&(at, _)| at > now);
        self.backing_off.retain(|&(at, _)| at > now);
        true
    }
}
