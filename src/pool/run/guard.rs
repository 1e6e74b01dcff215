//! What a job owes its pool. Dropping a `JobGuard` pays it, so no path out of a job can leak.

use core::{mem, time::Duration};

use scopeguard::defer;

use crate::{
    policy::{Outcome, Report},
    pool::{
        EndReason, JobOptions, PoolError, PoolHandle,
        admit::{
            conditions::Held,
            keys::{KeyRef, Keys},
        },
        clocked::IfTimed,
    },
    sync::{AtomicU32, Capability, Ordering::Relaxed},
};

pub(crate) struct JobGuard<P: PoolHandle> {
    pub(crate) handle: P,
    /// They do not change while a slot is held.
    pub(crate) options: JobOptions<P>,
    has_slot: bool,
    /// Whether the job has been counted in and not yet out.
    is_accepted: bool,
    taken: IfTimed<P::Clock, Taken>,
    counts: IfTimed<P::Clock, Counts>,
}

/// What has been taken along with the slot.
#[derive(Default)]
struct Taken {
    /// When, if the pool needs to know.
    at: Duration,
    /// One byte, because a load that spans several recent stores stalls the processor.
    parts: u8,
}

const OFFER: u8 = 1;
const KEY: u8 = 2;
const TOKENS: u8 = 4;
/// Until the attempt has begun, all the rest is given back unused.
const BEGUN: u8 = 8;
/// With `OFFER`: the job's place among the queued has passed to its new waiter.
const REQUEUED: u8 = 16;
/// The bits from here up are a [`Held`].
const HELD_SHIFT: u32 = 5;

/// Where the job shows in the pool's figures.
#[derive(Default)]
struct Counts {
    is_at_key: bool,
    is_between_attempts: bool,
    has_failed: bool,
}

/// What an attempt's end has to say. It fits in two registers, so a linker can see that a program
/// makes no reports, and leave their code out.
#[derive(Clone, Copy)]
pub(crate) struct Ending<'a> {
    /// For the error rate.
    pub(crate) outcome: Option<Outcome>,
    pub(crate) report: Option<&'a Report>,
}

impl Ending<'_> {
    /// To an adaptive limit, an attempt with nothing to say is a success. One that has a report and
    /// no outcome was cut short.
    fn outcome_for_limit(self) -> Option<Outcome> {
        self.outcome
            .or(self.report.is_none().then_some(Outcome::Success))
    }
}

impl<P: PoolHandle> JobGuard<P> {
    #[inline]
    pub(crate) fn new(handle: P, options: JobOptions<P>) -> Self {
        Self::with_acceptance(handle, options, false)
    }

    /// For a job that the caller has just tried to count in. That spares a copy through memory.
    #[inline(always)]
    pub(crate) fn with_acceptance(handle: P, options: JobOptions<P>, is_accepted: bool) -> Self {
        Self {
            handle,
            options: options.by_fields(),
            has_slot: false,
            is_accepted,
            taken: IfTimed::<P::Clock, _>::new(Taken::default),
            counts: IfTimed::<P::Clock, _>::new(Counts::default),
        }
    }

    /// Counts a new job in, or as refused if the pool is closed.
    #[inline]
    pub(crate) fn accept(&mut self) -> Result<(), PoolError> {
        self.is_accepted = self.handle.pool().count_in(P::stripe_of(&self.handle));
        self.is_accepted.then_some(()).ok_or(PoolError::Closed)
    }

    #[inline]
    pub(crate) fn key(&self) -> Option<(&Keys, &KeyRef)> {
        P::keys_of(&self.handle).zip(self.options.key())
    }

    /// Takes charge of a slot that the queue has handed out.
    #[inline]
    pub(crate) fn occupy(&mut self) {
        self.has_slot = true;
    }

    #[inline]
    fn note(&mut self, change: impl FnOnce(&mut Taken)) {
        self.taken.get_mut().map(change);
    }

    pub(crate) fn hold_offer(&mut self) {
        self.occupy();
        self.note(|taken| taken.parts |= OFFER);
    }

    /// The slot is the job's own from here on, and the queue may offer the next.
    pub(crate) fn accept_offer(&mut self) {
        self.note(|taken| taken.parts &= !OFFER);
        let pool = self.handle.pool();
        pool.rules().give_up_place(self.options.weight);
        if pool.rules().end_offer(self.options.weight) {
            pool.queue.submit();
        }
    }

    /// The job has turned its offer down, and is about to queue again without being counted anew.
    pub(crate) fn keep_place(&mut self) {
        self.note(|taken| taken.parts |= REQUEUED);
    }

