//! When a member calls the server, what it says, and what it makes of the reply.

use std::{mem, time::Duration};

use super::{Costs, Member, Phase, Sent};
use crate::{
    gcra::micros,
    wire::{Kind, Lease, Reply, Request, Revised},
};

/// True costs and unused tokens wait this long for other news to share a call with.
const BATCH_FOR: Duration = Duration::from_millis(20);

/// How long a want outlasts its jobs, between once and twice this, while others wait and otherwise.
const BRIEF_INTERVAL: Duration = Duration::from_millis(5);
const LONG_INTERVAL: Duration = Duration::from_millis(200);

/// For a late timer or a busy core, besides the round trips.
const PATIENCE: Duration = Duration::from_millis(30);

/// A member that is nearer than this can draw as often as `tokens.lua` hands tokens out.
const FAR: Duration = Duration::from_millis(10);

/// Bounds what a member may borrow.
const MAX_DISTANCE: Duration = Duration::from_secs(1);

impl Member {
    /// When [`poll`](Self::poll) next has something to do. Any other call may bring that forward.
    pub(crate) fn due(&self) -> Duration {
        if self.in_flight.is_some() || self.has_left() {
            return Duration::MAX;
        }
        let needed = self
            .waiting
            .map_or(0, |waiting| waiting.want)
            .max(self.running);
        let may_shrink = self.lease.contended && self.allowance > needed;
        let interval_ends = match may_shrink {
            true => self.peak.ends(BRIEF_INTERVAL),
            false => Duration::MAX,
        };
        let gone_at = self
            .waiting
            .map_or(Duration::MAX, |waiting| waiting.gone_at);
        self.call_at()
            .min(interval_ends)
            .min(gone_at)
            .min(self.stock.next_lapse())
    }

    /// The request to send now, if any. It must be followed by `replied` or `failed`.
    pub(crate) fn poll(&mut self, now: Duration) -> Option<Request> {
        if self.in_flight.is_some() || self.has_left() {
            return None;
        }
        self.waiting.take_if(|waiting| waiting.gone_at <= now);
        self.stock.lapse(now);
        let interval = if self.lease.contended {
            BRIEF_INTERVAL
        } else {
            LONG_INTERVAL
        };
        self.peak.advance(now, interval, self.running);
        (self.call_at() <= now).then(|| self.request(now))
    }

    /// Something has changed at the server.
    pub(crate) fn notice(&mut self) {
        self.must_call = true;
    }

    pub(crate) fn set_hears_notices(&mut self, hears: bool) {
        self.hears_notices = hears;
    }

    fn want(&self) -> u64 {
        let waiting = self.waiting.map_or(0, |waiting| waiting.want);
        match self.is_leaving() {
            true => self.running,
            false => self.peak.get().max(waiting).max(self.running),
        }
    }

    fn call_at(&self) -> Duration {
        if !self.link_up {
            self.next_call
        } else if self.must_call
            || self.can_give_back()
            || self.needs_slots()
            || self.needs_tokens()
        {
            Duration::ZERO
        } else if self.stock.has_news() {
            self.next_call.min(self.told.at + BATCH_FOR)
        } else if self.waits_for_refill() && self.waiting.is_none() {
            self.next_call.min(self.told.at + self.timing.poll)
        } else {
            self.next_call
        }
    }

    /// Whether the last reply said that there are no tokens for longer than a poll. Such a member
    /// does not poll, since a notice tells it if they come sooner.
    pub(super) fn waits_for_refill(&self) -> bool {
        let wait = self.lease.token_wait.unwrap_or(self.lease.spent_for);
        self.hears_notices && wait > micros(self.timing.poll)
    }

    fn can_give_back(&self) -> bool {
        self.allowance.max(self.running) < self.lease.held
            || (self.lease.contended && self.want() < self.allowance)
            || (self.is_leaving() && self.running == 0)
    }

    /// Whether asking could help. A member that got less than it asked for is in line already.
    fn needs_slots(&self) -> bool {
        self.waiting.is_some_and(|waiting| {
            let weight = u64::from(waiting.job.weight);
            let lacks_slots = self.running + weight > self.allowance;
            let wants_more = waiting.want > self.told.want && self.lease.grant >= self.told.want;
            lacks_slots && (wants_more || (weight > self.allowance && weight != self.told.weight))
        })
    }

