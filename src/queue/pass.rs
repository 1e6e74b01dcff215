//! Running rounds until the lists can be given up, and waking afterwards.
//!
//! Wakers are foreign code: they may panic, block or call back in. So the rounds only collect
//! them, and a [`Pass`] wakes them once its [`Owner`] has given the lists up.

use core::{mem, task::Waker};

use super::{
    Queue, Rules, cancel_request::CancelRequests, inbox::Arrivals, lists::Progress, node::Loose,
    owner::Owner, wakers::Wakers,
};
use crate::sync;

pub(super) struct Pass<'q, R: Rules> {
    queue: &'q Queue<R>,
    wakers: Wakers,
    progress: Progress,
}

impl<'q, R: Rules> Pass<'q, R> {
    /// Does all the work that there is. `waker` is that of a waiter whom `owner` has granted already.
    #[cfg_attr(not(target_os = "none"), inline)]
    pub(super) fn run(owner: Owner<'q, R>, waker: Option<Waker>) {
        let mut pass = Self {
            queue: owner.queue(),
            wakers: Wakers::new(),
            progress: Progress::Done,
        };
        if let Some(waker) = waker {
            pass.wakers.push(waker);
        }
        pass.run_rounds(owner);
        if !pass.is_finished() {
            pass.finish();
        }
        // Finished, so there is nothing to drop.
        mem::forget(pass);
    }

    /// The shortcut for the commonest pass, which wakes one waiter. Its waker stays in registers,
    /// and a whole `Pass` is set up only if more turns out to be needed.
    #[inline(never)]
    pub(super) fn hand_over(queue: &'q Queue<R>) {
        let Some(mut owner) = Owner::try_new(queue) else {
            return queue.submit_with(None);
        };
        let Some(waker) = owner.with_lists(|lists| lists.grant_exactly_one(queue)) else {
            return Self::take_over(owner, None);
        };
        if queue.rules.owes_reminders() {
            return Self::take_over(owner, Some(waker));
        }
        match owner.give_up() {
            Ok(()) => waker.wake(),
            Err(owner) => Self::take_over(owner, Some(waker)),
        }
    }

    /// Lists a new waiter. A whole `Pass` follows only if somebody may be granted or refused.
    #[inline(never)]
    pub(super) fn enlist(queue: &'q Queue<R>, node: Loose<R::Mark>) {
        let Some(mut owner) = Owner::try_new(queue) else {
            return queue.submit_with(Some(node));
        };
        let is_done = owner.with_lists(|lists| lists.enlist_without_round(queue, node));
        if let Err(owner) = if is_done { owner.give_up() } else { Err(owner) } {
            Self::take_over(owner, None);
        }
    }

    /// `run`, kept out of the shortcuts.
    #[cfg_attr(not(target_os = "none"), inline(never))]
    pub(super) fn take_over(owner: Owner<'q, R>, waker: Option<Waker>) {
        Self::run(owner, waker);
    }

    #[cfg_attr(not(target_os = "none"), inline)]
    fn run_rounds(&mut self, mut owner: Owner<'q, R>) {
        let mut served = CancelRequests::NONE;
        loop {
            let arrivals = mem::replace(&mut owner.arrivals, Arrivals::NONE);
            self.progress = owner.with_lists(|lists| {
                lists.round(self.queue, arrivals, &mut served, &mut self.wakers)
            });
            match owner.give_up() {
                Ok(()) => break,
                Err(still_owner) => owner = still_owner,
            }
        }
        // Not sooner, or a woken thread could take the core from the owner. Not later, because a
        // waker may need a lock that one of these threads holds.
        served.answer();
    }

    #[inline]
    fn is_finished(&self) -> bool {
        self.wakers.is_empty() && self.progress == Progress::Done
    }

    #[inline]
    fn finish(&mut self) {
        self.wakers.wake_all();
        if self.progress == Progress::Unfinished {
            self.go_on();
        }
    }

    /// A loop, because recursion would grow the stack with the number of waiters.
    #[cold]
    fn go_on(&mut self) {
        while mem::replace(&mut self.progress, Progress::Done) == Progress::Unfinished {
            if let Some(owner) = Owner::or_submit(self.queue, None) {
                self.run_rounds(owner);
            }
            self.wakers.wake_all();
        }
    }
}

/// Reached only when a waker has panicked. The other waiters are still owed their wake-ups.
impl<R: Rules> Drop for Pass<'_, R> {
    #[cold]
    fn drop(&mut self) {
        while !self.is_finished() {
            sync::during_unwind(|| self.finish());
        }
    }
}
