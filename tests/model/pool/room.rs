//! Whether there is room for a job: in the pool, at its key, and in the queue.

use super::{
    model::{Job, Model},
    scenario::Key,
};

pub fn weight<'a>(jobs: impl Iterator<Item = &'a Job>) -> usize {
    jobs.map(|job| job.work.weight as usize).sum()
}

impl Model {
    pub fn running_at(&self, key: Key) -> impl Iterator<Item = &Job> {
        self.running().filter(move |job| job.work.key == Some(key))
    }

    pub fn queued_at(&self, key: Key) -> impl Iterator<Item = &Job> {
        self.queued().filter(move |job| job.work.key == Some(key))
    }

    fn wait_for_pool(&self, job: &Job) -> u64 {
        self.wait_for_tokens(job).max(self.delay)
    }

    pub fn wait_for_tokens(&self, job: &Job) -> u64 {
        let meters = self.meters.iter().zip(job.work.costs);
        let buckets = meters.chain(self.rate.iter().zip([1]));
        let waits = buckets.map(|(bucket, cost)| bucket.wait_for(cost));
        waits.fold(0, u64::max)
    }

    fn wait_for_key(&self, key: Key, jobs: usize) -> u64 {
        let key = &self.keys[key];
        let tokens = key.bucket.map_or(0, |bucket| bucket.wait_for(jobs as u32));
        tokens.max(key.delay)
    }

    /// How long it is until each thing that time alone will bring about.
    pub fn waits(&self) -> impl Iterator<Item = u64> {
        let deadlines = self.jobs.values().filter_map(|job| job.deadline);
        let waits = deadlines.map(|at| at - self.now).filter(|&wait| wait > 0);
        waits.chain(self.waits_for_quotas())
    }

    pub fn waits_for_quotas(&self) -> impl Iterator<Item = u64> {
        let of_keys = (0..self.keys.len()).map(|key| self.wait_for_key(key, 1));
        let of_pool = self.queued().map(|job| self.wait_for_pool(job));
        of_keys.chain(of_pool).filter(|&wait| wait > 0)
    }

    pub fn idle_slots(&self) -> usize {
        self.limit.saturating_sub(weight(self.running()))
    }

    pub fn fits_pool(&self, job: &Job) -> bool {
        self.fits_but_for_tokens(job) && self.wait_for_tokens(job) == 0
    }

    pub fn fits_but_for_tokens(&self, job: &Job) -> bool {
        !self.is_paused && self.delay == 0 && job.work.weight as usize <= self.idle_slots()
    }

    /// Whether the key could start all these jobs together.
    pub fn fit_key(&self, key: Key, jobs: &[&Job]) -> bool {
        weight(self.running_at(key).chain(jobs.iter().copied())) <= self.keys[key].settings.limit
            && self.wait_for_key(key, jobs.len()) == 0
    }

    pub fn fits_its_key(&self, job: &Job) -> bool {
        job.work.key.is_none_or(|key| self.fit_key(key, &[job]))
    }

    /// Whether a lone job that arrives now gets `QueueFull`, or `None` if the docs allow either.
    pub fn is_shed(&self, job: &Job) -> Option<bool> {
        let in_line = job.work.key.map_or(0, |key| self.queued_at(key).count());
        let fits = self.fits_pool(job) && self.fits_its_key(job);
        let may_start = fits && in_line == 0 && !self.has_contenders();
        if may_start && !self.may_have_contenders() {
            return Some(false);
        }
        let max = self.setup.max_queued.unwrap_or(u32::MAX as usize);
        let is_shed = |outside_the_bound: usize| {
            let left = max
                .saturating_add(outside_the_bound)
                .saturating_sub(self.places_taken());
            let Some(key) = job.work.key.map(|key| self.keys[key].settings) else {
                return left == 0;
            };
            let has_its_part = left <= 1 || in_line >= left.saturating_mul(key.share.into());
            left == 0 || in_line >= key.max_queued || in_line > 0 && has_its_part
        };
        // Jobs that would find a slot are outside the bound. That is an exact number only if all
        // weigh one and wait for nothing but the pool's tokens or delay.
        let most = self.idle_slots();
        let is_plain = |job: &Job| job.work.weight == 1 && job.work.key.is_none();
        let is_exact = !self.is_paused && self.queued().chain([job]).all(is_plain);
        let least = if is_exact { most } else { 0 };
        let may_find_a_slot =
            !is_exact && job.work.key.is_none() && job.work.weight as usize <= most;
        let must_be_shed = is_shed(most) && !may_find_a_slot && !may_start;
        (is_shed(least) == must_be_shed).then_some(must_be_shed)
    }
}
