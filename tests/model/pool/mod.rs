//! Random mixes of every feature of a pool with a clock. After each action the woken tasks are polled,
//! in a random order, until none is left, so a lost wake-up shows as a job that could have started.
//! The starts, the results and the figures are then compared with the model's.

mod draw;
mod generate;
mod model;
mod order;
mod room;
mod scenario;
mod subject;
mod turns;

use std::{collections::BTreeSet, mem, thread, time::Duration};

use permit_pool::Refusals;

use crate::{seeds, support::assert_idle};
use generate::Generator;
use model::{Model, State};
use room::weight;
use scenario::{Ending, Events, Form, Keys};
use subject::{METER_NAMES, Subject};

fn compare_results(model: &mut Model, subject: &Subject) {
    let live = BTreeSet::from_iter(model.jobs.values().map(|job| job.task));
    assert_eq!(live, subject.tasks.keys().copied().collect(), "live tasks");
    let mut seen = subject.seen.borrow_mut();
    let running = Vec::from_iter(model.running().map(|job| job.id));
    assert_eq!(running, Vec::from_iter(seen.running.keys().copied()));

    for owed in mem::take(&mut model.owed) {
        let (result, is_live) = (seen.results.remove(&owed.id), live.contains(&owed.task));
        match (owed.ending, result) {
            (_, None) if is_live && owed.form == Form::Awaited => model.owed.push(owed),
            (None, None) if is_live => model.owed.push(owed),
            (None, None) => assert_eq!(owed.form, Form::ForEach, "no result for {owed:?}"),
            (None, Some(result)) => {
                let is_stop = model.stops.contains(&(owed.task, result));
                assert!(is_stop, "{result:?} for {owed:?}");
            }
            (ending, result) => assert_eq!(ending, result, "job {}", owed.id),
        }
    }
    assert!(seen.results.is_empty(), "unexpected {:?}", seen.results);
}

fn compare_stats(model: &Model, subject: &Subject) {
    let (stats, counts) = (subject.pool.stats(), model.counts);
    assert_eq!(
        (
            model.limit,
            model.running().count(),
            weight(model.running())
        ),
        (stats.limit, stats.running, stats.in_use)
    );
    // A map has one place however many of its retries are due, so they count until they start.
    let between_attempts = model.jobs.values().filter(|job| match job.state {
        State::Queued => job.attempts > 0 && job.options.form != Form::Lone,
        state => matches!(state, State::BackingOff | State::Due(_)),
    });
    assert_eq!(
        (model.places_taken(), between_attempts.count()),
        (stats.queued, stats.between_attempts)
    );
    assert_eq!(
        (counts.completed, counts.cancelled, counts.retries),
        (stats.completed, stats.cancelled, stats.retries)
    );
    assert_eq!(
        (counts.succeeded, counts.failed, counts.overloaded),
        (stats.succeeded, stats.failed, stats.overloaded)
    );
    let (least, actual) = (counts.refusals, stats.refusals);
    let exact = |of: Refusals| [of.queue_full, of.too_heavy, of.queue_timeout, of.too_costly];
    assert_eq!(exact(least), exact(actual));
    let stopped = actual.closed + actual.cleared;
    assert!(
        actual.closed >= least.closed
            && actual.cleared >= least.cleared
            && stopped <= least.closed + least.cleared + counts.optional_refusals,
        "{actual:?} against {counts:?}"
    );
    assert_eq!(exact(least).iter().sum::<u64>() + stopped, stats.refused);
}

fn compare_quotas(model: &Model, subject: &Subject) {
    let pool = &subject.pool;
    let left = |delay| (delay > 0).then(|| Duration::from_nanos(delay));
    assert_eq!(left(model.delay), pool.paused_for());
    assert_eq!(model.rate.map(|rate| rate.tokens()), pool.rate_available());
    for (bucket, meter) in model.meters.iter().zip(METER_NAMES) {
        assert_eq!(Ok(bucket.tokens()), pool.meter_available(meter), "{meter}");
    }
    for (key, own) in model.keys.iter().enumerate() {
        let stats = subject.keyed().key_stats(&key);
        let (running, queued) = (model.running_at(key).count(), model.queued_at(key).count());
        assert_eq!(
            (
                own.settings.limit,
                running,
                weight(model.running_at(key)),
                queued
            ),
            (stats.limit, stats.running, stats.in_use, stats.queued),
            "key {key}"
        );
        assert_eq!(
            (own.bucket.map(|bucket| bucket.tokens()), left(own.delay)),
            (stats.tokens, stats.paused_for),
            "key {key}"
        );
    }
}

fn run(seed: u64, keys: Keys) {
    let mut generator = Generator::new(seed, keys);
    let mut subject = Subject::new(&generator.setup, seed);
    let mut model = Model::new(generator.setup.clone());
    let setup = generator.setup.clone();
    let mut history = scopeguard::guard(Vec::new(), |history| {
        if thread::panicking() {
            for (step, (action, events)) in (1..).zip(history) {
                println!("{step}: {action:?} led to {events:?}");
            }
            println!("seed {seed}: {setup:?}");
        }
    });
    while model.step < 200 && !(model.is_closed && model.jobs.is_empty()) {
        let action = generator.next(&model, subject.next_alarm());
        history.push((action.clone(), Events::default()));
        let events = subject.step(&action);
        history[model.step].1.clone_from(&events);
        let was_shed = |id| subject.seen.borrow().results.get(&id) == Some(&Ending::QueueFull);
        model = model
            .follow(&action, events, was_shed)
            .unwrap_or_else(|why| panic!("{why}"));
        compare_results(&mut model, &subject);
        compare_stats(&model, &subject);
        compare_quotas(&model, &subject);
    }
    subject.tasks.clear();
    assert_idle(&subject.pool);
    assert_eq!(subject.next_alarm(), None, "a timer outlived its job");
}

#[test]
fn a_pool_with_a_clock_agrees_with_the_model() {
    seeds(200).for_each(|seed| run(seed, Keys::None));
}

#[test]
fn a_keyed_pool_whose_jobs_have_no_keys_agrees_with_the_model() {
    seeds(200).for_each(|seed| run(seed, Keys::Unused));
}

#[test]
fn a_keyed_pool_agrees_with_the_model() {
    seeds(500).for_each(|seed| run(seed, Keys::Used));
}

/// These have failed a pool in which the order of starts followed the order of polls.
#[test]
fn a_keyed_pool_agrees_with_the_model_in_rare_orders() {
    for seed in [60_375, 110_338, 112_383, 123_344, 214_743, 245_197, 256_521] {
        run(seed, Keys::Used);
    }
    run(9_608, Keys::Unused);
}
