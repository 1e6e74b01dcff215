//! Who may start next. Mostly that is one job. The docs leave these open, and any choice passes:
//!
//! - The order of jobs that queued in the same step.
//! - Whether a key that has just got room, along with other changes, is in time for this step.
//! - The exact turns under shares, as long as nobody gets too far ahead of a rival that waits.
//! - Where a key's one place in the pool's queue is, after the keys' lines have changed.

use std::collections::BTreeMap;

use permit_pool::Priority;

use super::{
    model::{Job, Model},
    scenario::*,
};

/// Those who divide something by shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Priority(Priority),
    Key(Priority, Key),
}

#[derive(Clone, Debug, Default)]
pub struct Turns {
    /// The most by which one party has been served beyond another, while the other has waited.
    leads: BTreeMap<(Party, Party), u32>,
    /// Keys that may have been too late for this step.
    late_keys: Vec<Key>,
    /// The last step in which any key's line changed, and in which a job of each key started.
    lines_changed_in: usize,
    keyed_start_in: [[usize; 3]; KEYS],
}

impl Turns {
    /// When several orders of a step's starts are allowed, a lead is only as sure as its least.
    fn keep_least_leads(&mut self, other: &Self) {
        for (pair, lead) in &mut self.leads {
            *lead = other.leads.get(pair).map_or(0, |&theirs| theirs.min(*lead));
        }
    }
}

/// The jobs that wait for the pool, and not for their keys.
#[derive(Default)]
struct Contenders<'a> {
    /// Those that may.
    possible: Vec<&'a Job>,
    /// Those that do, or stand level with one of their key and priority that does.
    certain: Vec<&'a Job>,
    /// Whether any does.
    exist: bool,
}

/// Every share divides it.
const WHOLE: u32 = 840;

impl Model {
    /// Follows the real pool through one step, in which it `started` these jobs.
    pub fn follow(
        mut self,
        action: &Action,
        started: &[JobId],
        was_shed: impl Fn(JobId) -> bool,
    ) -> Result<Self, String> {
        self.step += 1;
        self.turns.late_keys.clear();
        self.note_who_waits();
        self.apply(action, started, was_shed);
        if let Action::SetKey(key, _) = *action {
            self.note_change(Some(key));
            let parties = &mut self.turns.leads;
            parties.retain(|(party, _), _| matches!(party, Party::Priority(_)));
        }
        // The end of one attempt frees its key and its slot as one.
        if !matches!(action, Action::Finish(..)) {
            let jobs = self.contenders().possible.into_iter();
            let new = jobs.filter(|job| job.perhaps_held_in == self.step);
            self.turns.late_keys = new.filter_map(|job| job.work.key).collect();
        }
        self.note_who_waits();
        self.explain(started)
    }

    /// Looks for an order of these starts that the docs allow, after which nobody else could start.
    /// The order of the polls does not show it, since several jobs can be granted slots together.
    fn explain(self, started: &[JobId]) -> Result<Self, String> {
        let contenders = self.contenders();
        let next = self.next_in_turn(&contenders);
        let ready = next.iter().filter(|job| self.fits_pool(job));
        let ready = Vec::from_iter(ready.map(|job| job.id));
        if started.is_empty() {
            return match contenders.exist && ready.len() == next.len() {
                true => Err(format!("one of {ready:?} could start\n{self:?}")),
                false => Ok(self),
            };
        }
        let (mut found, mut error) = (None::<Self>, None);
        for &id in started.iter().filter(|id| ready.contains(id)) {
            let mut model = self.clone();
            model.note_turn(&self.jobs[&id], &self.rivals(&contenders));
            model.start(id);
            model.note_who_waits();
            let rest = started.iter().copied().filter(|&other| other != id);
            match (model.explain(&Vec::from_iter(rest)), &mut found) {
                (Ok(model), Some(found)) => found.turns.keep_least_leads(&model.turns),
                (Ok(model), None) => found = Some(model),
                (Err(why), _) => error = error.or(Some(why)),
            }
        }
        let unexplained = || format!("{started:?} started, but only {ready:?} may\n{self:?}");
        found.ok_or_else(|| error.unwrap_or_else(unexplained))
    }

    /// Whether any job is surely waiting for the pool, and not for its key.
    pub fn has_contenders(&self) -> bool {
        self.contenders().exist
    }

    /// Whether any job may be waiting for the pool, and not for its key.
    pub fn may_have_contenders(&self) -> bool {
        !self.contenders().possible.is_empty()
    }

    fn outranks(&self, first: &Job, second: &Job) -> bool {
        self.setup.shares.is_none() && first.options.priority > second.options.priority
    }

