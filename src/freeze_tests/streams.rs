//! Streams that must yield an item, and so leave a pool's queue, while another thread is frozen.

use core::{future::pending, sync::atomic::Ordering::SeqCst, time::Duration};
use std::{sync::Arc, vec::Vec};

use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, Aborted, BoxFuture, abortable},
    stream::BoxStream,
};

use super::{Flag, Meanwhile, Task, at_every_step, freeze};
use crate::{Pool, PoolError, Quota, Slot, clock::ManualClock};

type Timed = Pool<ManualClock>;
type Job = BoxFuture<'static, Result<(), Aborted>>;
type Results<'a> = BoxStream<'a, Result<Result<(), Aborted>, PoolError>>;
type Form = for<'a> fn(&'a Timed, [Job; 2]) -> Results<'a>;
/// What the frozen thread does. It holds the pool's other slot.
type Call = fn(&Timed, &mut Option<Slot<&Timed>>);

const FORMS: [Form; 2] = [
    |pool, jobs| pool.map(jobs, |job| job).unordered().boxed(),
    |pool, jobs| pool.map(jobs, |job| job).inline::<2>().boxed(),
];

/// With a rate the queue makes offers, and with shares it keeps debts.
const POOLS: [fn() -> Timed; 2] = [
    || Pool::builder(2).clock(ManualClock::new()).build(),
    || {
        let builder = Pool::builder(2).shares(3, 2, 1).clock(ManualClock::new());
        builder.rate(Quota::per_hour(1).burst(10)).build()
    },
];

fn each_case(mut case: impl FnMut(Form, fn() -> Timed, Call)) {
    for (form, pool) in FORMS
        .into_iter()
        .flat_map(|form| POOLS.map(|pool| (form, pool)))
    {
        case(form, pool, |pool, _| pool.resume());
        case(form, pool, |_, slot| *slot = None);
    }
}

struct SecondJob {
    has_started: Arc<Flag>,
    end: AbortHandle,
}

/// A stream that is queued for its second job, and whose first has ended.
fn about_to_yield(form: Form, pool: &Timed) -> (Results<'_>, SecondJob) {
    let [(first, end_first), (second, end)] = [(); 2].map(|()| abortable(pending()));
    let has_started = Arc::<Flag>::default();
    let flag = has_started.clone();
    let second = async move {
        flag.0.store(true, SeqCst);
        second.await
    };
    let mut results = form(pool, [first.boxed(), second.boxed()]);
    assert!(Task::start(results.next()).is_some());
    assert_eq!(pool.stats().queued, 1);
    end_first.abort();
    (results, SecondJob { has_started, end })
}

fn load(pool: &Timed) -> (usize, usize) {
    (pool.stats().in_use, pool.stats().queued)
}

#[test]
fn a_stream_that_yields_waits_for_the_owner_and_keeps_nothing() {
    each_case(|form, pool, call| {
        let mut has_waited = false;
        at_every_step(|step| {
            let pool = &pool();
            let mut slot = pool.try_reserve().ok();
            let (mut results, second) = about_to_yield(form, pool);
            let mut behind = Task::start(pool.reserve()).unwrap();
            let frozen = || call(pool, &mut slot);
            let yielding = || assert!(Task::start(results.next()).is_none());
            match freeze(step, Duration::from_millis(20), frozen, yielding).1 {
                Meanwhile::TooLate => return None,
                Meanwhile::Waited => has_waited = true,
                Meanwhile::Returned(()) => {}
            }

            drop(slot);
            assert!(matches!(behind.settle(), Some(Ok(_))), "step {step}");
            let running = usize::from(second.has_started.0.load(SeqCst));
            assert_eq!(load(pool), (running, 0), "step {step}");
            second.end.abort();
            let rest = results.collect::<Vec<_>>().now_or_never();
            assert_eq!(rest.unwrap(), [Ok(Err(Aborted))], "step {step}");
            assert_eq!(load(pool), (0, 0), "step {step}");
            Some(())
        });
        assert!(has_waited);
    });
}
