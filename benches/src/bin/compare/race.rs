//! Runs entrants by turns, so that a noisy moment hits them all, and prints how they compare.

use std::time::Instant;

/// The entrant that is the commit in `.ci/baseline`. It is never the peer of a headline.
pub const RELEASE: &str = "the last release";

/// A name, and a run that returns its nanoseconds for one operation.
pub type Entrant<'a> = (&'static str, &'a dyn Fn() -> f64);

/// How many times as fast we were as the fastest of some peers.
pub struct Headline {
    pub workload: String,
    pub peer: &'static str,
    pub ratio: f64,
}

pub struct Track {
    only: String,
    pub rounds: usize,
    has_run: bool,
    headlines: Vec<Headline>,
}

impl Track {
    pub fn new(only: String, rounds: usize) -> Self {
        let headlines = Vec::new();
        Self {
            only,
            rounds,
            has_run: false,
            headlines,
        }
    }

    pub fn wants(&mut self, workload: &str) -> bool {
        let is_wanted = workload.contains(&self.only);
        self.has_run |= is_wanted;
        is_wanted
    }

    pub fn has_run(&self) -> bool {
        self.has_run
    }

    /// The first entrant is ours, and the next `peers` are those that the headline compares it to.
    pub fn race(&mut self, workload: &str, peers: usize, entrants: &[Entrant<'_>]) {
        let Some(ratios) = self.compare(workload, entrants) else {
            return;
        };
        if let Some(fastest) = (1..=peers).min_by(|&a, &b| ratios[a].total_cmp(&ratios[b])) {
            self.record(workload, entrants[fastest].0, ratios[fastest]);
        }
    }

    /// A race with no headline. Returns each entrant's time over the first's, if it was wanted.
    pub fn compare(&mut self, workload: &str, entrants: &[Entrant<'_>]) -> Option<Vec<f64>> {
        if !self.wants(workload) {
            return None;
        }
        let round = |_| entrants.iter().map(|(_, run)| run()).collect();
        let rounds: Vec<Vec<f64>> = (0..self.rounds).map(round).collect();
        let ratio = |entrant: usize| median(rounds.iter().map(|round| round[entrant] / round[0]));
        println!("\n{workload}");
        for (entrant, (name, _)) in entrants.iter().enumerate() {
            let nanos = median(rounds.iter().map(|round| round[entrant]));
            println!("  {name:<46}{nanos:>9.1} ns {:>7.2}x", ratio(entrant));
        }
        Some((0..entrants.len()).map(ratio).collect())
    }

    /// Two headlines for a set of workloads: the geometric mean of their ratios, and the least.
    pub fn summarise(&mut self, set: &str, peer: &'static str, ratios: &[f64]) {
        let Some(least) = ratios.iter().copied().reduce(f64::min) else {
            return;
        };
        let rows = ratios.len();
        let mean = ratios.iter().product::<f64>().powf(1.0 / rows as f64);
        println!("\n{set}, {rows} rows: geometric mean {mean:.2}x, least {least:.2}x");
        self.record(&format!("{set}: mean"), peer, mean);
        self.record(&format!("{set}: least"), peer, least);
    }

    pub fn record(&mut self, workload: &str, peer: &'static str, ratio: f64) {
        let workload = workload.to_owned();
        self.headlines.push(Headline {
            workload,
            peer,
            ratio,
        });
    }

    pub fn headlines(&self) -> &[Headline] {
        &self.headlines
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Nanoseconds for each of the `operations` that `work` does.
pub fn time(operations: usize, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / operations as f64
}

/// Nanoseconds for each call of `operation`, as each of `threads` sees it while all call at once.
pub fn repeat(threads: usize, calls: usize, operation: impl Fn(usize) + Sync) -> f64 {
    let barrier = std::sync::Barrier::new(threads);
    let work: &(dyn Fn() -> f64 + Sync) = &|| {
        barrier.wait();
        let start = Instant::now();
        for call in 0..calls {
            operation(call);
        }
        start.elapsed().as_nanos() as f64 / calls as f64
    };
    // One copy of the loop, with the operation inlined into it.
    let work = std::hint::black_box(work);
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        let own = work();
        others
            .into_iter()
            .map(|other| other.join().unwrap())
            .fold(own, f64::max)
    })
}
