//! Mistakes whose compile errors must name the fix. `.ci/features` looks for the text after each `error:`
//! and `note:` below, with no feature on.

use permit_pool::{Outcome, Pool, Report, clock::Timer};

// error: to await a map, or to call its `for_each`, needs permit-pool's `alloc` feature
// note: without one, use `.for_each_inline::<N>(
async fn a_map_is_awaited_without_a_heap(pool: &Pool) {
    pool.map(0..2, |_| async {}).await;
}

// note: required by a bound in `permit_pool::map::forms::heap::<impl permit_pool::Map<P, I, F, X, W, G, R, D>>::for_each`
async fn a_map_has_a_body_without_a_heap(pool: &Pool) {
    pool.map(0..2, |_| async {}).for_each(|_| async {}).await;
}

// error: this job's `outcome` or `report` cannot read outputs of type `u8`
// note: its closure must take a `&u8`
async fn a_job_reports_on_another_type(pool: &Pool<impl Timer>) {
    let job = pool.job().report(|_: &bool| Report::new(Outcome::Success));
    job.spawn_limited(async { 1_u8 }).await;
}

// error: this job's `outcome` or `report` cannot read outputs of type `u16`
async fn a_map_reports_on_another_type(pool: &Pool<impl Timer>) {
    let job = pool.job().report(|_: &bool| Report::new(Outcome::Success));
    let map = job.map(0..2, |_| async { 1_u16 });
    map.for_each_inline::<2>(async |_| {}).await;
}

// note: expected closure signature `for<'a> fn(&'a u32)
async fn a_job_judges_another_type(pool: &Pool) {
    let job = pool.job().outcome(|_: &bool| Outcome::Success);
    job.spawn_limited(async { 1_u32 }).await;
}

fn main() {}
