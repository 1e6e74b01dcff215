//! Each form of map, with and without keys.

use std::future::ready;

use futures_util::StreamExt;
use permit_pool::Frontier;

use crate::{
    executor::boxed,
    foreign::*,
    story::{Pools, Way},
    world::*,
};

/// Each is its job's key, in a keyed map. The third has to wait for the first.
const INPUTS: [usize; 3] = [1, 0, 1];

/// Where `form!` tries a map, unless its module says otherwise.
const POOLS: Pools = Pools::Keyed;

/// Gives a map over `INPUTS` every closure.
macro_rules! map {
    ($world:ident, $job:expr, $key:expr, $output:expr) => {
        $world
            .options($job)
            .report($world.reporter())
            .map(INPUTS.into_iter().inspect(|_| call("next")), move |input| {
                $world.start_work($key(input), $output)
            })
            .weight_by(|_| answer("weight_by", 1))
            .cost_by(BYTES, |_| answer("cost_by", ESTIMATE))
            .on_unstarted(|_| call("on_unstarted"))
    };
}

macro_rules! plain {
    ($world:ident, $output:expr) => {
        map!($world, $world.pool().job(), |_| None, $output)
    };
}

macro_rules! keyed {
    ($world:ident, $output:expr) => {
        map!($world, $world.keyed().job(), Some, $output)
            .key_by(|&input| ForeignKey(answer("key_by", input)))
    };
}

fn answer<T>(name: &'static str, value: T) -> T {
    call(name);
    value
}

macro_rules! form {
    ($name:ident, $starts:literal, [$($calls:literal),*], |$world:ident| $future:expr) => {
        #[test]
        fn $name() {
            Way {
                enter: |$world| boxed($future),
                starts: $starts,
                calls: &[
                    "Signal::poll", "cost_by", "make", "next", "on_unstarted", "report", "weight_by",
                    $($calls),*
                ],
            }
            .survives(POOLS);
        }
    };
}

macro_rules! heap_forms {
    ($map:ident) => {
        form!(awaited, 3, ["label_by"], |world| {
            $map!(world, Ok(())).label_by(|_| call("label_by"))
        });
        form!(retried, 6, ["when"], |world| {
            $map!(world, Err(())).retry(twice())
        });
        form!(fail_fast, 3, [], |world| $map!(world, Ok(())).fail_fast());
        form!(ordered, 3, [], |world| {
            $map!(world, Ok(())).ordered().count()
        });
        form!(unordered, 3, [], |world| {
            $map!(world, Ok(())).unordered().count()
        });
        form!(for_each, 3, ["body"], |world| {
            $map!(world, Ok(())).for_each(|_| ready(answer("body", ())))
        });
        form!(try_for_each, 3, ["body"], |world| {
            $map!(world, Ok(()))
                .try_for_each(|result| async move { answer("body", result.map(drop)) })
        });
        form!(for_each_mut, 3, ["body"], |world| {
            $map!(world, Ok(())).for_each_mut(async |_| call("body"))
        });
        form!(try_for_each_mut, 3, ["body"], |world| {
            $map!(world, Ok(())).try_for_each_mut(async |result| answer("body", result.map(drop)))
        });
        form!(for_each_ordered, 3, ["body"], |world| {
            $map!(world, Ok(())).for_each_ordered(async |_| call("body"))
        });
        form!(try_for_each_ordered, 3, ["body"], |world| {
            $map!(world, Ok(()))
                .try_for_each_ordered(async |result| answer("body", result.map(drop)))
        });
    };
}

mod without_keys {
    use super::*;

    const POOLS: Pools = Pools::Both;

    heap_forms!(plain);
    form!(inline, 6, ["when"], |world| {
        plain!(world, Err(())).retry(twice()).inline::<2>().count()
    });
}

mod by_key {
    use super::*;

    heap_forms!(keyed);
}

form!(of_one_key, 3, [], |world| {
    map!(
        world,
        world.keyed().job().key(&KEYS[0]),
        |_| Some(0),
        Ok(())
    )
});

#[test]
fn a_frontier() {
    Way {
        enter: |world| {
            let job = world.options(world.keyed().job());
            let map = job.map_stream(Frontier::new([1]), move |(input, feed)| {
                let work = world.start_work(Some(input), Ok(()));
                async move {
                    work.await.unwrap();
                    (0..input).for_each(|next| _ = feed.push(next));
                }
            });
            boxed(map.key_by(|&(input, _)| ForeignKey(answer("key_by", input))))
        },
        starts: 2,
        calls: &["key_by", "make"],
    }
    .survives(POOLS);
}
