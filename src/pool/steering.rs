//! Changing a pool while it runs. None of these calls waits for a job.
//!
//! Each writes the pool's one copy of its state, and then has the waiters judged again: in the queue,
//! and in the scheduler if the pool has keys. The scheduler's half is in a `defer!`, so that it runs
//! even if a waker in the queue panics.

use scopeguard::defer;

use super::{Pool, PoolClock, events};
use crate::bounds::InvalidSetting;

impl<C: PoolClock> Pool<C> {
    /// The most weight that may run at once.
    #[inline]
    pub fn limit(&self) -> usize {
        self.rules().limit()
    }

    /// Changes the limit, from any thread.
    ///
    /// Raising it starts queued jobs. Lowering it stops none: nothing starts until the running
    /// jobs fit, and queued jobs that are now heavier than the limit get
    /// [`TooHeavy`](super::PoolError::TooHeavy).
    ///
    /// ```
    /// let pool = permit_pool::Pool::new(8);
    /// let _running = pool.try_reserve()?;
    /// pool.set_limit(1);
    /// assert!(pool.try_reserve().is_err());
    /// # Ok::<(), permit_pool::PoolError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `limit` is 0 or above [`Pool::MAX_LIMIT`]. To start nothing, [`pause`](Self::pause).
    #[track_caller]
    pub fn set_limit(&self, limit: usize) {
        crate::bounds::or_panic(self.try_set_limit(limit));
    }

    /// Like [`set_limit`](Self::set_limit), but returns an error where that panics.
    pub fn try_set_limit(&self, limit: usize) -> Result<(), InvalidSetting> {
        Pool::check_limit(limit)?;
        while !self.replace_limit(self.limit(), limit, "set_limit") {}
        Ok(())
    }

    /// Slots are removed before the limit falls and added after it rises. So however setters
    /// interleave, there are never more slots than the limit that is stored.
    pub(super) fn replace_limit(&self, old: usize, new: usize, by: &'static str) -> bool {
        if old == new {
            return true;
        }
        defer!(self.reschedule());
        let removed = old.saturating_sub(new);
        // This fails only while other threads are also part way through removing, between them,
        // more than `MAX_LIMIT` slots. All but one of them will put theirs back.
        if self.queue.reduce(removed).is_err() {
            return false;
        }
        if !self.rules().replace_limit(old, new) {
            self.queue.release(removed);
            return false;
        }
        match new.checked_sub(old) {
            Some(added) => self.queue.release(added),
            // For the pass that refuses those who are now too heavy.
            None => self.queue.submit(),
        }
        events::limit_changed(old, new, by);
        true
    }

    /// Starts no more jobs until [`resume`](Self::resume). Jobs are still accepted and queued, and
    /// those that are running carry on.
    ///
    /// ```
    /// let pool = permit_pool::Pool::new(8);
    /// pool.pause();
    /// assert!(pool.try_reserve().is_err());
    /// pool.resume();
    /// assert!(pool.try_reserve().is_ok());
    /// ```
    pub fn pause(&self) {
        self.note_pause();
        self.queue.pause();
    }

    /// Undoes any number of calls to [`pause`](Self::pause).
    pub fn resume(&self) {
        defer!(self.reschedule());
        self.queue.resume();
    }

    /// Whether the pool is [paused](Self::pause).
    pub fn is_paused(&self) -> bool {
        self.queue.is_paused()
    }

    /// Refuses the jobs that are queued now with [`Cleared`](super::PoolError::Cleared), and stops
    /// the maps that are under way, with their retries. Other jobs that are running, have not been
    /// polled yet or are between attempts are not in the queue, and carry on.
    pub fn clear(&self) {
        defer!(self.reschedule());
        self.rules().clear();
        self.queue.submit();
    }

    /// Refuses new jobs with [`Closed`](super::PoolError::Closed), for good, and stops maps from
    /// starting new inputs. Jobs that were accepted still run, retries and all.
    ///
    /// ```
    /// use permit_pool::{Pool, PoolError};
    ///
    /// let pool = Pool::new(8);
    /// let accepted = pool.spawn_limited(async { 1 });
    /// pool.close();
    /// assert_eq!(smol::block_on(accepted), Ok(1));
    /// assert_eq!(smol::block_on(pool.spawn_limited(async { 2 })), Err(PoolError::Closed));
    /// ```
    pub fn close(&self) {
        defer!(self.reschedule());
        self.counters.close();
        self.rules().close();
        self.queue.submit();
    }

    /// [Closes](Self::close) the pool, and ends every wait now, even if the pool is paused. Jobs that
    /// have not started, or are between attempts, get [`Closed`](super::PoolError::Closed). Attempts
    /// that are running finish, and are not retried. Follow it with `drain` to wait for those.
    ///
    /// ```
    /// use permit_pool::{Pool, PoolError};
    ///
    /// let pool = Pool::new(1);
    /// let running = pool.try_reserve()?.run(async { 1 });
    /// let waiting = pool.spawn_limited(async { 2 });
    /// pool.shutdown();
    /// assert_eq!(smol::block_on(waiting), Err(PoolError::Closed));
    /// assert_eq!(smol::block_on(running), 1);
    /// # Ok::<(), PoolError>(())
    /// ```
    pub fn shutdown(&self) {
        defer!(self.reschedule());
        self.counters.close();
        self.rules().close();
        self.queue.close();
    }

    #[inline]
    pub(crate) fn is_shut_down(&self) -> bool {
        self.queue.is_closed()
    }

    /// Whether the pool is [closed](Self::close).
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.counters.is_closed()
    }
}
