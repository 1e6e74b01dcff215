//! Whether a request passes both its key's buckets and the overall one, and if not, when it will.
//! All of it runs under the key's lock, and none of it runs foreign code.

use core::{
    hash::{BuildHasher, Hash},
    time::Duration,
};

use super::{KeyedRateLimiter, state::KeyState, waiting::Overall};
use crate::rate::{Refusal, Ticks, TokenRequest};

impl<K: Hash + Eq, C, S: BuildHasher> KeyedRateLimiter<K, C, S> {
    /// For one who will not wait.
    #[inline(always)]
    pub(super) fn check(
        &self,
        state: &mut KeyState,
        cost: u32,
        now: Duration,
    ) -> Result<(), Refusal> {
        // The commonest case. Its result stays in registers, and most of its arithmetic can start
        // before the key's entry is loaded.
        let gcra = self.buckets.in_force(0, None);
        if state.is_plain() && self.overall.is_none() && !gcra.is_fixed {
            let (now, worth) = (
                gcra.ticks(now),
                Ticks::from(gcra.per_token) * Ticks::from(cost),
            );
            let full_at = now.max(state.full_at) + worth;
            if full_at <= now + gcra.capacity() {
                state.full_at = full_at;
                return Ok(());
            }
        }
        self.check_fully(state, cost, now)
    }

    #[inline(never)]
    fn check_fully(&self, state: &mut KeyState, cost: u32, now: Duration) -> Result<(), Refusal> {
        let request = newcomer(state, cost, now);
        let mut answer = self.ask_key(state, request);
        if let Some(overall) = &self.overall {
            let both = answer.and_then(|full_at| {
                overall.throttle.check(cost, now, unasked(state))?;
                Ok(full_at)
            });
            answer = both.map_err(|refusal| self.forecast(state, overall, cost, now, refusal));
        }
        self.spend(state, request, answer?);
        Ok(())
    }

    /// When the key's first bucket will be full if all of them give the tokens, or the refusal that
    /// holds longest. It takes nothing.
    #[inline]
    pub(super) fn ask_key(
        &self,
        state: &KeyState,
        request: TokenRequest,
    ) -> Result<Ticks, Refusal> {
        let first = self.buckets.gcra(state).take(state.full_at, request);
        let others = self.buckets.each(state).skip(1);
        let refusals = others.filter_map(|(gcra, full_at)| gcra.take(full_at, request).err());
        refusals
            .chain(first.err())
            .max_by_key(lasts)
            .map_or(first, Err)
    }

    /// Takes what [`ask_key`](Self::ask_key) has allowed. `first` was its answer.
    #[inline]
    fn spend(&self, state: &mut KeyState, request: TokenRequest, first: Ticks) {
        let mut first = Some(Ok(first));
        self.buckets.change(state, |gcra, bucket| {
            if let Ok(full_at) = first
                .take()
                .unwrap_or_else(|| gcra.take(bucket.full_at, request))
            {
                bucket.spend(gcra, request.now, full_at);
            }
        });
    }

    /// What `check` would refuse with. It takes nothing.
    pub(super) fn refusal(&self, state: &KeyState, cost: u32, now: Duration) -> Option<Refusal> {
        let own = self.ask_key(state, newcomer(state, cost, now)).err();
        let Some(overall) = &self.overall else {
            return own;
        };
        let (shared, full_at) = overall.throttle.read(now);
        let mut request = overall.throttle.line().newcomer(cost, now);
        request.reserved += unasked(state);
        let refusal = own.or(shared.take(full_at, request).err())?;
        Some(self.forecast(state, overall, cost, now, refusal))
    }

    /// For one who will join the key's line if refused.
    pub(super) fn arrive(
        &self,
        state: &mut KeyState,
        cost: u32,
        now: Duration,
    ) -> Result<(), Refusal> {
        let request = newcomer(state, cost, now);
        let Some(overall) = &self.overall else {
            return self.take(state, request, 0);
        };
        self.take(
            state,
            request,
            overall.throttle.line().demand() + unasked(state),
        )
        .map_err(|refusal| self.forecast(state, overall, cost, now, refusal))
    }