    fn needs_tokens(&self) -> bool {
        match (self.waiting, self.blocked_on()) {
            (Some(waiting), Some(costs)) => {
                let in_line =
                    self.lease.token_wait.is_some() && self.told.blocked_on == Some(costs);
                !in_line && self.running + u64::from(waiting.job.weight) <= self.allowance
            }
            _ => self.stock.is_running_low(),
        }
    }

    fn blocked_on(&self) -> Option<Costs> {
        let costs = self.waiting?.job.costs;
        (!self.stock.covers(&costs)).then_some(costs)
    }

    fn request(&mut self, now: Duration) -> Request {
        let want = self.want();
        self.allowance = self.allowance(now);
        if self.lease.contended || want == 0 {
            self.allowance = self.allowance.min(want);
        }
        let blocked_on = self.blocked_on();
        let jobs = match (self.waiting, blocked_on) {
            (Some(waiting), Some(_)) => {
                // What is left over might lapse before the rest comes.
                self.stock.give_back_all();
                waiting.jobs
            }
            // A draw may have arrived since it began to leave.
            _ if self.is_leaving() => {
                self.stock.give_back_all();
                0
            }
            _ if self.stock.is_running_low() => self.stock.recent_jobs(),
            _ => 0,
        };
        let sent = Sent {
            at: now,
            kind: match self.phase {
                Phase::Joining(kind) => kind,
                Phase::Leaving if self.running == 0 => Kind::Leave,
                _ => Kind::Renew,
            },
            revision: self.current.revision,
            want,
            weight: u64::from(self.weight).min(want).max(1),
            blocked_on,
            jobs: jobs.min(u16::MAX.into()),
            pause_until: self.unshared_pause,
            lifts: self.lifts,
        };
        self.sequence += 1;
        self.must_call = false;
        self.in_flight = Some(sent);
        let pause = self.unshared_pause.map(|until| until.saturating_sub(now));
        Request {
            kind: sent.kind,
            id: self.id.clone(),
            label: self.label.clone(),
            sequence: self.sequence,
            acked: self.acked,
            revision: sent.revision,
            settings: self.current.settings.clone(),
            declared: self.declared.clone(),
            lease: micros(self.timing.lease),
            distance: match self.distance < FAR {
                true => 0,
                false => micros(self.distance.min(MAX_DISTANCE)),
            },
            patience: micros(PATIENCE + 2 * self.round_trip),
            lift: if self.lifts > self.told.lifts {
                self.lifts
            } else {
                0
            },
            pause: pause.map_or(0, micros),
            epoch: self.lease.epoch,
            held: self.lease.held,
            fleet_held: self.lease.fleet_held,
            leased: now < self.valid_until,
            allowance: self.allowance,
            running: self.running,
            want,
            weight: sent.weight,
            blocked: blocked_on.is_some(),
            jobs: sent.jobs,
            queued: self.waiting.map_or(0, |waiting| waiting.queued),
            buckets: self.stock.report(now, blocked_on),
            key: None,
        }
    }

    /// Whether it knows of a cost or a delay that the server may lack.
    pub(super) fn has_unbooked_news(&self) -> bool {
        self.stock.has_unbooked_costs()
            || self.unshared_pause.is_some()
            || self.lifts > self.told.lifts
    }

    /// A last request, for a process that may be about to end, unless it has nothing to hand in. It
    /// takes the place of any that is out, and its reply is not wanted.
    pub(crate) fn hand_in(&mut self, now: Duration) -> Option<Request> {
        if self.has_left() || self.valid_until <= now && !self.has_unbooked_news() {
            return None;
        }
        self.give_up();
        let mut request = self.request(now);
        self.in_flight = None;
        request.kind = Kind::Renew;
        if self.running == 0 {
            // The server forgets a member that leaves, so it would book these again.
            self.stock.acknowledge();
            (self.unshared_pause, self.told.lifts) = (None, self.lifts);
            if self.is_leaving() {
                self.finish(now);
            }
            (self.valid_until, request.kind) = (Duration::ZERO, Kind::Leave);
        }
        Some(request)
    }

