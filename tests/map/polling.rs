//! Which jobs are polled, and when the map yields.

use std::{
    cell::{Cell, RefCell},
    future::{poll_fn, ready},
    task::{Poll, Waker},
};

use futures_util::StreamExt;
use permit_pool::Pool;

use crate::{for_each_stream, support::*};

/// Jobs that keep their wakers, count their polls and finish when told to.
#[derive(Default)]
struct Probes {
    wakers: RefCell<Vec<(usize, Waker)>>,
    may_finish: Cell<Option<usize>>,
}

impl Probes {
    fn job(&self, n: usize) -> impl Future<Output = usize> {
        poll_fn(move |cx| {
            self.wakers.borrow_mut().push((n, cx.waker().clone()));
            if self.may_finish.get() == Some(n) {
                Poll::Ready(n)
            } else {
                Poll::Pending
            }
        })
    }

    fn polled(&self) -> Vec<usize> {
        self.wakers.take().into_iter().map(|(n, _)| n).collect()
    }
}

#[test]
fn jobs_that_wake_themselves_do_not_hold_the_thread_or_starve_each_other() {
    for count in [1, 300] {
        let (pool, polls, done) = (
            Pool::new(300),
            &RefCell::new(vec![0; count]),
            &Cell::new(false),
        );
        let job = |n: usize| {
            poll_fn(move |cx| {
                polls.borrow_mut()[n] += 1;
                cx.waker().wake_by_ref();
                if done.get() {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            })
        };
        let mut map = Task::new(pool.map(0..count, job));
        for _ in 0..30 {
            let before: usize = polls.borrow().iter().sum();
            assert!(map.poll().is_pending() && map.is_woken());
            assert!(polls.borrow().iter().sum::<usize>() - before <= count.min(128));
        }
        assert!(polls.borrow().iter().all(|&polls| polls >= 5));
        done.set(true);
        assert_eq!(map.finish().len(), count);
    }
}

/// Otherwise quick jobs would run one at a time, each paying for a wake-up of the whole map.
#[test]
fn jobs_that_yield_are_all_started_before_any_is_polled_again() {
    let (pool, started) = (Pool::new(8), &Cell::new(0));
    let job = |_| async move {
        started.set(started.get() + 1);
        smol::future::yield_now().await;
        started.get()
    };
    assert_eq!(Task::waiting(pool.map(0..8, job)).finish(), [Ok(8); 8]);
}

#[test]
fn endless_ready_inputs_yield_and_do_not_starve_a_woken_job() {
    let pool = Pool::new(2);
    let mut endless = Task::new(pool.map(0.., ready).for_each(|_| async {}));
    assert!(endless.poll().is_pending() && endless.is_woken());
    drop(endless);

    let first_yields = |n| async move {
        if n == 0 {
            smol::future::yield_now().await;
        }
        n
    };
    let results = now(pool
        .map(0.., first_yields)
        .unordered()
        .take(4)
        .collect::<Vec<_>>());
    assert!(results.contains(&Ok(0)));
}

#[test]
fn only_the_woken_job_is_polled() {
    let (count, probes) = (many(10_000), Probes::default());
    let pool = Pool::new(count);
    let mut map = Task::waiting(pool.map(0..count, |n| probes.job(n)));
    assert!(map.settle().is_none());
    let wakers = probes.wakers.take();
    assert_eq!(wakers.len(), count);
    for n in [count - 1, 0, count / 2] {
        wakers[n].1.wake_by_ref();
        assert!(map.is_woken());
        map.assert_waiting();
        assert_eq!((probes.polled(), map.is_woken()), (vec![n], false));
    }
}

#[test]
fn a_stale_waker_costs_a_spurious_poll_at_worst() {
    let (pool, probes) = (Pool::new(1), Probes::default());
    let wake_elsewhere =
        |waker: &Waker| std::thread::scope(|scope| _ = scope.spawn(|| waker.wake_by_ref()));
    probes.may_finish.set(Some(0));
    let mut map = Task::waiting(pool.map(0..2, |n| probes.job(n)));
    let stale = probes.wakers.take().remove(0).1;
    wake_elsewhere(&stale);
    assert!(map.settle().is_none());
    assert_eq!(probes.polled(), [1]);
    drop(map.future);
    assert_eq!(map.wakes.clones(), 0);
    wake_elsewhere(&stale);
    assert_idle(&pool);
}

#[test]
fn a_stream_wakes_the_task_that_polled_it_last() {
    for_each_stream!(
        {
            let (pool, sim) = (Pool::new(1), Sim::default());
        },
        results = pool.map(0..2, |_| sim.work(10)),
        {
            drop(Task::waiting(results.next()));
            let mut second = Task::waiting(results.next());
            sim.0.advance(ms(10));
            assert_eq!(second.finish(), Some(Ok(0)));
        }
    );
}

#[test]
fn an_inline_map_hands_on_the_tasks_own_waker_and_rests_at_any_size() {
    let (pool, probes) = (Pool::new(200), Probes::default());
    let mut map = Task::waiting(pool.map(0..200, |n| probes.job(n)).inline::<200>().count());
    assert!(map.settle().is_none());
    probes.wakers.take();
    map.assert_waiting();
    assert_eq!((map.wakes.clones(), map.is_woken()), (200, false));
}

#[test]
fn inputs_that_are_all_refused_do_not_hold_the_thread() {
    let pool = Pool::new(1);
    let map = Task::waiting(pool.job().weight(2).map(0..1000, ready));
    assert_eq!((pool.stats().refused, map.is_woken()), (128, true));
}

#[test]
fn an_inline_map_polls_its_first_job_first() {
    let (sim, pool) = (&Sim::default(), Pool::new(4));
    let job = |n| async move {
        sim.work(10).await;
        n
    };
    let results = pool.map(0..4, job).inline::<4>();
    assert_eq!(sim.run(results.collect::<Vec<_>>()), [0, 1, 2, 3].map(Ok));
}
