//! A scheduler that sees every input, and starts each attempt at the first moment that it can.

use std::collections::{BTreeMap, VecDeque};

use super::plan::{ATTEMPTS, Input, Plan, Start};
use crate::bucket::Bucket;

/// What one map has for one key. The first has asked already, and retries go before the rest.
#[derive(Default)]
struct Lane {
    first: Option<Input>,
    retries: VecDeque<Input>,
    inputs: VecDeque<Input>,
}

/// Several lanes can be ready for one slot. The one that started first in `actual` then gets it, so
/// fairness is measured apart: this also returns the most starts of one key that another sat through.
pub fn schedule(plan: &Plan, actual: &[Start]) -> (Vec<Start>, usize) {
    let mut lanes = BTreeMap::<_, Lane>::new();
    for &input in &plan.inputs {
        let lane = lanes.entry((input.key, input.map)).or_default();
        lane.inputs.push_back(input);
    }
    let mut buckets = Vec::from_iter(plan.keys.iter().map(|(_, rate)| rate.map(Bucket::full)));
    let mut attempts = vec![0; plan.inputs.len()];
    // Each with the time at which that is over.
    let (mut running, mut backing_off) = (Vec::<(u64, Input)>::new(), Vec::<(u64, Input)>::new());
    let (mut now, mut starts) = (0, Vec::new());
    let (mut passes, mut most_passes) = (BTreeMap::<(usize, usize), usize>::new(), 0);
    loop {
        for lane in lanes.values_mut().filter(|lane| lane.first.is_none()) {
            lane.first = lane.retries.pop_front().or_else(|| lane.inputs.pop_front());
        }
        let has_room = |&Input { key, .. }: &Input| {
            running.iter().filter(|(_, job)| job.key == key).count() < plan.keys[key].0
                && buckets[key].is_none_or(|bucket| bucket.tokens() > 0)
        };
        let ready = Vec::from_iter(
            lanes
                .values()
                .filter_map(|lane| lane.first)
                .filter(has_room),
        );
        let real_turn = |input: &&Input| {
            let mut turns = (0..actual.len()).filter(|&turn| actual[turn].input == Some(input.id));
            turns.nth(attempts[input.id]).unwrap_or(usize::MAX)
        };
        let next = ready.iter().min_by_key(real_turn);
        if let Some(&input) = next.filter(|_| running.len() < plan.limit) {
            let Input { id, key, map, .. } = input;
            lanes.get_mut(&(key, map)).unwrap().first = None;
            buckets[key].iter_mut().for_each(|bucket| bucket.add(-1));
            running.push((now + input.durations[attempts[id]], input));
            attempts[id] += 1;
            starts.push(Start {
                at: now,
                key,
                input: Some(id),
            });
            // At time zero a map has yet to see the later keys.
            let is_passed =
                |other| now > 0 && other != key && ready.iter().any(|job| job.key == other);
            passes.retain(|&(_, other), _| is_passed(other));
            for other in (0..plan.keys.len()).filter(|&other| is_passed(other)) {
                let count = passes.entry((key, other)).or_default();
                *count += 1;
                most_passes = most_passes.max(*count);
            }
            continue;
        }

        let waits = buckets.iter().flatten().map(|bucket| bucket.wait_for(1));
        let tokens = waits.filter(|&wait| wait > 0).map(|wait| now + wait);
        let ends = running.iter().chain(&backing_off).map(|&(at, _)| at);
        let Some(next) = ends.chain(tokens).min() else {
            return (starts, most_passes);
        };
        buckets
            .iter_mut()
            .flatten()
            .for_each(|bucket| bucket.refill(next - now));
        now = next;
        for &(_, input) in running.iter().filter(|&&(at, _)| at == now) {
            if attempts[input.id] <= input.failures && attempts[input.id] < ATTEMPTS {
                backing_off.push((now + input.backoff, input));
            }
        }
        for &(_, input) in backing_off.iter().filter(|&&(at, _)| at == now) {
            let lane = lanes.get_mut(&(input.key, input.map)).unwrap();
            lane.retries.push_back(input);
        }
        running.retain(|&(at, _)| at > now);
        backing_off.retain(|&(at, _)| at > now);
    }
}
