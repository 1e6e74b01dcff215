//! Runs a plan's maps on a real pool. Each start is checked against the limits and the rates.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    time::Duration,
};

use futures_util::StreamExt;
use permit_pool::{
    Backoff, KeyedPool, PerKey, PoolError, Retry, Verdict,
    clock::{Clock, ManualClock, Timer},
};

use super::plan::{ATTEMPTS, Event, Input, Plan, Start};
use crate::support::{Gauge, Sim};

/// What a waiter that is polled late may catch up on.
const CATCH_UP: u64 = 4_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Awaited,
    FailFast,
    Ordered,
    Unordered,
    ForEach,
    TryForEach,
    ForEachMut,
    TryForEachMut,
    ForEachOrdered,
    TryForEachOrdered,
    TryFoldOrdered,
}

use Form::*;

impl Form {
    pub const IN_ORDER: [Self; 6] = [
        Awaited,
        FailFast,
        Ordered,
        ForEachOrdered,
        TryForEachOrdered,
        TryFoldOrdered,
    ];
    pub const AS_THEY_FINISH: [Self; 5] =
        [Unordered, ForEach, TryForEach, ForEachMut, TryForEachMut];
}

pub struct Rig<'a> {
    pub plan: &'a Plan,
    pub sim: Sim,
    pub hosts: KeyedPool<usize, ManualClock>,
    pub events: RefCell<Vec<Event>>,
    pub overall: Gauge,
    pub by_key: Vec<Gauge>,
    attempts: Vec<Cell<usize>>,
}

impl<'a> Rig<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let sim = Sim::default();
        let hosts = sim.pool(plan.limit).keyed(PerKey::new(1));
        for (key, &(limit, rate)) in plan.keys.iter().enumerate() {
            let per_key = PerKey::new(limit);
            hosts.set_key(key, rate.map_or(per_key, |rate| per_key.rate(rate.quota())));
        }
        Self {
            plan,
            sim,
            hosts,
            events: RefCell::default(),
            overall: Gauge::default(),
            by_key: plan.keys.iter().map(|_| Gauge::default()).collect(),
            attempts: vec![Cell::new(0); plan.inputs.len()],
        }
    }

    pub fn now(&self) -> u64 {
        self.sim.0.now().as_nanos() as u64
    }

    pub async fn work(&self, key: usize, input: Option<usize>, duration: u64) {
        let _inside = (self.overall.enter(1), self.by_key[key].enter(1));
        let (at, (limit, rate)) = (self.now(), self.plan.keys[key]);
        assert!(self.overall.inside() <= self.plan.limit && self.by_key[key].inside() <= limit);
        self.events
            .borrow_mut()
            .push(Event::Start(Start { at, key, input }));
        if let Some(rate) = rate {
            let events = self.events.borrow();
            let starts = events.iter().filter_map(|event| event.start());
            for (count, from) in (1..).zip(starts.rev().filter(|start| start.key == key)) {
                let allowed = u64::from(rate.burst) + (at - from.at + CATCH_UP) / rate.period;
                assert!(count <= allowed, "{count} starts from {from:?} to {at}");
            }
        }
        let end = Duration::from_nanos(at + duration);
        self.sim.0.sleep_until(end).await;
    }

    async fn attempt(&self, input: Input) -> Result<Input, Input> {
        let earlier = self.attempts[input.id].get();
        self.attempts[input.id].set(earlier + 1);
        self.work(input.key, Some(input.id), input.durations[earlier])
            .await;
        if earlier < input.failures {
            Err(input)
        } else {
            Ok(input)
        }
    }

    /// Runs one of the plan's maps, has `consume` see each result's input, and checks the results.
    pub async fn map(&self, map: usize, form: Form, consume: &impl AsyncFn(Input)) {
        let inputs = Vec::from_iter(
            self.plan
                .inputs
                .iter()
                .copied()
                .filter(|input| input.map == map),
        );
        let results = RefCell::new(Vec::new());
        let body = async |result: Result<Result<Input, Input>, PoolError>| {
            let result = result.unwrap();
            let (Ok(input) | Err(input)) = result;
            results.borrow_mut().push((input.id, result.is_ok()));
            consume(input).await;
        };
        let try_body = async |result| {
            body(result).await;
            Ok::<(), Infallible>(())
        };
        macro_rules! in_its_form {
            ($map:expr) => {
                match form {
                    Awaited => {
                        for result in $map.await {
                            body(result).await;
                        }
                    }
                    FailFast => {
                        for input in $map.fail_fast().await.unwrap().unwrap() {
                            body(Ok(Ok(input))).await;
                        }
                    }
                    Ordered => $map.ordered().for_each(|result| body(result)).await,
                    Unordered => $map.unordered().for_each(|result| body(result)).await,
                    ForEach => $map.for_each(|result| body(result)).await,
                    TryForEach => $map.try_for_each(|result| try_body(result)).await.unwrap(),
                    ForEachMut => $map.for_each_mut(&body).await,
                    TryForEachMut => $map.try_for_each_mut(&try_body).await.unwrap(),
                    ForEachOrdered => $map.for_each_ordered(&body).await,
                    TryForEachOrdered => $map.try_for_each_ordered(&try_body).await.unwrap(),
                    TryFoldOrdered => {
                        let fold = $map.try_fold_ordered((), |(), result| try_body(result));
                        fold.await.unwrap()
                    }
                }
            };
        }
        let source = inputs.iter().copied().inspect(|input| {
            let (at, input) = (self.now(), input.id);
            self.events.borrow_mut().push(Event::Pull { at, input });
        });
        let map = self.hosts.map(source, |input| self.attempt(input));
        let map = map.key_by(|input| input.key);
        if self.plan.has_retries {
            let retry = Retry::new(Backoff::exponential(Duration::ZERO)).attempts(ATTEMPTS as u32);
            let retry =
                retry.when(|input: &Input| Verdict::After(Duration::from_nanos(input.backoff)));
            in_its_form!(map.retry(retry));
        } else {
            in_its_form!(map);
        }

        let mut results = results.take();
        if Form::AS_THEY_FINISH.contains(&form) {
            results.sort();
        }
        let expected = inputs
            .iter()
            .map(|input| (input.id, input.failures < ATTEMPTS));
        assert_eq!(results, Vec::from_iter(expected));
        for input in inputs {
            assert_eq!(
                self.attempts[input.id].get(),
                ATTEMPTS.min(input.failures + 1)
            );
        }
    }
}
