//! Who may start next, and when a map may pull. The docs leave these open, and any choice passes:
//!
//! - The order of jobs that queued in the same step.
//! - The exact turns under shares, as long as nobody gets too far ahead of a rival: see `turns`.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{
    model::{Job, Model, State},
    scenario::*,
};

/// The jobs that wait for the pool, and not for their keys.
#[derive(Default)]
pub struct Contenders<'a> {
    /// Those that may.
    pub possible: Vec<&'a Job>,
    /// Those that do, or stand level with one of their key and priority that does. It would be wrong
    /// to overtake them.
    pub rivals: Vec<&'a Job>,
    /// Whether any does.
    pub exist: bool,
}

fn without(ids: &[JobId], id: JobId) -> Vec<JobId> {
    ids.iter().copied().filter(|&other| other != id).collect()
}

impl Model {
    /// Follows the real pool through one step.
    pub fn follow(
        mut self,
        action: &Action,
        mut events: Events,
        was_shed: impl Fn(JobId) -> bool,
    ) -> Result<Self, String> {
        self.step += 1;
        self.may_pull = self.maps_short_of_heads();
        (self.heads_wanted, self.starts_in_step) = (1, 0);
        self.apply(action, &events.started, was_shed);
        if let Action::SetKey(..) | Action::SetRate(_) | Action::SetMeter(..) = action {
            self.turns.forget_keys();
        }
        self.note_who_waits();
        let state = |id: &JobId| self.jobs.get(id).map(|job| job.state);
        events
            .pulled
            .retain(|id| state(id) == Some(State::InSource));
        if let Action::Cancel(task) | Action::Drop(task) = *action {
            events.aborted = self.ids(|job| job.task == task);
        }
        let mut model = self.explain(events)?;
        if let Action::Drop(task) = *action {
            model.owed.retain(|owed| owed.task != task);
        }
        Ok(model)
    }

    /// Looks for an order of these events that the docs allow, after which nothing is left to do.
    /// The order of the polls does not show it, since several jobs can be granted slots together.
    fn explain(self, events: Events) -> Result<Self, String> {
        let count = events.started.len() + events.pulled.len() + events.aborted.len();
        // Each way through the events so far, by those that are left.
        let mut ways = BTreeMap::from([(events, self)]);
        for _ in 0..count {
            let mut longer = BTreeMap::<Events, Self>::new();
            for (left, model) in ways.iter().flat_map(|(left, model)| model.moves(left)) {
                match longer.entry(left) {
                    Entry::Vacant(entry) => _ = entry.insert(model),
                    Entry::Occupied(entry) => entry.into_mut().turns.merge(&model.turns),
                }
            }
            if longer.is_empty() {
                let (left, model) = ways.pop_first().unwrap();
                return Err(format!("none of {left:?} may be next\n{model:?}"));
            }
            ways = longer;
        }
        let (_, mut model) = ways.pop_first().unwrap();
        model
            .check_rest()
            .map_err(|why| format!("{why}\n{model:?}"))?;
        model.note_rest();
        Ok(model)
    }

    /// What follows from each of these events that may be next.
    fn moves(&self, events: &Events) -> Vec<(Events, Self)> {
        let (contenders, mut moves) = (self.contenders(), Vec::new());
        for job in self.next_in_turn(&contenders) {
            if events.started.contains(&job.id) && self.fits_pool(job) {
                let (mut left, mut model) = (events.clone(), self.clone());
                left.started = without(&events.started, job.id);
                model.note_turn(job, &contenders.rivals);
                model.start(job.id);
                moves.push((left, model));
            }
        }
        for &id in &events.aborted {
            let (mut left, mut model) = (events.clone(), self.clone());
            left.aborted = without(&events.aborted, id);
            model.end(id, Ending::Cancelled);
            moves.push((left, model));
        }
        for job in self.next_in_sources() {
            let credit = self.may_pull.iter().position(|&task| task == job.task);
            let has_enough = self.surely_ready(job.task, &contenders) >= self.heads_wanted;
            if events.pulled.contains(&job.id) && (!has_enough || credit.is_some()) {
                let (mut left, mut model) = (events.clone(), self.clone());
                left.pulled = without(&events.pulled, job.id);
                if let Some(at) = credit.filter(|_| has_enough) {
                    model.may_pull.remove(at);
                }
                model.pull(job.id);
                moves.push((left, model));
            }
        }
        moves
            .iter_mut()
            .for_each(|(_, model)| model.note_who_waits());
        moves
    }