    fn contenders(&self) -> Contenders<'_> {
        let mut all = Contenders::default();
        for key in (0..self.keys.len()).map(Some).chain([None]) {
            let line = Vec::from_iter(self.queued().filter(|job| job.work.key == key));
            let is_behind = |job: &Job, other: &Job| {
                self.outranks(other, job)
                    || other.options.priority == job.options.priority
                        && other.queued_in < job.queued_in
            };
            let mut heads = line.clone();
            heads.retain(|job| !line.iter().any(|other| is_behind(job, other)));
            if key.is_none_or(|key| self.fit_key(key, &heads)) {
                all.certain.extend(&heads);
            }
            all.exist |= !heads.is_empty() && heads.iter().all(|job| self.fits_its_key(job));
            heads.retain(|job| self.fits_its_key(job));
            all.possible.extend(heads);
        }
        all
    }

    /// Those whom it would be wrong to overtake.
    fn rivals<'a>(&self, contenders: &Contenders<'a>) -> Vec<&'a Job> {
        let is_late = |key| self.turns.late_keys.contains(&key);
        let mut rivals = contenders.certain.clone();
        rivals.retain(|job| !job.work.key.is_some_and(is_late));
        rivals
    }

    fn next_in_turn<'a>(&self, contenders: &Contenders<'a>) -> Vec<&'a Job> {
        let (rivals, mut next) = (self.rivals(contenders), contenders.possible.clone());
        next.retain(|job| !rivals.iter().any(|rival| self.would_overtake(job, rival)));
        next
    }

    fn would_overtake(&self, job: &Job, rival: &Job) -> bool {
        if let Some((own, other)) = self.parties(job, rival) {
            let heaviest = |party| self.service(party, self.setup.max_weight);
            // A key that is already in the pool's queue stays there when a more deserving one comes.
            let turns = if let Party::Key(..) = own { 2 } else { 1 };
            let lead = self.turns.leads.get(&(own, other)).unwrap_or(&0);
            return lead + self.service(own, job.work.weight)
                > turns * heaviest(own) + heaviest(other);
        }
        if job.options.priority != rival.options.priority {
            return self.outranks(rival, job);
        }
        match (job.work.key, rival.work.key) {
            (Some(key), None) => {
                let last_start = self.turns.keyed_start_in[key][job.options.priority as usize];
                rival.queued_in < job.queued_in.max(job.held_in).max(last_start)
            }
            (None, Some(_)) => {
                rival.perhaps_held_in.max(self.turns.lines_changed_in) < job.queued_in
            }
            _ => false,
        }
    }

    /// The parties of two jobs, if shares decide between them.
    fn parties(&self, job: &Job, rival: &Job) -> Option<(Party, Party)> {
        let (own, other) = (job.options.priority, rival.options.priority);
        if own != other {
            let parties = (Party::Priority(own), Party::Priority(other));
            return self.setup.shares.map(|_| parties);
        }
        let keys = (job.work.key?, rival.work.key?);
        (keys.0 != keys.1).then_some((Party::Key(own, keys.0), Party::Key(own, keys.1)))
    }

    fn service(&self, party: Party, weight: u32) -> u32 {
        let share = match party {
            Party::Priority(priority) => self.setup.shares.unwrap()[priority as usize],
            Party::Key(_, key) => self.keys[key].settings.share,
        };
        weight * WHOLE / u32::from(share)
    }

    fn note_turn(&mut self, job: &Job, rivals: &[&Job]) {
        let mut pairs = Vec::from_iter(rivals.iter().filter_map(|rival| self.parties(job, rival)));
        pairs.sort();
        pairs.dedup();
        for (own, other) in pairs {
            *self.turns.leads.entry((own, other)).or_default() +=
                self.service(own, job.work.weight);
        }
        let mut leads = self.turns.leads.clone();
        for ((_, other), lead) in leads.iter_mut().filter(|(pair, _)| belongs(job, pair.1)) {
            *lead = lead.saturating_sub(self.service(*other, job.work.weight));
        }
        self.turns.leads = leads;
        if let Some(key) = job.work.key {
            self.turns.keyed_start_in[key][job.options.priority as usize] = self.step;
        }
    }

    pub fn note_change(&mut self, key: Option<Key>) {
        if key.is_some() {
            self.turns.lines_changed_in = self.step;
        }
    }

    fn note_who_waits(&mut self) {
        let contenders = self.contenders();
        let (rivals, mut leads) = (self.rivals(&contenders), self.turns.leads.clone());
        leads.retain(|&(_, other), _| rivals.iter().any(|rival| belongs(rival, other)));
        let status = |job: &Job| {
            let is_certain = contenders.certain.iter().any(|other| other.id == job.id);
            (job.id, self.fits_its_key(job), is_certain)
        };
        for (id, fits, is_certain) in Vec::from_iter(self.queued().map(status)) {
            let job = self.jobs.get_mut(&id).unwrap();
            if !fits {
                job.held_in = self.step;
            }
            if !is_certain {
                job.perhaps_held_in = self.step;
            }
        }
        self.turns.leads = leads;
    }
}

fn belongs(job: &Job, party: Party) -> bool {
    let priority = job.options.priority;
    party == Party::Priority(priority)
        || job
            .work
            .key
            .is_some_and(|key| party == Party::Key(priority, key))
}