    /// As [`hand_in`](Self::hand_in), for a process that is ending, and its running jobs with it.
    pub(crate) fn hand_in_everything(&mut self, now: Duration) -> Option<Request> {
        let running = mem::take(&mut self.running);
        let request = self.hand_in(now);
        self.running = running;
        request
    }

    /// A request for new settings. It is no part of the member's sequence.
    pub(crate) fn change_request(&self) -> Request {
        Request {
            kind: Kind::Change,
            revision: self.current.revision,
            settings: self.current.settings.clone(),
            declared: self.declared.clone(),
            ..Request::default()
        }
    }

    /// Takes the reply to the request that is out.
    pub(crate) fn replied(&mut self, now: Duration, reply: Reply) {
        // There is none after a `hand_in`.
        let Some(sent) = self.in_flight.take() else {
            return;
        };
        self.link_up = true;
        match reply {
            Reply::Lease(lease, revised) => self.renew(now, sent, lease, revised),
            Reply::Left => self.finish(now),
            Reply::Stale | Reply::Settings(_) | Reply::Snapshot(..) => self.must_call = true,
        }
    }

    /// The request that is out, if any, will get no reply. It may yet reach the server.
    pub(crate) fn failed(&mut self, now: Duration) {
        if self.in_flight.is_some_and(|sent| sent.kind == Kind::Leave) {
            // The lease runs out by itself.
            self.finish(now);
        }
        self.retry(now);
    }

    /// As [`failed`](Self::failed), but even a `leave` is sent again.
    pub(super) fn retry(&mut self, now: Duration) {
        (self.link_up, self.in_flight) = (false, None);
        self.next_call = now + self.timing.poll / 8;
    }

    fn finish(&mut self, now: Duration) {
        self.lease_gaps = self.leases_lost(now);
        self.phase = Phase::Left;
        self.valid_until = Duration::ZERO;
    }

    fn renew(&mut self, now: Duration, sent: Sent, mut lease: Lease, revised: Revised) {
        self.lease_gaps = self.leases_lost(now);
        if self.is_joining() {
            self.phase = Phase::Joined;
        }
        // The margin is for a clock that runs slower than the server's.
        self.valid_until = sent.at + self.timing.lease - self.timing.lease / 50;
        self.allowance = if self.is_leaving() { 0 } else { lease.grant };
        self.acked = self.sequence;

        self.unshared_pause
            .take_if(|until| Some(*until) == sent.pause_until);
        if lease.lifted > self.lease.lifted {
            self.paused_until = self.unshared_pause.unwrap_or_default();
        }
        // Not if this member has lifted it since it asked.
        if lease.pause > 0 && sent.lifts == self.lifts {
            self.paused_until = self
                .paused_until
                .max(now + Duration::from_micros(lease.pause));
        }

        let round_trip = now.saturating_sub(sent.at);
        (self.distance, self.round_trip) = (round_trip.min(self.round_trip), round_trip);
        self.stock.acknowledge();
        self.adopt(revised.clone());
        // The levels and any tokens are listed by the settings of the reply.
        if revised.settings == self.current.settings {
            self.stock.observe(&lease.levels, sent.at, now);
            if let Some(tokens) = lease.tokens.take() {
                let (drawn_by, in_full) = (sent.at + self.distance, lease.jobs == sent.jobs);
                self.stock.add(&tokens, drawn_by, lease.time, in_full);
            }
        }
        // Only the reply to a join has it.
        lease.eviction_policy = lease.eviction_policy.or(self.lease.eviction_policy.take());
        (self.told, self.lease) = (sent, lease);

        let lease = &self.lease;
        let poll = if self.waits_for_refill() {
            lease.token_wait.unwrap_or(lease.spent_for)
        } else if self.hears_notices || lease.grant >= sent.want {
            micros(self.timing.poll)
        } else {
            micros(self.timing.poll / 8)
        };
        let waits = [
            (sent.want > 0).then_some(poll),
            lease.turn.filter(|_| lease.contended),
            lease.token_wait,
            (lease.pause > 0).then_some(lease.pause),
        ];
        let soonest = waits.into_iter().flatten().min().map(Duration::from_micros);
        let renewal = sent.at + self.timing.lease / 3;
        self.next_call = soonest.map_or(renewal, |wait| renewal.min(now + wait));
    }
}
