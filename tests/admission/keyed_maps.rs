//! Maps with keys, and frontiers.

use std::{
    cell::{Cell, RefCell},
    future::ready,
};

use futures_util::{Stream, StreamExt, future::join, stream::FusedStream};
use permit_pool::{
    Frontier, KeyedPool, PerKey, Pool, PoolError::*, Priority, Quota, clock::TokioClock,
};

use crate::{AT_ONCE, MINUTE_APART, keys::Keyed, support::*};

#[test]
fn every_form_looks_past_a_busy_key() {
    let expected = Vec::from_iter((0..20).map(|n| n / 2 * 100).chain([0; 4]));
    for form in [
        "vec",
        "fail_fast",
        "ordered",
        "unordered",
        "for_each",
        "for_each_ordered",
    ] {
        let (sim, starts) = (&Sim::default(), &RefCell::new(vec![u64::MAX; 24]));
        let pool: Keyed = sim.pool(6).keyed(PerKey::new(2));
        let keys = "A".repeat(20) + "BBCC";
        let job = |(index, _): (usize, char)| async move {
            let start = sim.work(100).await;
            starts.borrow_mut()[index] = start;
            Ok::<_, ()>(())
        };
        let map = pool
            .map(keys.chars().enumerate(), job)
            .key_by(|input| input.1);
        match form {
            "vec" => drop(sim.run(map)),
            "fail_fast" => drop(sim.run(map.fail_fast())),
            "ordered" => _ = sim.run(map.ordered().count()),
            "unordered" => _ = sim.run(map.unordered().count()),
            "for_each" => sim.run(map.for_each(|_| ready(()))),
            _ => sim.run(map.for_each_ordered(async |_| {})),
        }
        assert_eq!(starts.take(), expected, "{form}");
        assert_idle(pool.pool());
    }
}

#[test]
fn the_look_ahead_is_bounded_except_for_a_vec_of_known_length() {
    let (sim, pulled) = (&Sim::default(), &Cell::new(0));
    let pool: Keyed = sim.pool(6).keyed(PerKey::new(1));
    let map = |count: usize| {
        let inputs = (0..count).inspect(|_| pulled.set(pulled.get() + 1));
        pool.map(inputs, |_| sim.work(100)).key_by(|_| 'A')
    };
    let mut bounded = Task::waiting(map(100).look_ahead(7));
    assert_eq!(
        (bounded.settle(), pulled.take(), pool.stats().queued),
        (None, 8, 1)
    );
    drop(bounded);
    assert!(
        Task::waiting(map(70_000).unordered().count())
            .settle()
            .is_none()
    );
    assert_eq!(pulled.take(), 65_537);
    assert!(Task::waiting(map(70_000)).settle().is_none());
    assert_eq!(pulled.take(), 70_000);
    assert_idle(pool.pool());
}

#[test]
fn an_ordered_window_does_not_shut_out_an_input_that_waits_for_its_key() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(6).keyed(PerKey::new(1).rate(Quota::per_second(1)));
    let map = pool
        .map("AABCDE".chars(), |_| sim.work(10))
        .key_by(|&key| key)
        .window(3);
    assert_eq!(
        sim.run(map.ordered().collect::<Vec<_>>()),
        [0, 1000, 0, 10, 1010, 1010].map(Ok)
    );
}

#[test]
fn shares_hold_between_the_keys_of_one_map() {
    let (sim, order) = (&Sim::default(), &RefCell::new(String::new()));
    let pool: Keyed = sim.pool(4).keyed(PerKey::new(4));
    pool.set_key('A', PerKey::new(4).share(3));
    let job = |key| {
        order.borrow_mut().push(key);
        sim.work(10)
    };
    sim.run(
        pool.map(['A', 'B'].into_iter().flat_map(|key| [key; 300]), job)
            .key_by(|&key| key),
    );
    assert_eq!(order.borrow()[20..220].matches('A').count(), 150);
    assert_eq!(sim.millis(), 1500);
}

