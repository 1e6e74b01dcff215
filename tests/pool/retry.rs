use std::{cell::RefCell, future::ready, time::Duration};

use futures_util::future::{join, join_all};
use permit_pool::{Backoff, Pool, PoolError, Quota, Retry, Verdict, job::RetryWhen};

use crate::support::*;

const FROM_100: Retry = Retry::new(Backoff::exponential(ms(100)).jitter(false)).attempts(u32::MAX);

/// When an always failing job is tried, and when it gives up. Its error is the attempt's number.
fn tries(retry: Retry<impl RetryWhen<usize>>) -> (Vec<u64>, u64) {
    let (sim, mut tries) = (Sim::default(), Vec::new());
    let result = sim.run(sim.pool(1).retry(retry, || {
        tries.push(sim.millis());
        ready(Err::<(), _>(tries.len()))
    }));
    assert_eq!(result, Ok(Err(tries.len())));
    (tries, sim.millis())
}

#[test]
fn attempts_the_time_limit_and_the_verdict_each_end_the_retries() {
    let one_second = FROM_100.time_limit(ms(1000));
    assert_eq!(tries(one_second), (vec![0, 100, 300, 700], 700));
    assert_eq!(
        tries(FROM_100.time_limit(ms(300))),
        (vec![0, 100, 300], 300)
    );
    assert_eq!(tries(FROM_100.attempts(2)), (vec![0, 100], 100));
    let asks_once = |&n: &usize| {
        if n == 1 {
            Verdict::After(ms(650))
        } else {
            Verdict::Backoff
        }
    };
    assert_eq!(tries(one_second.when(asks_once)), (vec![0, 650, 850], 850));
    assert_eq!(
        tries(one_second.when(|_: &usize| Verdict::Stop)),
        (vec![0], 0)
    );
    assert_eq!(
        tries(FROM_100.when(|_: &usize| Verdict::After(Duration::MAX))),
        (vec![0], 0)
    );
    assert!(
        panic_message(|| FROM_100.attempts(0)).starts_with("a retry's attempts must be from 1")
    );
}

#[test]
fn the_backoff_stops_at_its_cap_after_any_number_of_failures() {
    let backoff = Backoff::exponential(ms(50)).max(ms(2000));
    let late = [32, 64, 65, 1100, u32::MAX];
    assert_eq!(late.map(|n| backoff.jitter(false).delay(n)), [ms(2000); 5]);
    let jittered = late.map(|n| backoff.seed(1).delay(n));
    assert!(
        jittered.iter().all(|&delay| delay <= ms(2000))
            && jittered.windows(2).all(|pair| pair[0] != pair[1])
    );
    assert_eq!(
        Backoff::exponential(ms(50)).jitter(false).delay(99),
        ms(60_000)
    );
    for base in [ms(60_500), ms(90_000)] {
        assert_eq!(Backoff::exponential(base).jitter(false).delay(2), base);
    }
    assert_eq!(backoff.max(Duration::MAX).delay(u32::MAX), Duration::MAX);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn jitter_spreads_jobs_over_the_whole_delay_and_repeats_only_with_a_seed() {
    let second_tries = |backoff| {
        let sim = Sim::default();
        let pool = sim.pool(1000);
        let job = |_| {
            pool.retry(Retry::new(backoff).attempts(2), || {
                ready(Err::<(), _>(sim.millis()))
            })
        };
        sim.run(join_all((0..1000).map(job)))
            .into_iter()
            .map(|end| end.unwrap().unwrap_err())
            .collect::<Vec<_>>()
    };
    let backoff = Backoff::exponential(ms(1000));
    let seeded = second_tries(backoff.seed(1));
    for quarter in 0..4 {
        assert!((200..300).contains(&seeded.iter().filter(|&&at| at / 250 == quarter).count()));
    }
    assert_eq!(seeded, second_tries(backoff.seed(1)));
    assert_ne!(seeded, second_tries(backoff.seed(2)));
    assert_ne!(second_tries(backoff), second_tries(backoff));
}

#[test]
fn a_sleeping_retry_holds_no_slot_and_queues_again() {
    let sim = &Sim::default();
    let pool = sim.pool(1);
    let flaky = pool.retry(FROM_100, || async {
        Some(sim.work(10).await).filter(|&at| at > 0).ok_or(())
    });
    assert_eq!(
        sim.run(join(flaky, pool.spawn_limited(sim.work(500)))),
        (Ok(Ok(510)), Ok(10))
    );
}

#[test]
fn each_attempt_takes_a_token_and_a_timed_out_one_is_retried() {
    let (sim, tries) = (&Sim::default(), &RefCell::new(Vec::new()));
    let pool = Pool::builder(1)
        .clock(sim.clock())
        .rate(Quota::per_second(1))
        .build();
    let slow = || async {
        tries.borrow_mut().push(sim.millis());
        Ok::<_, ()>(sim.work(60).await)
    };
    assert_eq!(
        sim.run(pool.job().timeout(ms(50)).retry(FROM_100.attempts(3), slow)),
        Err(PoolError::Timeout)
    );
    assert_eq!(*tries.borrow(), [0, 1000, 2000]);
}

#[test]
fn retries_are_one_job_to_close_and_drain_and_any_other_pool_error_ends_them() {
    let sim = &Sim::default();
    let pool = Pool::builder(1).clock(sim.clock()).max_queued(0).build();
    let job = || pool.retry(FROM_100.attempts(3), || ready(Err::<(), _>(sim.millis())));
    let mut shed = Task::waiting(job());
    let slot = pool.try_reserve().unwrap();
    sim.0.advance(ms(100));
    assert_eq!(shed.finish(), Err(PoolError::QueueFull));
    drop(slot);

    let accepted = job();
    pool.close();
    let drained = async {
        pool.drain().await;
        sim.millis()
    };
    assert_eq!(sim.run(join(drained, accepted)), (400, Ok(Err(400))));
    assert_eq!((pool.stats().completed, pool.stats().refused), (2, 1));
}

#[test]
fn each_attempt_borrows_the_radio_even_after_one_has_timed_out() {
    struct Radio(Sim, Vec<u64>);
    impl Radio {
        async fn send(&mut self, frame: &str) -> Result<usize, ()> {
            self.1.push(self.0.millis());
            self.0.work(if self.1.len() == 1 { 999 } else { 10 }).await;
            (self.1.len() == 3).then_some(frame.len()).ok_or(())
        }
    }
    let sim = Sim::default();
    let (pool, mut radio) = (sim.pool(1), Radio(sim.clone(), Vec::new()));
    let job = pool.job().timeout(ms(50));
    let sent = sim.run(job.retry_mut(FROM_100, async || radio.send("ping").await));
    assert_eq!((sent, radio.1), (Ok(Ok(4)), vec![0, 150, 360]));
    assert_idle(&pool);
}

#[test]
fn a_retry_that_borrows_is_accepted_when_it_is_made() {
    let pool = Sim::default().pool(1);
    let send = || pool.retry_mut(FROM_100, async || Ok::<_, ()>(7));
    let (accepted, dropped) = (send(), send());
    pool.close();
    let mut drain = Task::waiting(pool.drain());
    assert_eq!(
        (now(send()), now(accepted)),
        (Err(PoolError::Closed), Ok(Ok(7)))
    );
    drain.assert_waiting();
    drop(dropped);
    drain.finish();
}
