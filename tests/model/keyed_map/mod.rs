//! Keyed maps in every form on the heap, against an ideal scheduler.

mod ideal;
mod plan;
mod rig;

use futures_util::future::join;

use crate::{seeds, support::assert_idle};
use plan::{ATTEMPTS, Input, Plan};
use rig::{Form, Rig};

/// A key that had filled up takes the turn that it kept, and then may win a tie for the next.
const MOST_PASSES: usize = 2;

fn forms() -> impl ExactSizeIterator<Item = Form> {
    [&Form::IN_ORDER[..], &Form::AS_THEY_FINISH]
        .concat()
        .into_iter()
}

/// `fail_fast` would drop the other jobs at an input's last failure, so its inputs all succeed.
fn plan(seed: u64, forms: &[Form]) -> Plan {
    println!("seed {seed}, {forms:?}");
    let mut plan = Plan::new(seed, forms.len());
    for input in plan
        .inputs
        .iter_mut()
        .filter(|input| forms[input.map] == Form::FailFast)
    {
        input.failures %= ATTEMPTS;
    }
    plan
}

/// Returns the most starts of one key that another sat through.
fn assert_ideal(rig: &Rig) -> usize {
    let most_passes = ideal::follow(rig.plan, &rig.events.take());
    assert_idle(rig.hosts.pool());
    most_passes
}

#[test]
fn every_form_starts_each_attempt_when_an_ideal_scheduler_would() {
    for (seed, form) in seeds(30).flat_map(|seed| forms().map(move |form| (seed, form))) {
        let plan = plan(seed, &[form]);
        let rig = Rig::new(&plan);
        rig.sim.run(rig.map(0, form, &async |_| {}));
        assert!(assert_ideal(&rig) <= MOST_PASSES);
    }
}

#[test]
fn two_maps_on_the_same_keys_leave_no_room_unused() {
    for seed in seeds(250) {
        let mut random = fastrand::Rng::with_seed(!seed);
        let forms = [(); 2].map(|()| random.choice(forms()).unwrap());
        let plan = plan(seed, &forms);
        let (rig, ignore) = (Rig::new(&plan), async |_| {});
        rig.sim.run(join(
            rig.map(0, forms[0], &ignore),
            rig.map(1, forms[1], &ignore),
        ));
        let most_passes = assert_ideal(&rig);
        // The other map gets the slot that a stream gives up at each yield.
        let is_stream = |form| matches!(form, Form::Ordered | Form::Unordered);
        assert!(most_passes <= MOST_PASSES || forms.into_iter().any(is_stream));
    }
}

#[test]
fn a_streams_consumer_waits_for_nothing_but_its_keys_token() {
    for seed in seeds(200) {
        for form in [Form::Ordered, Form::Unordered] {
            let plan = plan(seed, &[form]);
            let rig = Rig::new(&plan);
            let has_room = |key: usize| rig.by_key[key].inside() < plan.keys[key].0;
            let consume = async |input: Input| {
                assert!(
                    rig.overall.inside() < plan.limit,
                    "the item's slot is in use"
                );
                assert!(has_room(input.key) || form == Form::Ordered);
                // The stream's running jobs stand still, so a key that they fill is out of reach.
                let keys = [input.id % plan.keys.len(), input.key].into_iter();
                for key in keys.filter(|&key| has_room(key)) {
                    let wait = match (rig.hosts.key_stats(&key).tokens, plan.keys[key].1) {
                        (Some(0), Some(rate)) => rate.period,
                        _ => 0,
                    };
                    let latest = rig.now() + wait;
                    let job = rig.hosts.job().key(&key).spawn_limited(async {
                        assert!(rig.now() <= latest);
                        rig.work(key, None, input.backoff / 4).await;
                    });
                    assert_eq!(job.await, Ok(()));
                }
            };
            rig.sim.run(rig.map(0, form, &consume));
            assert_idle(rig.hosts.pool());
        }
    }
}

#[test]
fn a_consumer_gets_its_items_key_beside_another_map() {
    for seed in seeds(200) {
        for form in [Form::Unordered, Form::ForEach, Form::ForEachOrdered] {
            let plan = plan(seed, &[form, Form::Awaited]);
            let (rig, ignore) = (Rig::new(&plan), async |_| {});
            let consume = async |Input { key, backoff, .. }| {
                let job = rig.hosts.job().key(&key);
                assert_eq!(
                    job.spawn_limited(rig.work(key, None, backoff / 4)).await,
                    Ok(())
                );
            };
            rig.sim.run(join(
                rig.map(0, form, &consume),
                rig.map(1, Form::Awaited, &ignore),
            ));
            assert_idle(rig.hosts.pool());
        }
    }
}