#[test]
fn an_urgent_keyed_map_keeps_its_turn_and_idles_no_slot_while_its_key_is_busy() {
    for (key_limit, expected) in [(4, [30, 30, 30, 30]), (2, [10, 10, 20, 20])] {
        let sim = &Sim::default();
        let pool: Keyed = sim.pool(4).keyed(PerKey::new(key_limit));
        let low = (0..8).map(|_| {
            pool.job()
                .priority(Priority::Low)
                .spawn_limited(sim.work(10))
        });
        let high = || {
            pool.job()
                .priority(Priority::High)
                .map(0..8, |_| sim.work(10))
                .key_by(|_| 'A')
        };
        let (low, _) = sim.run(join(futures_util::future::join_all(low), sim.at(5, high)));
        assert_eq!(low[4..], expected.map(Ok));
    }
}

#[test]
fn the_consumer_of_a_keyed_stream_may_use_the_same_keys() {
    let sim = &Sim::default();
    let pool: Keyed = sim.pool(1).keyed(PerKey::new(1));
    let mut results = pool
        .map("AABB".chars(), |_| sim.work(10))
        .key_by(|&key| key)
        .unordered();
    for round in 0..4 {
        assert_eq!(sim.run(results.next()), Some(Ok(round * 15)));
        assert_eq!(pool.stats().queued, 0);
        drop(pool.job().key(&'B').try_reserve().unwrap());
        assert_eq!(
            sim.run(pool.job().key(&'A').spawn_limited(sim.work(5))),
            Ok(round * 15 + 10)
        );
    }
    assert_eq!(now(results.next()), None);
}

#[test]
fn a_stream_leaves_its_keys_line_to_those_behind_it_as_it_yields() {
    for has_one_key in [true, false] {
        let sim = &Sim::default();
        let pool: Keyed = sim.pool(9).keyed(PerKey::new(1));
        let work = |_| sim.work(10);
        let mut results = match has_one_key {
            true => pool
                .job()
                .key(&'A')
                .map(0..2, work)
                .unordered()
                .boxed_local(),
            false => pool
                .map(0..2, work)
                .key_by(|_| 'A')
                .unordered()
                .boxed_local(),
        };
        drop(Task::waiting(results.next()));
        let mut behind = Task::waiting(pool.job().key(&'A').reserve());
        assert_eq!(pool.key_stats(&'A').queued, 2);
        // So that the stream is still in line as its first job ends.
        pool.pause_key_for(&'A', ms(20)).unwrap();
        assert_eq!(sim.run(results.next()), Some(Ok(0)));
        assert_eq!(pool.stats().queued, 1);
        sim.clock().advance(ms(10));
        drop(behind.finish().unwrap());
        assert_eq!(sim.run(results.collect::<Vec<_>>()), [Ok(20)]);
    }
}

#[test]
fn a_retry_goes_through_its_own_key_and_a_stop_reaches_every_key() {
    let sim = &Sim::default();
    let pool: Keyed = sim
        .pool(9)
        .keyed(PerKey::new(1).rate(Quota::per_second(10)));
    let fail = |_| ready(Err::<(), _>(sim.millis()));
    let results = sim.run(
        pool.map("AB".chars(), fail)
            .key_by(|&key| key)
            .retry(AT_ONCE),
    );
    assert_eq!(results, [Ok(Err(200)); 2]);

    let map = pool
        .map("CCDD".chars(), fail)
        .key_by(|&key| key)
        .retry(MINUTE_APART);
    let (ended, ()) = sim.run(join(
        sim.timed(map),
        sim.call_at(250, || pool.pool().clear()),
    ));
    assert_eq!(ended, (vec![Err(Cleared); 4], 250));
    assert_eq!(pool.stats().between_attempts, 0);
    assert_idle(pool.pool());
}

