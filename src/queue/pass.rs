//! Owning the lists, and waking afterwards.
//!
//! Wakers are foreign code: they may panic, block or call back in. So an [`Owner`] only collects
//! them, and its [`Pass`] wakes them once the lists have been given up.

use core::{mem, task::Waker};

use super::{
    Queue, Rules,
    inbox::Arrivals,
    lists::{Lists, Progress},
    node::Loose,
    wakers::Wakers,
};
use crate::sync::{self, Uninterrupted};

pub(super) struct Pass<'q, R: Rules> {
    queue: &'q Queue<R>,
    wakers: Wakers,
    progress: Progress,
}

impl<'q, R: Rules> Pass<'q, R> {
    /// Lets `begin` own the lists or submit, and then does all the work that came of it.
    #[inline]
    pub(super) fn run<T>(queue: &'q Queue<R>, begin: impl FnOnce(&mut Self) -> T) -> T {
        let mut pass = Self {
            queue,
            wakers: Wakers::new(),
            progress: Progress::Done,
        };
        let output = begin(&mut pass);
        if !pass.is_finished() {
            pass.finish();
        }
        // Finished, so there is nothing to drop.
        mem::forget(pass);
        output
    }

    /// `run` and `submit` for the commonest pass under plain rules, which wakes one waiter. Its
    /// waker stays in registers, and a whole `Pass` is set up only if more turns out to be needed.
    #[inline(never)]
    pub(super) fn hand_over(queue: &'q Queue<R>) {
        let uninterrupted = Uninterrupted::begin();
        let Ok(parked) = queue.inbox.try_own() else {
            drop(uninterrupted);
            return queue.submit_with(None);
        };
        let grant = |lists: &mut Lists<R>| {
            if let Some(node) = parked {
                lists.enlist(queue, node);
            }
            lists.grant_exactly_one(queue)
        };
        // SAFETY: the inbox has just made this thread the one owner.
        let waker = unsafe { queue.with_lists(grant) };
        let Some(waker) = waker else {
            return Self::take_over(queue, None, Arrivals::NONE, uninterrupted);
        };
        // SAFETY: this is the owner, until the call succeeds.
        if let Err(arrivals) = unsafe { queue.inbox.give_up() } {
            return Self::take_over(queue, Some(waker), arrivals, uninterrupted);
        }
        drop(uninterrupted);
        waker.wake();
    }

    /// Goes on from a `hand_over` that still owns the lists.
    #[inline(never)]
    fn take_over(
        queue: &'q Queue<R>,
        waker: Option<Waker>,
        arrivals: Arrivals<R::Mark>,
        uninterrupted: Uninterrupted,
    ) {
        Self::run(queue, |pass| {
            if let Some(waker) = waker {
                pass.wakers.push(waker);
            }
            drop(Owner {
                pass,
                arrivals,
                _uninterrupted: uninterrupted,
            });
        });
    }

    /// Has `node` listed and a round run, by this thread or by the present owner.
    #[inline]
    pub(super) fn submit(&mut self, node: Option<Loose<R::Mark>>) {
        let uninterrupted = Uninterrupted::begin();
        if let Some(arrivals) = self.queue.inbox.own_or_submit(node) {
            drop(Owner {
                pass: self,
                arrivals,
                _uninterrupted: uninterrupted,
            });
        }
    }

    /// Owns the lists if nobody does. Every node that has been admitted is then in one of them.
    #[inline]
    pub(super) fn try_own(&mut self) -> Option<Owner<'_, 'q, R>> {
        let uninterrupted = Uninterrupted::begin();
        let parked = self.queue.inbox.try_own().ok()?;
        let mut owner = Owner {
            pass: self,
            arrivals: Arrivals::NONE,
            _uninterrupted: uninterrupted,
        };
        if let Some(node) = parked {
            let queue = owner.pass.queue;
            owner.with_lists(|lists, _| lists.enlist(queue, node));
        }
        Some(owner)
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
            self.submit(None);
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

/// Proof that this thread owns the lists. Dropping it runs rounds until they can be given up.
pub(super) struct Owner<'p, 'q, R: Rules> {
    pass: &'p mut Pass<'q, R>,
    arrivals: Arrivals<R::Mark>,
    _uninterrupted: Uninterrupted,
}

impl<R: Rules> Owner<'_, '_, R> {
    #[inline]
    pub(super) fn with_lists<T>(
        &mut self,
        work: impl FnOnce(&mut Lists<R>, &mut Wakers) -> T,
    ) -> T {
        let Pass { queue, wakers, .. } = self.pass;
        // SAFETY: this thread owns the lists, and its `Owner` is borrowed mutably.
        unsafe { queue.with_lists(|lists| work(lists, wakers)) }
    }
}

impl<R: Rules> Drop for Owner<'_, '_, R> {
    // A second copy of the round saves 15 instructions, and costs a kilobyte of flash.
    #[cfg_attr(target_os = "none", inline(never))]
    #[cfg_attr(not(target_os = "none"), inline)]
    fn drop(&mut self) {
        let queue = self.pass.queue;
        let mut arrivals = mem::replace(&mut self.arrivals, Arrivals::NONE);
        loop {
            self.pass.progress =
                self.with_lists(|lists, wakers| lists.round(queue, arrivals, wakers));
            // SAFETY: this is the owner, until the call succeeds.
            match unsafe { queue.inbox.give_up() } {
                Ok(()) => return,
                Err(more) => arrivals = more,
            }
        }
    }
}