    #[inline]
    pub(crate) fn note_time(&mut self, now: Duration) {
        self.note(|taken| taken.at = now);
    }

    #[inline]
    pub(crate) fn note_key(&mut self) {
        self.note(|taken| taken.parts |= KEY);
    }

    #[inline]
    pub(crate) fn note_held(&mut self, held: Held) {
        debug_assert!(held.0.leading_zeros() >= HELD_SHIFT);
        self.note(|taken| taken.parts |= held.0 << HELD_SHIFT);
    }

    #[inline]
    pub(crate) fn note_charge(&mut self) {
        self.note(|taken| taken.parts |= TOKENS);
    }

    /// The job has been admitted, after a wait that began at `since`.
    #[inline]
    pub(crate) fn record_wait(&self, since: impl FnOnce() -> Option<Duration>) {
        if let Some((clocked, taken)) = self.handle.pool().clocked.get().zip(self.taken.get()) {
            clocked
                .health
                .started(|| taken.at.saturating_sub(since().unwrap_or(taken.at)));
        }
    }

    /// From here on the attempt has used what it took.
    #[inline]
    pub(crate) fn begin(&mut self) {
        self.note(|taken| taken.parts |= BEGUN);
        let has_failed = self.counts.get().is_some_and(|counts| counts.has_failed);
        if let Some(clocked) = self.handle.pool().clocked.get().filter(|_| has_failed) {
            clocked.counters.retries.increment(Relaxed);
        }
    }

    /// Whether the job counts as queued though it is not in the pool's own queue.
    #[inline]
    pub(crate) fn set_at_key(&mut self, is_at_key: bool) {
        let conditions = self
            .handle
            .pool()
            .conditions()
            .filter(|_| P::keys_of(&self.handle).is_some());
        if let Some((conditions, counts)) = conditions.zip(self.counts.get_mut()) {
            set_counted(&mut counts.is_at_key, is_at_key, &conditions.counts.at_keys);
        }
    }

    #[inline]
    pub(crate) fn set_between_attempts(&mut self, is_between: bool) {
        if let Some((clocked, counts)) = self.handle.pool().clocked.get().zip(self.counts.get_mut())
        {
            counts.has_failed |= is_between;
            set_counted(
                &mut counts.is_between_attempts,
                is_between,
                &clocked.retries.between_attempts,
            );
        }
    }

    /// Takes over the slot of `other`, a guard of the same pool, with the options that it is for.
    #[inline]
    pub(crate) fn take_slot_from(&mut self, other: &mut Self) {
        self.options = other.options.clone();
        self.has_slot = mem::take(&mut other.has_slot);
        mem::swap(&mut self.taken, &mut other.taken);
    }

    /// Gives back the slot, if one is held, for an attempt that did not finish or never began.
    #[inline]
    pub(crate) fn vacate(&mut self) {
        if self.has_slot {
            self.end_attempt(None, false);
        }
    }

    /// **The one ending.** It feeds back what the attempt taught and only then frees the slot, so
    /// that the lesson holds for the next job. The job stays accepted, but may let go of its key if
    /// the attempt `is_last`.
    #[inline(always)]
    pub(crate) fn end_attempt(&mut self, ending: Option<Ending<'_>>, is_last: bool) {
        self.has_slot = false;
        if let Some(outcome) = ending.and_then(|ending| ending.outcome) {
            self.handle.pool().counters.record(outcome);
        }
        if self.end_quickly(ending, is_last) {
            self.note(|taken| taken.parts = 0);
            self.give_back_slot();
        } else {
            self.end_timed_attempt(ending);
        }
    }

