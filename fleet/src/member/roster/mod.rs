//! The keys that one process is using. Each is a [`Member`] of a small fleet of its own, from its first
//! job until it is idle. Like a member, the roster is handed the time and does no I/O.

mod depth;
mod entry;

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
    time::Duration,
};

use permit_pool::{
    Meter, PoolError,
    allowance::{self, Key, KeyAnswer, KeyJob},
};
use slab::Slab;

use super::{Answer, Fallback, Member, Timing};
use crate::{
    names::FleetNames,
    wire::{Kind, Reply, Request},
};
use depth::Depth;
use entry::Entry;
pub(crate) use entry::settings_of;

/// An older call no longer counts, so that a silent shard does not stop the others.
const SLOW: Duration = Duration::from_millis(100);

/// In an outage, an idle key stays to hand in its costs only while there are no more keys than this.
const MAX_OWING: usize = 10_000;

#[derive(Debug)]
pub(crate) struct Roster {
    id: String,
    /// Of notices for all processes.
    channel: String,
    timing: Timing,
    has_fallback: bool,

    entries: Slab<Entry>,
    /// Not those that are leaving for being idle: a new job gets a new member.
    by_name: HashMap<Arc<str>, usize>,
    members_made: u64,
    /// When to look at each entry. Those that have joined come first, so newcomers cannot cost them a lease.
    agenda: [BTreeSet<(Duration, usize)>; 2],
    pipeline: BTreeSet<(Duration, usize)>,
    depth: Depth,
    prompts: Vec<usize>,
    is_closed: bool,
    is_handed_in: bool,

    /// These three are what a new member begins with.
    pub(crate) round_trip: Duration,
    pub(crate) hears_notices: bool,
    pub(crate) is_in_outage: bool,
}

/// It must be followed by [`Roster::answered`].
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) index: usize,
    pub(crate) names: FleetNames,
    pub(crate) request: Request,
}

