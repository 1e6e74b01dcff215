//! Fairness under shares. While a rival waits, nobody is served beyond it by more than one turn of each.

use std::collections::{BTreeMap, BTreeSet};

use permit_pool::Priority;

use super::{
    model::{Job, Model},
    scenario::Key,
};
use crate::bucket::Bucket;

/// Every share divides it.
const WHOLE: u64 = 840;

/// Those who divide something by shares. The jobs without a key are one more key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Priority(Priority),
    Key(Priority, Option<Key>),
}

fn belongs(job: &Job, party: Party) -> bool {
    let priority = job.options.priority;
    party == Party::Priority(priority) || party == Party::Key(priority, job.work.key)
}

/// What the keys' turns are measured by.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Measure {
    #[default]
    Weight,
    /// From when a bucket holds a job back, in a pool with meters, until they are full.
    Cost,
    /// It cannot be told from outside.
    Either,
}

#[derive(Clone, Debug, Default)]
pub struct Turns {
    /// The most by which one party has been served beyond another, while the other has waited.
    leads: BTreeMap<(Party, Party), u64>,
    measure: Measure,
    /// The longest `refill_time` of any job so far.
    dearest: u64,
    /// The keys that have reported a true cost. Their later turns make it up, and so are not checked.
    pub corrected: BTreeSet<Option<Key>>,
}

impl Turns {
    /// When several orders of a step's starts are allowed, a lead is only as sure as its least.
    pub fn merge(&mut self, other: &Self) {
        for (pair, lead) in &mut self.leads {
            *lead = other.leads.get(pair).map_or(0, |&theirs| theirs.min(*lead));
        }
        if self.measure != other.measure {
            self.measure_by(Measure::Either);
        }
    }

    /// The lengths of the keys' turns have changed.
    pub fn forget_keys(&mut self) {
        self.leads
            .retain(|(party, _), _| matches!(party, Party::Priority(_)));
    }

    fn measure_by(&mut self, measure: Measure) {
        if self.measure != measure {
            self.measure = measure;
            self.forget_keys();
        }
    }
}

impl Model {
    pub fn is_too_far_ahead(&self, job: &Job, rival: &Job) -> bool {
        self.parties(job, rival).is_some_and(|(own, other)| {
            let lead = self.turns.leads.get(&(own, other)).unwrap_or(&0);
            lead + self.turn(own, job) > self.longest_turn(own) + self.longest_turn(other)
        })
    }

    /// The parties of two jobs, if shares decide between them.
    fn parties(&self, job: &Job, rival: &Job) -> Option<(Party, Party)> {
        let (own, other) = (job.options.priority, rival.options.priority);
        if own != other {
            let parties = (Party::Priority(own), Party::Priority(other));
            return self.setup.shares.map(|_| parties);
        }
        let parties = (
            Party::Key(own, job.work.key),
            Party::Key(own, rival.work.key),
        );
        let is_known = |job: &Job| match self.turns.measure {
            Measure::Weight => true,
            Measure::Cost => !self.turns.corrected.contains(&job.work.key),
            Measure::Either => false,
        };
        (parties.0 != parties.1 && is_known(job) && is_known(rival)).then_some(parties)
    }

    /// How long the slowest of the pool's buckets takes to regain what the job costs.
    fn refill_time(&self, job: &Job) -> u64 {
        let meters = self.meters.iter().zip(job.work.costs);
        let buckets = meters.chain(self.rate.iter().zip([1]));
        let times = buckets.map(|(bucket, cost)| bucket.rate.period * u64::from(cost));
        times.fold(1, u64::max)
    }

    fn turn(&self, party: Party, job: &Job) -> u64 {
        self.service(party, job.work.weight, self.refill_time(job))
    }

    fn longest_turn(&self, party: Party) -> u64 {
        self.service(party, self.setup.max_weight, self.turns.dearest)
    }

    fn service(&self, party: Party, weight: u32, refill_time: u64) -> u64 {
        let share = match party {
            Party::Priority(priority) => self.setup.shares.unwrap()[priority as usize],
            Party::Key(_, key) => key.map_or(1, |key| self.keys[key].settings.share),
        };
        let amount = match (party, self.turns.measure) {
            (Party::Key(..), Measure::Cost) => refill_time,
            _ => weight.into(),
        };
        amount * WHOLE / u64::from(share)
    }

    pub fn note_turn(&mut self, job: &Job, rivals: &[&Job]) {
        let mut leads = self.turns.leads.clone();
        for pair in BTreeSet::from_iter(rivals.iter().filter_map(|rival| self.parties(job, rival)))
        {
            *leads.entry(pair).or_default() += self.turn(pair.0, job);
        }
        for ((_, other), lead) in leads.iter_mut().filter(|(pair, _)| belongs(job, pair.1)) {
            *lead = lead.saturating_sub(self.turn(*other, job));
        }
        self.turns.leads = leads;
    }

    /// A head that leaves hands its turn on. If the next job's is shorter, the key cannot save the rest up.
    pub fn note_departure(&mut self, job: &Job) {
        let party = Party::Key(job.options.priority, job.work.key);
        let is_ahead = |other: &Job| belongs(other, party) && other.queued_in < job.queued_in;
        if self.queued().any(is_ahead) {
            return;
        }
        let others = self.jobs.values().filter(|other| belongs(other, party));
        let shortest = others.map(|other| self.turn(party, other)).min();
        let lost = self.turn(party, job).saturating_sub(shortest.unwrap_or(0));
        for (_, lead) in self
            .turns
            .leads
            .iter_mut()
            .filter(|(pair, _)| pair.1 == party)
        {
            *lead = lead.saturating_sub(lost);
        }
    }

    /// Follows every event.
    pub fn note_who_waits(&mut self) {
        let (contenders, mut turns) = (self.contenders(), self.turns.clone());
        let waits = |party| contenders.rivals.iter().any(|rival| belongs(rival, party));
        turns.leads.retain(|&(_, other), _| waits(other));
        let refill_times = self.queued().map(|job| self.refill_time(job));
        turns.dearest = refill_times.fold(turns.dearest, u64::max);
        let lacks_tokens = contenders
            .possible
            .iter()
            .any(|job| self.wait_for_tokens(job) > 0);
        let may_have_changed = match turns.measure {
            Measure::Cost => self.meters.iter().all(Bucket::is_full),
            _ => lacks_tokens,
        };
        if may_have_changed && !self.meters.is_empty() {
            turns.measure_by(Measure::Either);
        }
        self.turns = turns;
        self.is_out_of_tokens |= lacks_tokens;
        if self.is_out_of_tokens {
            // A lane has no head from its grant until its map is polled.
            let wanted = self.idle_slots() + self.starts_in_step;
            self.heads_wanted = self.heads_wanted.max(wanted);
        }
    }

    /// Ends a step, in which whoever is next could not start.
    pub fn note_rest(&mut self) {
        let contenders = self.contenders();
        let lacks_only_tokens = |job: &&Job| self.fits_but_for_tokens(job) && !self.fits_pool(job);
        if contenders.exist
            && self.next_in_turn(&contenders).iter().all(lacks_only_tokens)
            && !self.meters.iter().all(Bucket::is_full)
        {
            self.turns.measure_by(Measure::Cost);
        }
    }
}
