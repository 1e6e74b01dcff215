//! Under loom a page of wake-up bits holds two jobs.

use std::{
    cell::RefCell,
    future::poll_fn,
    rc::Rc,
    sync::atomic::Ordering::Relaxed,
    task::{Poll, Waker},
};

use futures_util::StreamExt;
use loom::{sync::atomic::AtomicBool, thread::JoinHandle};
use permit_pool::{Pool, PoolError};

use crate::support::*;

/// Jobs that wait for a Relaxed flag, so that only the wake-up can make it visible.
struct Jobs {
    is_done: Vec<AtomicBool>,
    wakers: RefCell<Vec<Option<Waker>>>,
}

impl Jobs {
    fn new(count: usize) -> Rc<Self> {
        let is_done = (0..count).map(|_| AtomicBool::new(false)).collect();
        Rc::new(Self {
            is_done,
            wakers: vec![None; count].into(),
        })
    }

    fn job(&self, n: usize) -> impl Future<Output = usize> {
        poll_fn(move |cx| {
            self.wakers.borrow_mut()[n] = Some(cx.waker().clone());
            if self.is_done[n].load(Relaxed) {
                Poll::Ready(n)
            } else {
                Poll::Pending
            }
        })
    }

    fn waker(&self, n: usize) -> Waker {
        self.wakers.borrow()[n].clone().unwrap()
    }

    fn finish(&self, n: usize) {
        self.is_done[n].store(true, Relaxed);
        self.waker(n).wake();
    }

    fn finish_elsewhere(self: &Rc<Self>, jobs: &'static [usize]) -> JoinHandle<()> {
        spawn(self, move |this| jobs.iter().for_each(|&n| this.finish(n)))
    }
}

fn finish_from_threads(count: usize, threads: &[&'static [usize]]) {
    let (pool, jobs) = (Pool::new(count + 1), Jobs::new(count));
    let map = Task::waiting(pool.map(0..count, |n| jobs.job(n)));
    let threads: Vec<_> = threads
        .iter()
        .map(|some| jobs.finish_elsewhere(some))
        .collect();
    assert!(map.finish().into_iter().eq((0..count).map(Ok)));
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
}

#[test]
fn wakes_on_one_page_against_polling() {
    model(3, || finish_from_threads(2, &[&[0], &[1]]));
}

#[test]
fn wakes_on_two_pages_against_polling() {
    model(3, || finish_from_threads(3, &[&[2, 0], &[1]]));
}

#[test]
fn a_page_is_pushed_again_against_being_visited() {
    model(4, || finish_from_threads(3, &[&[2, 0, 1]]));
}

#[test]
fn a_stale_waker_against_the_reuse_of_its_entry() {
    model(3, || {
        let (pool, jobs) = (Pool::new(1), Jobs::new(2));
        let mut map = Task::waiting(pool.map(0..2, |n| jobs.job(n)));
        let stale = jobs.waker(0);
        jobs.finish(0);
        let waker = loom::thread::spawn(|| stale.wake());
        assert!(map.poll().is_pending());
        let finisher = jobs.finish_elsewhere(&[1]);
        waker.join().unwrap();
        finisher.join().unwrap();
        assert_eq!(map.wait(), [Ok(0), Ok(1)]);
    });
}

#[test]
fn dropping_the_map_against_a_wake_and_a_loose_job() {
    model(3, || {
        let (pool, jobs) = (Rc::new(Pool::new(1)), Jobs::new(2));
        let map = Task::waiting(pool.map(0..2, |n| jobs.job(n)));
        let finisher = jobs.finish_elsewhere(&[0]);
        let loose = spawn(&pool, |pool| {
            block_on(pool.spawn_limited(async {})).unwrap()
        });
        drop(map);
        finisher.join().unwrap();
        loose.join().unwrap();
        assert_eq!((pool.stats().running, pool.stats().queued), (0, 0));
    });
}

fn stop_against_a_map_that_queues(stop: fn(&Pool), error: PoolError) {
    let (pool, jobs) = (Rc::new(Pool::new(2)), Jobs::new(3));
    let _busy = pool.try_reserve().unwrap();
    let mut map = Task::waiting(pool.map(0..3, |n| jobs.job(n)));
    // The next poll starts a job in the freed slot, and queues for another.
    jobs.finish(0);
    let stopper = spawn(&pool, stop);
    let early = map.poll();
    stopper.join().unwrap();
    assert_eq!(pool.stats().queued, 0);
    let second = match jobs.wakers.borrow()[1] {
        Some(_) => Ok(1),
        None => Err(error),
    };
    let results = match early {
        Poll::Ready(results) => results,
        Poll::Pending => {
            if second.is_ok() {
                jobs.finish(1);
            }
            map.wait()
        }
    };
    assert_eq!(results, [Ok(0), second, Err(error)]);
}

#[test]
fn close_against_a_map_that_queues() {
    model(3, || {
        stop_against_a_map_that_queues(Pool::close, PoolError::Closed)
    });
}

#[test]
fn clear_against_a_map_that_queues() {
    model(3, || {
        stop_against_a_map_that_queues(Pool::clear, PoolError::Cleared)
    });
}

/// The stream is queued for its second job as it yields its first, while another thread adds a slot.
#[test]
fn a_stream_yields_against_a_grant_and_leaves_its_slots_to_the_consumer() {
    model(4, || {
        let (pool, jobs) = (Rc::new(Pool::new(1)), Jobs::new(2));
        let mut results = Box::pin(pool.map(0..2, |n| jobs.job(n)).inline::<2>());
        let mut first = Task::waiting(results.next());
        jobs.finish(0);
        let other = spawn(&pool, |pool| pool.set_limit(2));
        assert_eq!(first.poll(), Poll::Ready(Some(Ok(0))));
        drop(first);
        let has_started = jobs.wakers.borrow()[1].is_some();
        let all_that_is_free = pool.job().weight(2 - u32::from(has_started));
        // It is too heavy if it comes before the growth.
        let result = block_on(all_that_is_free.spawn_limited(async {}));
        assert!(matches!(result, Ok(()) | Err(PoolError::TooHeavy { .. })));
        drop(results);
        other.join().unwrap();
        assert_eq!((pool.stats().in_use, pool.stats().queued), (0, 0));
        assert!(pool.job().weight(2).try_reserve().is_ok());
    });
}
