//! What happens around the job under test.

use std::collections::BTreeSet;

use permit_pool::Priority;

use crate::{executor::*, foreign::*, world::*};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scene {
    Uncontended,
    /// Other jobs are running, and are queued ahead of it and behind it.
    BehindSlots,
    /// The same, and the buckets are empty. So too in those that follow.
    BehindTokens,
    Dropped,
    Cancelled,
    TimedOut,
    Cleared,
    ShutDown,
}

impl Scene {
    const ALL: [Self; 8] = [
        Self::Uncontended,
        Self::BehindSlots,
        Self::BehindTokens,
        Self::Dropped,
        Self::Cancelled,
        Self::TimedOut,
        Self::Cleared,
        Self::ShutDown,
    ];
}

/// Where a way is tried. A pool without keys admits through its queue, and one with keys through its scheduler.
#[derive(Clone, Copy, PartialEq)]
pub enum Pools {
    Keyed,
    Both,
}

/// One way into the pool.
pub struct Way {
    pub enter: fn(&World) -> Boxed<'_>,
    /// How many attempts it makes in a free pool.
    pub starts: u32,
    /// The kinds of its own code that must be seen to panic, besides the clock and the wakers.
    pub calls: &'static [&'static str],
}

const OF_EVERY_STORY: [&str; 7] = [
    "Clock::now",
    "Sleep::drop",
    "Sleep::poll",
    "Timer::sleep_until",
    "Waker::clone",
    "Waker::drop",
    "Waker::wake",
];

impl Way {
    pub fn survives(self, pools: Pools) {
        self.survives_in_a_pool(true);
        if pools == Pools::Both {
            self.survives_in_a_pool(false);
        }
    }

    fn survives_in_a_pool(&self, has_keys: bool) {
        let mut panicked_in = BTreeSet::new();
        for scene in Scene::ALL {
            println!("{scene:?}, has_keys: {has_keys}");
            panicked_in.extend(panic_in_turn(|| self.story(scene, has_keys)));
        }
        // A scheduler asks for the tick only as it is made.
        let tick = (!has_keys).then_some(&"Timer::tick");
        for name in OF_EVERY_STORY.iter().chain(tick).chain(self.calls) {
            assert!(panicked_in.contains(name), "no panic in {name}");
        }
    }

    fn story(&self, scene: Scene, has_keys: bool) {
        let mut world = safely(|| World::new(has_keys));
        match scene {
            Scene::Uncontended | Scene::BehindSlots => world.clock.0.advance(20 * SECOND),
            Scene::Cancelled => world.cancels_at = 4 * SECOND,
            Scene::TimedOut => world.queue_timeout = SECOND,
            _ => {}
        }
        self.play(&world, scene);
        safely(|| drop(world));
    }

    fn play(&self, world: &World, scene: Scene) {
        let mut executor = Executor::default();
        let other = |key: Option<usize>, priority| match key.filter(|_| world.has_keys()) {
            Some(key) => {
                let job = world.keyed().job().key(&KEYS[key]).priority(priority);
                boxed(
                    job.cost(BYTES, ESTIMATE)
                        .spawn_limited(world.work(Some(key))),
                )
            }
            None => {
                let job = world.pool().job().priority(priority);
                boxed(job.cost(BYTES, ESTIMATE).spawn_limited(world.work(None)))
            }
        };
        let mut arrive = || {
            if scene != Scene::Uncontended {
                executor.spawn("first", || other(None, Priority::Normal));
                executor.spawn("second", || other(Some(0), Priority::Normal));
            }
            executor.spawn("subject", || (self.enter)(world));
            if scene != Scene::Uncontended {
                executor.spawn("same key", || other(Some(0), Priority::Normal));
                executor.spawn("less urgent", || other(None, Priority::Low));
            }
            executor.poll_all();
        };
        // The later scenes begin as `BehindTokens` does.
        match scene {
            Scene::Uncontended | Scene::BehindSlots | Scene::BehindTokens => arrive(),
            _ => safely(arrive),
        }

        let mut has_looked = false;
        for second in 0..40 {
            // At once, because the next job to end would make up for a wake-up that was lost.
            executor.settle();
            if has_panicked() && !std::mem::replace(&mut has_looked, true) {
                assert_nobody_was_left_asleep(world, &mut executor);
            }
            if executor.waiting().is_empty() {
                break;
            }
            match (second, scene) {
                (2, Scene::Dropped) => executor.cancel("subject"),
                (4, Scene::Cleared) => _ = attempt(|| world.pool().clear()),
                (4, Scene::ShutDown) => _ = attempt(|| world.pool().shutdown()),
                _ => _ = attempt(|| world.clock.0.advance(SECOND)),
            }
        }
        assert_eq!(executor.waiting(), [""; 0]);

        let has_panicked = has_panicked();
        if scene == Scene::Uncontended && !has_panicked {
            assert_eq!(world.starts(), self.starts);
        }
        safely(|| {
            world.assert_nothing_is_held(has_panicked);
            executor.poll_and_drop_the_panicked();
            world.assert_nothing_is_held(has_panicked);
            if !world.pool().is_closed() {
                world.assert_all_can_be_had();
            }
        });
    }
}

fn assert_nobody_was_left_asleep(world: &World, executor: &mut Executor<'_>) {
    let progress = |executor: &Executor<'_>| (world.starts(), executor.waiting().len());
    let before = progress(executor);
    world.recheck();
    executor.poll_all();
    executor.settle();
    assert_eq!(progress(executor), before, "a wake-up was lost");
}
