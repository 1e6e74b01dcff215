//! When a member calls the server, what it says, and what it makes of the reply.

use std::time::Duration;

use super::{Costs, Member, Phase, Sent};
use crate::{
    gcra::micros,
    wire::{Kind, Lease, Reply, Request, Revised},
};

/// True costs and unused tokens wait this long for other news to share a call with.
const BATCH_FOR: Duration = Duration::from_millis(20);

/// How long a want outlasts its jobs, between once and twice this, while others wait and otherwise.
const BRIEF_WINDOW: Duration = Duration::from_millis(5);
const LONG_WINDOW: Duration = Duration::from_millis(200);

/// For a late timer or a busy core, besides the round trips.
const PATIENCE: Duration = Duration::from_millis(30);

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
        let window_ends = match may_shrink {
            true => self.peak.ends(BRIEF_WINDOW),
            false => Duration::MAX,
        };
        let gone_at = self
            .waiting
            .map_or(Duration::MAX, |waiting| waiting.gone_at);
        self.call_at()
            .min(window_ends)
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
        let window = if self.lease.contended {
            BRIEF_WINDOW
        } else {
            LONG_WINDOW
        };
        self.peak.advance(now, window, self.running);
        (self.call_at() <= now).then(|| self.request(now))
    }

    /// Something has changed at the server.
    pub(crate) fn notice(&mut self) {
        self.noticed = true;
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
        } else if self.noticed || self.can_give_back() || self.needs_slots() || self.needs_tokens()
        {
            Duration::ZERO
        } else if self.stock.has_news() {
            self.next_call.min(self.told.at + BATCH_FOR)
        } else {
            self.next_call
        }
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
        };
        self.sequence += 1;
        self.noticed = false;
        self.in_flight = Some(sent);
        let pause = self.unshared_pause.map(|until| until.saturating_sub(now));
        Request {
            kind: sent.kind,
            id: self.id.clone(),
            sequence: self.sequence,
            acked: self.acked,
            revision: sent.revision,
            settings: self.current.settings.clone(),
            declared: self.declared.clone(),
            lease: micros(self.timing.lease),
            poll: micros(self.timing.poll),
            patience: micros(PATIENCE + 2 * self.round_trip),
            pause: pause.map_or(0, micros),
            epoch: self.lease.epoch,
            since: self.lease.since,
            held: self.lease.held,
            fleet_held: self.lease.fleet_held,
            leased: now < self.valid_until,
            allowance: self.allowance,
            running: self.running,
            want,
            weight: sent.weight,
            blocked: blocked_on.is_some(),
            jobs: sent.jobs,
            buckets: self.stock.report(now, blocked_on),
        }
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
        let sent = self.in_flight.take().expect("a request is out");
        self.link_up = true;
        match reply {
            Reply::Lease(lease, revised) => self.renew(now, sent, lease, revised),
            Reply::Left => self.finish(),
            Reply::Stale | Reply::Settings(_) => self.noticed = true,
        }
    }

    /// The request that is out, if any, will get no reply. It may yet reach the server.
    pub(crate) fn failed(&mut self, now: Duration) {
        self.link_up = false;
        self.next_call = now + self.timing.poll / 8;
        if self
            .in_flight
            .take()
            .is_some_and(|sent| sent.kind == Kind::Leave)
        {
            // The lease runs out by itself.
            self.finish();
        }
    }

    fn finish(&mut self) {
        self.phase = Phase::Left;
        self.valid_until = Duration::ZERO;
    }

    fn renew(&mut self, now: Duration, sent: Sent, mut lease: Lease, revised: Revised) {
        match self.phase {
            Phase::Joining(_) => self.phase = Phase::Joined,
            _ if self.valid_until <= now => self.lapses += 1,
            _ => {}
        }
        // The margin is for a clock that runs slower than the server's.
        self.valid_until = sent.at + self.timing.lease - self.timing.lease / 50;
        self.allowance = if self.is_leaving() { 0 } else { lease.grant };
        self.acked = self.sequence;

        self.unshared_pause
            .take_if(|until| Some(*until) == sent.pause_until);
        if lease.pause > 0 {
            self.paused_until = self
                .paused_until
                .max(now + Duration::from_micros(lease.pause));
        }

        // The shorter of two round trips, so that one freeze does not stretch the tokens' life.
        let round_trip = now.saturating_sub(sent.at);
        let drawn_by = sent.at + round_trip.min(self.round_trip);
        self.round_trip = round_trip;
        self.stock.acknowledge();
        // The tokens are listed by the settings of the request.
        if let Some(tokens) = lease
            .tokens
            .take()
            .filter(|_| sent.revision == self.current.revision)
        {
            self.stock
                .add(&tokens, drawn_by, lease.time, lease.jobs == sent.jobs);
        }
        self.adopt(revised.clone());
        if revised.settings == self.current.settings {
            self.stock.set_available(&lease.available);
        }

        let poll = match self.hears_notices || lease.grant >= sent.want {
            true => self.timing.poll,
            false => self.timing.poll / 8,
        };
        let waits = [
            (sent.want > 0).then_some(micros(poll)),
            lease.turn.filter(|_| lease.contended),
            lease.token_wait,
            (lease.pause > 0).then_some(lease.pause),
        ];
        let soonest = waits.into_iter().flatten().min().map(Duration::from_micros);
        let renewal = sent.at + self.timing.lease / 3;
        self.next_call = soonest.map_or(renewal, |wait| renewal.min(now + wait));
        (self.told, self.lease) = (sent, lease);
    }
}