    /// Does all but free the slot, if there is nothing to feed back and no lock to take.
    #[inline(always)]
    fn end_quickly(&mut self, ending: Option<Ending<'_>>, is_last: bool) -> bool {
        let Some(&Taken { parts, .. }) = self.taken.get() else {
            return true;
        };
        // Firmware would rather have the flash than the shortcut.
        cfg!(not(target_os = "none"))
            && parts & !(KEY | TOKENS) == BEGUN
            && ending.is_none_or(|ending| ending.report.is_none())
            && !self.handle.pool().measures_time()
            && self.options.try_release_key(is_last)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn give_back_slot(&self) {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        pool.rules().vacate(weight);
        pool.queue.release(weight as usize);
    }

    #[inline(never)]
    fn end_timed_attempt(&mut self, ending: Option<Ending<'_>>) {
        let (pool, weight) = (self.handle.pool(), self.options.weight);
        let Some((clocked, taken)) = pool.clocked.get().zip(self.taken.get_mut()) else {
            return self.give_back_slot();
        };

        let (parts, at) = (mem::take(&mut taken.parts), taken.at);
        let has = |part: u8| parts & part != 0;
        let was_offered = Capability::Conditions.is_used() && has(OFFER);

        // These run last to first, and even if the clock or a waker panics.
        defer! {
            if was_offered {
                pool.queue.submit();
            }
        }
        defer! {
            if was_offered {
                if !has(REQUEUED) {
                    pool.rules().give_up_place(weight);
                }
                pool.rules().decline_offer(weight, self.options.priority);
            }
            self.give_back_slot();
        }
        defer! {
            pool.release_held(Held(parts >> HELD_SHIFT), weight);
        }
        // After the key, whose next job may be more urgent than those that waited for a refund.
        let mut has_eased = scopeguard::guard(false, |has_eased| {
            if has_eased {
                pool.recheck();
            }
        });
        let key = self.key().filter(|_| has(KEY));
        defer! {
            if let Some((keys, key)) = key {
                keys.release(pool, key, weight, (!has(BEGUN)).then_some(at));
            }
        }

        let Some(costs) = self.options.costs.get() else {
            return;
        };
        if !has(BEGUN) {
            pool.refund_held(Held(parts >> HELD_SHIFT), costs);
            if Capability::Conditions.is_used() && has(TOKENS) {
                pool.refund_start(costs, at);
            }
            return;
        }
        if let Some(report) = ending.and_then(|ending| ending.report) {
            *has_eased = pool.apply_report(costs, report, at, |delay| {
                let Some((keys, key)) = key else {
                    return Some(delay);
                };
                keys.pause_for(pool, key, delay);
                None
            });
        }
        if clocked.health.measures_time() {
            let outcome = ending.and_then(Ending::outcome_for_limit);
            clocked.health.ended(pool, at, weight, outcome);
        }
        if let Some(report) = ending.and_then(|ending| ending.report) {
            pool.count_if_bad(report);
        }
    }

    /// Gives the slot back and then counts the job out, so that `drain` finds the pool empty.
    #[cfg_attr(not(target_os = "none"), inline)]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn end(&mut self, reason: EndReason) {
        scopeguard::guard(self, |this| this.end_vacated(reason)).vacate();
    }

    /// Ends a job whose slot was held as a guard, with what it has learned. With no `outcome`, it
    /// teaches an adaptive limit nothing.
    #[inline]
    pub(crate) fn finish(
        &mut self,
        outcome: Option<Outcome>,
        report: Option<&Report>,
        reason: EndReason,
    ) {
        let ending = (outcome.is_some() || report.is_some()).then_some(Ending { outcome, report });
        scopeguard::guard(self, |this| this.end_vacated(reason)).end_attempt(ending, true);
    }

    /// All that is left of `end` when the slot has been given back.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    #[cfg_attr(target_os = "none", inline(never))]
    pub(crate) fn end_vacated(&mut self, reason: EndReason) {
        if self.is_counted_aside() {
            self.leave_counts();
        }
        self.options.clear_key();
        if mem::take(&mut self.is_accepted) {
            self.handle
                .pool()
                .count_out(reason, P::stripe_of(&self.handle));
        }
    }

    #[inline]
    fn is_counted_aside(&self) -> bool {
        self.counts
            .get()
            .is_some_and(|counts| counts.is_at_key | counts.has_failed)
    }

    #[cold]
    fn leave_counts(&mut self) {
        self.set_at_key(false);
        self.set_between_attempts(false);
        self.counts = IfTimed::<P::Clock, _>::new(Counts::default);
    }

    #[cold]
    fn abandon(&mut self) {
        self.end(EndReason::Cancelled);
    }
}

/// Keeps `count` equal to the number of flags that are set. Relaxed: it guards no data.
#[inline]
fn set_counted(flag: &mut bool, value: bool, count: &AtomicU32) {
    match (mem::replace(flag, value), value) {
        (false, true) => _ = count.fetch_add(1, Relaxed),
        (true, false) => _ = count.fetch_sub(1, Relaxed),
        _ => {}
    }
}

impl<P: PoolHandle> Drop for JobGuard<P> {
    #[inline]
    fn drop(&mut self) {
        if self.is_accepted || self.has_slot || self.is_counted_aside() {
            self.abandon();
        }
    }
}