    /// No job could start, and no map lacks an input that could use a slot.
    fn check_rest(&self) -> Result<(), String> {
        let contenders = self.contenders();
        let next = self.next_in_turn(&contenders);
        if contenders.exist && next.iter().all(|job| self.fits_pool(job)) {
            let ids = Vec::from_iter(next.iter().map(|job| job.id));
            return Err(format!("one of {ids:?} could start"));
        }
        let has_input = |task| contenders.possible.iter().any(|job| job.task == task);
        match self
            .next_in_sources()
            .iter()
            .find(|job| !has_input(job.task))
        {
            Some(job) => Err(format!("{} should have been pulled", job.id)),
            None => Ok(()),
        }
    }

    fn next_in_sources(&self) -> Vec<&Job> {
        let mut inputs = Vec::from_iter(
            self.jobs
                .values()
                .filter(|job| job.state == State::InSource),
        );
        inputs.dedup_by_key(|job| job.task);
        inputs
    }

    /// Scarce tokens wake no map. So these may pull when they are next polled, before they learn of a change.
    pub fn maps_short_of_heads(&self) -> Vec<TaskId> {
        let contenders = self.contenders();
        let maps = self.next_in_sources().into_iter().map(|job| job.task);
        maps.filter(|&task| {
            self.is_out_of_tokens && self.surely_ready(task, &contenders) < self.idle_slots()
        })
        .collect()
    }

    /// How many of the map's heads are ready for certain.
    fn surely_ready(&self, task: TaskId, contenders: &Contenders<'_>) -> usize {
        let line = |job: &Job| (job.work.key, job.options.priority);
        let is_level = |job: &Job, other: &Job| other.id != job.id && line(other) == line(job);
        let rivals = &contenders.rivals;
        rivals
            .iter()
            .filter(|job| job.task == task && !rivals.iter().any(|other| is_level(job, other)))
            .count()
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

    pub fn contenders(&self) -> Contenders<'_> {
        let mut all = Contenders::default();
        for key in (0..self.keys.len()).map(Some).chain([None]) {
            let line = Vec::from_iter(self.queued().filter(|job| job.work.key == key));
            let is_behind = |job: &Job, other: &Job| {
                other.options.priority == job.options.priority && other.queued_in < job.queued_in
            };
            let mut heads = line.clone();
            heads.retain(|job| !line.iter().any(|other| is_behind(job, other)));
            let mut firsts = heads.clone();
            firsts.retain(|job| !line.iter().any(|other| self.outranks(other, job)));
            if key.is_none_or(|key| self.fit_key(key, &firsts)) {
                all.rivals.extend(&firsts);
            }
            all.exist |= !firsts.is_empty() && firsts.iter().all(|job| self.fits_its_key(job));
            // A head has room only beside its key's more urgent ones.
            let may_have_room = |job: &&Job| {
                let mut with = Vec::from_iter(
                    heads
                        .iter()
                        .copied()
                        .filter(|other| self.outranks(other, job)),
                );
                with.sort_by_key(|other| (other.options.priority, other.work.weight));
                with.dedup_by_key(|other| other.options.priority);
                with.push(job);
                key.is_none_or(|key| self.fit_key(key, &with))
            };
            all.possible
                .extend(heads.iter().copied().filter(may_have_room));
        }
        all
    }

    pub fn next_in_turn<'a>(&self, contenders: &Contenders<'a>) -> Vec<&'a Job> {
        let would_overtake =
            |job, rival| self.outranks(rival, job) || self.is_too_far_ahead(job, rival);
        let mut next = contenders.possible.clone();
        next.retain(|job| {
            !contenders
                .possible
                .iter()
                .any(|other| other.work.key == job.work.key && self.outranks(other, job))
        });
        next.retain(|job| {
            !contenders
                .rivals
                .iter()
                .any(|rival| would_overtake(job, rival))
        });
        next
    }
}
