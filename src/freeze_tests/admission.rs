//! A pool whose rate binds: offers, holds, delays and `shutdown`.

use core::{
    sync::atomic::Ordering::SeqCst,
    task::{Context, Waker},
    time::Duration,
};
use std::{sync::Mutex, vec::Vec};

use super::{Task, at_every_step, without_waiting};
use crate::{
    Outcome, Pool, Priority, Quota, Report,
    clock::{Clock, ManualClock},
};

const SECOND: Duration = Duration::from_secs(1);
const RATE: Quota = Quota::per_second(1);

const CALLS: [&str; 9] = [
    "enqueue",
    "urgent arrival",
    "take an offer",
    "report",
    "cancel",
    "pause_for",
    "set_rate",
    "clear",
    "shutdown",
];

#[test]
fn no_call_of_a_pool_with_a_rate_waits_for_a_frozen_thread_and_no_token_is_used_twice() {
    for call in CALLS {
        for (has_token, shuts_down) in [(false, false), (true, false), (true, true)] {
            at_every_step(|step| trial(call, has_token, shuts_down, step));
        }
    }
}

fn trial(call: &str, has_token: bool, shuts_down: bool, step: usize) -> Option<()> {
    let clock = &ManualClock::new();
    let pool = &Pool::builder(3).clock(clock.clone()).rate(RATE).build();
    let mut theirs = pool.try_reserve().ok();
    let starts = &Mutex::new(Vec::from([Duration::ZERO]));
    let start = || starts.lock().unwrap().push(clock.now());
    let job = |priority| {
        let job = pool.job().priority(priority);
        Task::start(job.spawn_limited(async move { start() }))
    };
    let (mut head, mut ours) = (job(Priority::Normal), job(Priority::Low));
    if has_token {
        clock.advance(SECOND);
    }
    let frozen = || {
        match call {
            "enqueue" => return job(Priority::Normal),
            "urgent arrival" => return job(Priority::High),
            "take an offer" => {
                pool.recheck();
                head.take_if(|head| head.poll().is_ready());
            }
            "report" => {
                let report = Report::new(Outcome::Overload).retry_after(SECOND);
                theirs.take()?.finish(report).unwrap();
            }
            "cancel" => head = None,
            "pause_for" => pool.pause_for(SECOND),
            "set_rate" => pool.set_rate(RATE),
            "clear" => pool.clear(),
            _ => pool.shutdown(),
        }
        None
    };
    let meanwhile = || {
        drop(pool.try_admit().inspect(|_| start()));
        ours.take_if(|job| job.poll().is_ready());
        let urgent = job(Priority::High);
        pool.pause();
        pool.pause_for(SECOND);
        pool.resume();
        if shuts_down {
            pool.shutdown();
        }
        (urgent, pool.stats())
    };
    let (latecomer, (urgent, _)) = without_waiting(step, frozen, meanwhile)?;
    drop(theirs);

    // A shutdown must end them all with no help from the clock.
    let seconds = if pool.is_closed() { 0 } else { 5 };
    let mut jobs = [head, ours, latecomer, urgent];
    for second in 0..=seconds {
        clock.advance(SECOND * second.min(1));
        for _ in 0..jobs.len() {
            for job in &mut jobs {
                job.take_if(|job| job.settle().is_some());
            }
        }
    }
    assert!(jobs.iter().all(Option::is_none), "{call}, step {step}");
    let stats = pool.stats();
    assert_eq!((stats.in_use, stats.queued), (0, 0), "{call}, step {step}");
    assert!(Task::start(pool.drain()).is_none());
    let starts = starts.lock().unwrap();
    assert!(
        starts.windows(2).all(|pair| pair[1] - pair[0] >= SECOND),
        "{call}, step {step}: {starts:?}"
    );
    Some(())
}

#[test]
fn a_job_that_turns_an_offer_down_is_counted_once_throughout() {
    at_every_step(|step| {
        let pool = &Pool::builder(3)
            .clock(ManualClock::new())
            .rate(RATE)
            .build();
        drop(pool.try_reserve());
        let mut head = Task::start(pool.reserve()).expect("it has no token");
        pool.recheck();
        let turn_down = || assert!(head.settle().is_none());
        let ((), queued) = without_waiting(step, turn_down, || pool.stats().queued)?;
        assert_eq!(queued, 1, "step {step}");
        Some(())
    });
}

#[test]
fn a_reminded_job_that_is_decided_during_its_poll_is_polled_again() {
    at_every_step(|step| {
        let pool = &Pool::builder(2).clock(ManualClock::new()).build();
        let running = pool.job().weight(2).try_reserve();
        let [_offered, mut job] = [(); 2].map(|()| Task::start(pool.reserve()).unwrap());
        pool.pause_for(SECOND);
        drop(running);
        assert!(job.1.0.swap(false, SeqCst), "it was not reminded");
        // The same waker as before, whose bits are still in the node.
        let waker = Waker::from(job.1.clone());
        let poll = || (job.0.as_mut().poll(&mut Context::from_waker(&waker))).is_ready();
        let (has_ended, ()) = without_waiting(step, poll, || pool.clear())?;
        assert!(has_ended || job.settle().is_some(), "step {step}");
        Some(())
    });
}

#[test]
fn a_job_that_turns_its_offer_down_behind_a_frozen_owner_sets_a_backstop() {
    at_every_step(|step| {
        let clock = ManualClock::new();
        let pool = &Pool::builder(1).clock(clock.clone()).build();
        let running = pool.try_reserve();
        let mut job = Task::start(pool.reserve()).unwrap();
        // With no end to the delay, the job has no other reason to set its alarm.
        pool.pause_for(Duration::MAX);
        drop(running);
        let ((), started) = without_waiting(step, || pool.resume(), || job.poll())?;
        assert!(started.is_pending() && job.settle().is_none());
        clock.advance(SECOND);
        assert!(job.1.0.load(SeqCst), "step {step}");
        Some(())
    });
}