    /// For one who waits, or would: it may catch up. It leaves `overall_reserved` to others.
    pub(super) fn take(
        &self,
        state: &mut KeyState,
        request: TokenRequest,
        overall_reserved: u64,
    ) -> Result<(), Refusal> {
        let (gcra, before, TokenRequest { cost, now, .. }) =
            (self.buckets.gcra(state), state.full_at, request);
        // A take from one bucket is not backdated to before the other had the tokens: the waiter could
        // not have passed then, however promptly it was woken.
        let not_before = |moment: Duration| TokenRequest {
            backdate_to: request.backdate_to.max(moment.min(now)),
            ..request
        };
        let mut own = match &self.overall {
            Some(overall) if request.backdate_to < now => {
                let (gcra, full_at) = overall.throttle.read(now);
                not_before(gcra.ready_at(full_at, cost))
            }
            _ => request,
        };
        if let Some(key) = state.line() {
            own = key.line.follow_on(own, gcra, before);
        }
        let after = self.ask_key(state, own)?;
        if let Some(overall) = &self.overall {
            overall.throttle.take(TokenRequest {
                reserved: overall_reserved,
                ..not_before(self.key_ready_at(state, cost))
            })?;
        }
        self.spend(state, own, after);
        if let Some(key) = state.line() {
            key.line.note_pass(now, gcra, after);
        }
        Ok(())
    }

    fn key_ready_at(&self, state: &KeyState, cost: u32) -> Duration {
        let moments = self
            .buckets
            .each(state)
            .map(|(gcra, full_at)| gcra.ready_at(full_at, cost));
        moments.max().unwrap_or_default()
    }

    /// What to tell a newcomer whom one of the buckets gave `refusal`: when both will have served
    /// the waiters and have enough left.
    #[inline(never)]
    fn forecast(
        &self,
        state: &KeyState,
        overall: &Overall,
        cost: u32,
        now: Duration,
        refusal: Refusal,
    ) -> Refusal {
        let (shared, shared_full_at) = overall.throttle.read(now);
        let mut request = newcomer(state, cost, now);
        if request.reserved != 0 {
            // Nobody takes anything until the key's first waiter can pass both buckets. One that is full
            // before then overflows, so the takes count from that moment.
            let first = self
                .key_ready_at(state, 1)
                .max(shared.ready_at(shared_full_at, 1));
            request.backdate_to = first.max(now);
        }
        let own_backlog = state.line().map_or(0, |key| key.backlog.get());
        let others = match overall.throttle.line().demand() {
            // A backlog moves up behind its key's head. With no head in line, it is kept and not polled.
            0 => 0,
            heads => heads + overall.backlog.get().saturating_sub(own_backlog),
        };
        let reserved = others + unasked(state);
        let answers = [
            shared.take(
                shared_full_at,
                TokenRequest {
                    reserved,
                    ..request
                },
            ),
            self.ask_key(state, request),
        ];
        // Of equals the last is chosen, which is the key's.
        answers
            .into_iter()
            .filter_map(Result::err)
            .max_by_key(lasts)
            .unwrap_or(refusal)
    }
}

/// What somebody who is not in the key's line may ask of its bucket.
#[inline]
pub(super) fn newcomer(state: &KeyState, cost: u32, now: Duration) -> TokenRequest {
    match state.line() {
        Some(key) => key.line.newcomer(cost, now),
        None => TokenRequest::new(cost, now),
    }
}

/// What a newcomer to this key must leave in the overall bucket, beyond the overall line's demand.
#[inline]
pub(super) fn unasked(state: &KeyState) -> u64 {
    state
        .line()
        .map_or(0, |key| key.line.demand_outside_overall_line())
}

/// Orders refusals by how long they hold.
pub(super) fn lasts(refusal: &Refusal) -> (bool, Option<Duration>) {
    let wait = refusal.into_wait();
    (wait.is_err(), wait.ok())
}
