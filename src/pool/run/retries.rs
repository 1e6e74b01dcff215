//! Whether a failed attempt is followed by another: the job's `Retry`, and the pool's budget.

use core::time::Duration;

use super::{attempt::Plan, guard::JobGuard};
use crate::{
    policy::{History, Outcome, Report, Retry, RetryBudget, RetryWhen},
    pool::{Pool, PoolClock, PoolError, PoolHandle, events},
    sync::{AtomicU32, Ordering::Relaxed, const_fn},
};

/// Relaxed: each change is one read-modify-write, and guards no data.
pub(crate) struct Retries {
    /// How many jobs have been given a salt for their jitter, modulo 2^32.
    salts: AtomicU32,
    budget: Option<RetryBudget>,
    balance: AtomicU32,
    /// No machine has the memory for 2^32 of them.
    pub(crate) between_attempts: AtomicU32,
}

impl Retries {
    const_fn! {
        pub(crate) const fn new(budget: Option<RetryBudget>) -> Self {
            Self {
                salts: AtomicU32::new(0),
                budget,
                balance: AtomicU32::new(match budget {
                    Some(budget) => budget.initial_balance(),
                    None => 0,
                }),
                between_attempts: AtomicU32::new(0),
            }
        }
    }

    fn note_first_attempt(&self) {
        if let Some(budget) = self.budget {
            let deposit = |balance| Some(budget.deposit(balance)).filter(|&new| new != balance);
            let _ = self.balance.fetch_update(Relaxed, Relaxed, deposit);
        }
    }

    fn pay_for_retry(&self) -> bool {
        self.budget.is_none_or(|budget| {
            let withdraw = |balance| budget.withdraw(balance);
            self.balance
                .fetch_update(Relaxed, Relaxed, withdraw)
                .is_ok()
        })
    }
}

impl<C: PoolClock> Pool<C> {
    /// Differs between the jobs of a pool, and repeats from run to run.
    pub(crate) fn retry_salt(&self) -> u64 {
        let salts = self.clocked.get().map(|clocked| &clocked.retries.salts);
        salts.map_or(0, |salts| salts.fetch_add(1, Relaxed).into())
    }

    /// When to try again after an attempt that ended in `result`, if at all. `delay_left` says how
    /// long from a given time the job could not start in any case.
    pub(crate) fn next_attempt<T, E>(
        &self,
        retry: &Retry<impl RetryWhen<E>>,
        history: &mut History,
        result: &Result<Result<T, E>, PoolError>,
        delay_left: impl FnOnce(Duration) -> Duration,
    ) -> Option<Duration> {
        let retries = &self.clocked.get()?.retries;
        if history.failures == 0 {
            retries.note_first_attempt();
        }
        let error = match result {
            _ if self.is_shut_down() => return None,
            Ok(Err(error)) => Some(error),
            Err(PoolError::Timeout) => None,
            Ok(Ok(_)) | Err(_) => return None,
        };
        let (now, deadline) = (self.now(), retry.deadline(history));
        let due = retry
            .next_attempt(history, error, now)
            .filter(|_| {
                deadline == Duration::MAX || now.saturating_add(delay_left(now)) <= deadline
            })
            .filter(|_| retries.pay_for_retry())?;
        events::retrying(history.failures, due - now);
        Some(due)
    }
}

impl<P: PoolHandle> JobGuard<P> {
    /// The longest delay that holds this job back, once its attempt's `report` has taken effect.
    pub(super) fn delay_left(&self, report: Option<&Report>, now: Duration) -> Duration {
        let pool = self.handle.pool();
        let mut reported = report.and_then(|report| pool.figures_of(report)?.delay());
        let of_keys = self
            .holds_keys()
            .then(|| self.keys_delay_left(&mut reported));
        let of_pool = pool
            .conditions()
            .map(|conditions| conditions.delay_left(now));
        of_pool
            .max(reported)
            .max(of_keys.flatten())
            .unwrap_or_default()
    }
}

/// The plan of a lone job with retries.
pub(crate) struct Retried<V> {
    retry: Retry<V>,
    salt: u64,
    /// From the first poll on.
    history: Option<History>,
}

impl<V> Retried<V> {
    pub(crate) fn new<C: PoolClock>(retry: Retry<V>, pool: &Pool<C>) -> Self {
        Self {
            retry,
            salt: pool.retry_salt(),
            history: None,
        }
    }
}

impl<T, E, V: RetryWhen<E>> Plan<Result<T, E>> for Retried<V> {
    const RETRIES: bool = true;

    fn outcome(output: &Result<T, E>) -> Option<Outcome> {
        Some(Outcome::of(output))
    }

    fn asking<P: PoolHandle>(&mut self, guard: &mut JobGuard<P>) {
        let pool = guard.handle.pool();
        let Some(history) = &self.history else {
            return self.history = Some(History::new(pool.now(), self.salt));
        };
        let deadline = self.retry.deadline(history);
        if deadline != Duration::MAX {
            let left = deadline.saturating_sub(pool.now());
            guard.options.shorten_queue_timeout(left);
        }
    }

    fn next_attempt<C: PoolClock>(
        &mut self,
        pool: &Pool<C>,
        result: &Result<Result<T, E>, PoolError>,
        delay_left: impl FnOnce(Duration) -> Duration,
    ) -> Option<Duration> {
        pool.next_attempt(&self.retry, self.history.as_mut()?, result, delay_left)
    }
}