impl Roster {
    pub(crate) fn new(id: String, channel: String, timing: Timing, has_fallback: bool) -> Self {
        Self {
            id,
            channel,
            timing,
            has_fallback,
            entries: Slab::new(),
            by_name: HashMap::new(),
            members_made: 0,
            agenda: Default::default(),
            pipeline: BTreeSet::new(),
            depth: Depth::new(),
            prompts: Vec::new(),
            is_closed: false,
            is_handed_in: false,
            round_trip: Duration::ZERO,
            hears_notices: true,
            is_in_outage: false,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn has_left(&self) -> bool {
        self.is_closed && self.entries.is_empty()
    }

    /// The key's entry, which is made if need be and states the key's settings.
    fn enter(&mut self, now: Duration, key: Key<'_>) -> Result<usize, Option<Meter>> {
        let known = self.by_name.get(key.name).copied();
        if let Some(index) = known {
            let entry = &mut self.entries[index];
            (entry.key_index, entry.used_at) = (key.index, now);
            if entry.has_stated(key) {
                return Ok(index);
            }
        }
        let settings = settings_of(key.per_key).map_err(|(meter, _)| meter)?;
        if let Some(index) = known {
            self.entries[index].state(key, settings);
            return Ok(index);
        }
        self.members_made += 1;
        let id = format!("{}.{}", self.id, self.members_made);
        // The key's own limit and the fleet's fallback are what hold then.
        let fallback = self.has_fallback.then(|| Fallback::new(u64::MAX, None));
        let mut member = Member::new(
            id,
            String::new(),
            Kind::Join,
            settings,
            self.timing,
            fallback,
        );
        member.round_trip = self.round_trip;
        member.link_up = !self.is_in_outage && !self.is_handed_in;
        let index = self.entries.insert(Entry::new(key, member, now));
        self.by_name.insert(key.name.clone(), index);
        Ok(index)
    }

    pub(crate) fn start_if(
        &mut self,
        now: Duration,
        key: Key<'_>,
        job: KeyJob<'_>,
        confirm: impl FnOnce() -> bool,
    ) -> KeyAnswer {
        if self.is_closed {
            return KeyAnswer::Never(PoolError::Closed);
        }
        let index = match self.enter(now, key) {
            Ok(index) => index,
            Err(meter) => {
                return KeyAnswer::Never(allowance::too_costly(meter, (job.cost)(meter), 0));
            }
        };
        let entry = &mut self.entries[index];
        let running = entry.member.running();
        let answer = (entry.member).start_if(now, entry.job(job), job.backlog, confirm);
        entry.is_awaited = entry.member.running() == running;
        let is_asking =
            entry.member.link_up && (entry.sent_at.is_some() || entry.member.due() <= now);
        let answer = match answer {
            Answer::Now => KeyAnswer::Now,
            Answer::Wait(wait) if is_asking => KeyAnswer::Asking(wait),
            // No prompt comes without a driver.
            Answer::Wait(wait) if self.is_handed_in => KeyAnswer::Wait(wait.min(self.timing.poll)),
            Answer::Wait(wait) => KeyAnswer::Wait(wait),
            refusal => {
                (entry.error(refusal, job)).map_or(KeyAnswer::Wait(Duration::MAX), KeyAnswer::Never)
            }
        };
        self.list(now, index);
        answer
    }

    /// Ends a job. `unused` is the job, if it never began.
    pub(crate) fn end(&mut self, now: Duration, name: &str, weight: u32, unused: Option<KeyJob>) {
        if let Some(&index) = self.by_name.get(name) {
            let entry = &mut self.entries[index];
            entry.member.end(weight);
            if let Some(job) = unused {
                entry.member.refund(now, &entry.job(job).costs);
            }
            entry.used_at = now;
            self.list(now, index);
        }
    }

    /// `None` lifts the delay.
    pub(crate) fn set_delay(&mut self, now: Duration, key: Key<'_>, delay: Option<Duration>) {
        // While it closes, a job that still runs can report a delay.
        let may_enter = !self.is_closed || self.by_name.contains_key(key.name);
        if may_enter && let Ok(index) = self.enter(now, key) {
            let member = &mut self.entries[index].member;
            match delay {
                Some(delay) => _ = member.pause_for(now, delay),
                None => member.end_delay(),
            }
            self.list(now, index);
        }
    }

    pub(crate) fn member(&self, name: &str) -> Option<&Member> {
        Some(&self.entries[*self.by_name.get(name)?].member)
    }

    pub(crate) fn token_wait(&self, now: Duration, name: &str, job: KeyJob<'_>) -> Duration {
        let entry = self.by_name.get(name).map(|&index| &self.entries[index]);
        entry.map_or(Duration::ZERO, |entry| {
            entry.member.token_wait(now, &entry.job(job).costs)
        })
    }

    /// Does nothing for a key that is not in use.
    pub(crate) fn change(&mut self, now: Duration, name: &str, change: impl FnOnce(&mut Member)) {
        if let Some(&index) = self.by_name.get(name) {
            change(&mut self.entries[index].member);
            self.list(now, index);
        }
    }

    pub(crate) fn notice_all(&mut self, now: Duration) {
        for index in self.indexes() {
            self.entries[index].member.notice();
            self.list(now, index);
        }
    }

    /// Starts no more jobs, and has each key leave when its last has ended.
    pub(crate) fn close(&mut self, now: Duration) {
        if !mem::replace(&mut self.is_closed, true) {
            for index in self.indexes() {
                self.entries[index].member.leave();
                self.prompt(now, index);
                self.list(now, index);
            }
        }
    }

    /// Each key's `last` request, for when the driver stops. No reply is wanted.
    pub(crate) fn hand_in(
        &mut self,
        now: Duration,
        last: fn(&mut Member, Duration) -> Option<Request>,
    ) -> Vec<Call> {
        self.is_handed_in = true;
        let indexes = self.indexes();
        let hand_in = |index: usize| {
            let request = last(&mut self.entries[index].member, now);
            let call = request.map(|request| self.call(index, request));
            self.answered(now, index, None);
            call
        };
        indexes.into_iter().filter_map(hand_in).collect()
    }

    /// When [`poll`](Self::poll) next has something to do. Any other call may bring that forward.
    pub(crate) fn due(&self) -> Duration {
        let firsts = self.agenda.iter().filter_map(|agenda| agenda.first());
        let due = firsts.map(|&(due, _)| due).min().unwrap_or(Duration::MAX);
        match self.pipeline.first() {
            Some(&(oldest, _)) if self.pipeline.len() >= self.depth.get() => due.max(oldest + SLOW),
            _ => due,
        }
    }

    /// The next request to send, if any.
    pub(crate) fn poll(&mut self, now: Duration) -> Option<Call> {
        while self.pipeline.first().is_some_and(|it| it.0 + SLOW <= now) {
            self.pipeline.pop_first();
        }
        while self.pipeline.len() < self.depth.get() {
            let mut agendas = self.agenda.iter_mut();
            let agenda = agendas.find(|agenda| agenda.first().is_some_and(|it| it.0 <= now))?;
            let (_, index) = agenda.pop_first()?;
            self.entries[index].listed = None;
            if self.entries[index].sent_at.is_some() || !self.stays(now, index) {
                continue;
            }
            let entry = &mut self.entries[index];
            if entry.retry_at(now) <= now
                && let Some(request) = entry.member.poll(now)
            {
                entry.sent_at = Some(now);
                self.pipeline.insert((now, index));
                return Some(self.call(index, request));
            }
            self.list(now, index);
        }
        None
    }

    /// Has an idle key leave, and says whether its entry is still there.
    fn stays(&mut self, now: Duration, index: usize) -> bool {
        let is_crowded = self.entries.len() > MAX_OWING;
        let entry = &mut self.entries[index];
        let has_news = entry.member.has_unbooked_news();
        if now < entry.idle_at() || has_news && (entry.member.link_up || !is_crowded) {
            return true;
        }
        if entry.member.link_up && entry.has_called() {
            entry.member.leave();
            self.by_name.remove(&entry.name);
            return true;
        }
        // Any lease runs out by itself.
        self.remove(index);
        false
    }

    fn call(&mut self, index: usize, mut request: Request) -> Call {
        let entry = &mut self.entries[index];
        entry.complete(&mut request, &self.channel);
        let names = FleetNames::under(&entry.name);
        Call {
            index,
            names,
            request,
        }
    }

    /// Takes the reply to a call, or `None` if there will be none.
    pub(crate) fn answered(&mut self, now: Duration, index: usize, reply: Option<Reply>) {
        let entry = &mut self.entries[index];
        if let Some(sent_at) = entry.sent_at.take() {
            self.pipeline.remove(&(sent_at, index));
        }
        entry.failed_at = reply.is_none().then_some(now);
        entry.member.set_hears_notices(self.hears_notices);
        let holds_slots = entry.member.lease.held > 0 && now < entry.member.valid_until;
        match reply {
            Some(reply @ Reply::Lease(..)) => {
                entry.note_lease();
                entry.member.replied(now, reply);
                self.round_trip = entry.member.round_trip;
                self.depth.observe(self.round_trip);
            }
            Some(reply) => entry.member.replied(now, reply),
            // Or the key's next job would wait out the lease of a member that left for being idle.
            None if holds_slots && !self.is_closed && !self.is_handed_in => entry.member.retry(now),
            None => entry.member.failed(now),
        }
        self.prompt(now, index);
        match self.entries[index].member.has_left() {
            true => self.remove(index),
            false => self.list(now, index),
        }
    }

    /// The indexes of the keys whose jobs are to ask again.
    pub(crate) fn take_prompts(&mut self) -> Vec<usize> {
        mem::take(&mut self.prompts)
    }

    fn prompt(&mut self, now: Duration, index: usize) {
        let entry = &mut self.entries[index];
        entry.member.prompted(now);
        if mem::take(&mut entry.is_awaited) {
            entry.used_at = now;
            self.prompts.push(entry.key_index);
        }
    }

    /// A place is never put off, so most jobs leave the agenda alone. What is due is served in order.
    fn list(&mut self, now: Duration, index: usize) {
        let entry = &mut self.entries[index];
        let due = entry.due(now).max(now);
        if due < entry.listed.map_or(Duration::MAX, |(_, at)| at) {
            let agenda = usize::from(entry.member.is_joining());
            if let Some((agenda, at)) = entry.listed.replace((agenda, due)) {
                self.agenda[agenda].remove(&(at, index));
            }
            self.agenda[agenda].insert((due, index));
        }
    }

    fn remove(&mut self, index: usize) {
        let entry = self.entries.remove(index);
        if let Some((agenda, at)) = entry.listed {
            self.agenda[agenda].remove(&(at, index));
        }
        if self.by_name.get(&entry.name) == Some(&index) {
            self.by_name.remove(&entry.name);
        }
        if self.entries.is_empty() && self.entries.capacity() > depth::MOST {
            (self.entries, self.by_name) = Default::default();
        }
    }

    fn indexes(&self) -> Vec<usize> {
        self.entries.iter().map(|(index, _)| index).collect()
    }
}