#[test]
fn a_frontier_ends_when_no_job_can_add_to_it() {
    for is_keyed in [false, true] {
        let (sim, failed) = (&Sim::default(), &RefCell::new([false; 1024]));
        let pool: KeyedPool<usize, _> = sim.pool(8).keyed(PerKey::new(2));
        let visit = |(n, feed): (usize, permit_pool::Feed<usize>)| async move {
            sim.work(if n == 5 { 1000 } else { 10 }).await;
            if n % 3 == 0 && !std::mem::replace(&mut failed.borrow_mut()[n], true) {
                return Err(());
            }
            [2 * n, 2 * n + 1]
                .into_iter()
                .filter(|&child| child < 1024)
                .for_each(|child| feed.push(child).unwrap());
            Ok(())
        };
        let map = pool
            .job()
            .timeout(ms(100))
            .map_stream(Frontier::new([1]), visit);
        let map = map.retry(AT_ONCE).label_by(|input| input.0);
        let mut results = if is_keyed {
            sim.run(map.key_by(|input| input.0 % 7))
        } else {
            sim.run(map)
        };
        results.sort_by_key(|result| result.0);
        let is_lost = |n: usize| n > 5 && n >> (n.ilog2() - 2) == 5;
        let expected = (1..1024)
            .filter(|&n| !is_lost(n))
            .map(|n| (n, if n == 5 { Err(Timeout) } else { Ok(Ok(())) }));
        assert_eq!(results, Vec::from_iter(expected));
        assert_eq!(results.len(), 1023 - 254);
    }
}

#[test]
fn a_frontier_returns_what_it_cannot_take_and_wakes_for_its_last_feed() {
    let mut frontier = Frontier::new([1]).max_queued(1);
    let feed = frontier.feed();
    let full = feed.push(2).unwrap_err();
    assert!(full.is_full());
    assert_eq!(
        (full.to_string().as_str(), full.into_input()),
        ("the frontier is at its bound of 1 inputs", 2)
    );
    let mut all = Task::waiting((&mut frontier).map(|(n, _)| n).collect::<Vec<_>>());
    feed.clone().push(3).unwrap();
    assert_eq!(all.settle(), None);
    drop(feed);
    assert_eq!(all.finish(), [1, 3]);
    drop(all);
    let late = frontier.feed();
    drop(frontier);
    assert!(!late.push(4).unwrap_err().is_full());
}

#[test]
fn a_frontier_is_over_only_when_it_has_neither_inputs_nor_feeds() {
    let figures = |it: &Frontier<u8>| (it.len(), it.is_empty(), it.size_hint(), it.is_terminated());
    let mut frontier = Frontier::new([1, 2]);
    assert_eq!(figures(&frontier), (2, false, (2, None), false));
    let pulled = [(); 2].map(|()| now(frontier.next()).unwrap());
    assert_eq!(figures(&frontier), (0, true, (0, None), false));
    drop(pulled);
    assert_eq!(figures(&frontier), (0, true, (0, Some(0)), true));
}

#[tokio::test]
async fn keyed_maps_whose_closures_borrow_are_send() {
    async fn measure(word: &str, extra: &usize) -> Result<usize, ()> {
        Ok(word.len() + extra)
    }
    let pool: KeyedPool<String, _> = Pool::builder(2)
        .clock(TokioClock::new())
        .build()
        .keyed(PerKey::new(1));
    let task = tokio::spawn(async move {
        let (words, extra) = (["a".to_owned(), "bc".to_owned()], 10);
        let (mut total, mut unstarted) = (0, Vec::new());
        let map = || {
            pool.map(words.iter(), |word| measure(word, &extra))
                .key_by(|word| word.to_string())
        };
        assert_eq!(map().retry(AT_ONCE).await, [Ok(Ok(11)), Ok(Ok(12))]);
        assert_eq!(map().fail_fast().await, Ok(Ok(vec![11, 12])));
        assert_eq!(
            map()
                .on_unstarted(|word| unstarted.push(word))
                .ordered()
                .count()
                .await,
            2
        );
        let mut labelled = map().label_by(|word| word.as_str()).unordered();
        assert_eq!(labelled.next().await, Some(("a", Ok(Ok(11)))));
        drop(labelled);
        map().for_each(|_| async {}).await;
        let mut expected = vec![12, 11];
        map()
            .for_each_ordered(async move |length| assert_eq!(length.unwrap().ok(), expected.pop()))
            .await;
        let labelled = map().label_by(|word| word.as_str());
        let summed = labelled.try_fold_ordered(&mut total, |total, (word, length)| async move {
            *total += word.len() + length.unwrap()?;
            Ok::<_, ()>(total)
        });
        summed.await.unwrap();
        total
    });
    assert_eq!(task.await.unwrap(), 26);
}
