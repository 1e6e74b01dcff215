//! The engine's loop, and its two steps: start a job, and poll one that was woken.
//!
//! Even rare steps are inlined, since one call that took `Parts` would keep all of it in memory.

use core::{
    mem,
    task::{Context, Poll},
};

use futures_core::Stream;

use super::{Ended, Intake, Parts, ROUND, Turn};
use crate::{
    map::{
        MapRetry, Weigh,
        entry::{Entry, Spare, Stage},
        slots::Slots,
    },
    policy::History,
    pool::{Applicant, Fate, PoolError, PoolHandle, Watch},
};

/// It carries no output: each layer that an output passes through costs a copy.
enum Step {
    /// There was nothing to do.
    Idle,
    Progress,
    /// This entry has just started, or was woken.
    Poll(usize),
    /// The job at this position is over without running.
    Refused(u64, PoolError),
}

impl<P, I, F, X, W, G, R, T, S, Fut, O> Parts<'_, P, I, F, X, W, G, R, T, S>
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future<Output = O>,
    X: Future,
    W: Watch<O>,
    G: Weigh<T>,
    R: MapRetry<T, O>,
    S: Slots<Entry<P, T, Fut>>,
{
    /// Takes the two steps by turns, so that neither endless inputs nor busy jobs starve the other.
    #[inline]
    pub(super) fn advance(&mut self, held: usize, cx: &mut Context<'_>) -> Poll<Option<Ended<O>>> {
        let (mut may_start, mut may_be_woken) = (true, true);
        loop {
            if self.books.polls_left == 0 {
                self.books.polls_left = ROUND;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let step = if may_be_woken && (mem::take(&mut self.books.woken_first) || !may_start) {
                let step = self.next_woken();
                may_be_woken = !matches!(step, Step::Idle);
                // A job that failed has freed its slot, or one that rested may want one.
                may_start |= R::RETRIES;
                step
            } else {
                // The last try before sleeping is the one that joins the queue.
                let step = self.start_next(held, !may_be_woken, cx);
                may_start = !matches!(step, Step::Idle);
                self.books.woken_first = true;
                if !may_start && !may_be_woken {
                    break;
                }
                step
            };
            match step {
                Step::Idle | Step::Progress => {}
                Step::Refused(position, error) => return Poll::Ready(Some((position, Err(error)))),
                Step::Poll(index) => {
                    if let Some(ended) = self.poll_entry(index, cx) {
                        return Poll::Ready(Some(ended));
                    }
                }
            }
        }
        if self.books.active == 0 && self.books.intake != Intake::Open {
            return Poll::Ready(None);
        }
        self.books.polls_left = ROUND;
        self.slots.as_mut().park(cx.waker());
        Poll::Pending
    }

    #[inline]
    fn start_next(&mut self, held: usize, may_queue: bool, cx: &mut Context<'_>) -> Step {
        if let Turn::Nobody = self.turn {
            self.choose_turn(held, cx);
        }
        match *self.turn {
            Turn::Input(..) => self.start_input(may_queue, cx),
            Turn::Retry(index) if R::RETRIES => self.start_retry(index, may_queue, cx),
            _ => Step::Idle,
        }
    }

    /// Retries go first, because they hold room in the window.
    #[inline]
    fn choose_turn(&mut self, held: usize, cx: &mut Context<'_>) {
        if let Some(index) = R::RETRIES
            .then(|| self.books.due.pop_front(self.slots.as_mut()))
            .flatten()
        {
            *self.turn = Turn::Retry(index);
            return;
        }
        if self.books.intake != Intake::Open || !self.has_room(held) {
            return;
        }
        match self.inputs.as_mut().poll_next(cx) {
            Poll::Ready(Some(input)) => {
                if let Some(weight) = self.scales.weigh(&input) {
                    self.door.as_mut().set_weight(weight);
                }
                let pool = self.door.pool();
                let history = R::RETRIES.then(|| History::new(pool.now(), pool.retry_salt()));
                *self.turn = Turn::Input(input, history);
            }
            Poll::Ready(None) => self.books.intake = Intake::Over,
            Poll::Pending => {
                if let Some(error) = self.reason_to_stop() {
                    self.stop(error);
                }
            }
        }
    }

    #[inline]
    fn has_room(&self, held: usize) -> bool {
        let (active, waiting) = (self.books.active, held + self.books.resting);
        active < S::CAPACITY
            && match *self.window {
                Some(window) => active + held < window,
                None => waiting < 1024 || waiting < self.door.pool().limit().min(512) * 128,
            }
    }

    #[inline]
    fn was_cleared(&self) -> bool {
        self.books.epoch != Some(self.door.pool().epoch())
    }

    #[inline]
    fn reason_to_stop(&self) -> Option<PoolError> {
        if self.was_cleared() {
            Some(PoolError::Cleared)
        } else {
            self.door.pool().is_closed().then_some(PoolError::Closed)
        }
    }

    #[inline(always)]
    fn stop(&mut self, error: PoolError) {
        self.books.intake = Intake::Stopped(error);
        self.books.dropped_input = matches!(mem::replace(self.turn, Turn::Nobody), Turn::Input(..));
        self.door.as_mut().reset();
    }

    #[inline]
    fn start_input(&mut self, may_queue: bool, cx: &mut Context<'_>) -> Step {
        let entry = match self.reason_to_stop() {
            Some(error) => Poll::Ready(Err(error)),
            None => self.door.as_mut().poll(Applicant::MapInput, may_queue, cx),
        };
        match entry {
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(error)) => return self.refuse_input(error),
            // A close or a clear may have come just too early to find the map in the queue.
            Poll::Pending if may_queue && self.reason_to_stop().is_some() => return Step::Progress,
            Poll::Pending => return Step::Idle,
        }
        let index = self
            .books
            .free
            .pop_front(self.slots.as_mut())
            .unwrap_or_else(|| self.grow());
        let mut entry = self.slots.as_mut().get(index).0.fields();
        if let Err(error) = entry.attempt.as_mut().tenancy_mut().accept() {
            self.books.free.push_front(entry, index);
            self.stop(error);
            return Step::Progress;
        }
        let Turn::Input(input, history) = mem::replace(self.turn, Turn::Nobody) else {
            unreachable!("it is an input's turn");
        };
        *entry.position = self.books.next_position;
        self.books.next_position += 1;
        self.books.active += 1;
        if let (Some(input), Some(history)) = (R::spare(&input), history) {
            *entry.spare = Some(Spare {
                input,
                weight: self.door.terms().weight,
                history,
            });
        }
        self.launch(index, input)
    }

    #[inline(always)]
    fn grow(&mut self) -> usize {
        let index = self.slots.as_mut().len();
        self.slots
            .as_mut()
            .push(Entry::new(self.door.handle().clone()));
        index
    }

    #[inline(always)]
    fn refuse_input(&mut self, error: PoolError) -> Step {
        self.door.as_mut().count_refusal(error);
        if let PoolError::Closed | PoolError::Cleared = error {
            self.stop(error);
            return Step::Progress;
        }
        *self.turn = Turn::Nobody;
        self.books.polls_left -= 1;
        self.books.next_position += 1;
        Step::Refused(self.books.next_position - 1, error)
    }

    fn start_retry(&mut self, index: usize, may_queue: bool, cx: &mut Context<'_>) -> Step {
        let was_cleared = self.was_cleared();
        let entry = self.slots.as_mut().get(index).0.fields();
        let spare = entry
            .spare
            .as_ref()
            .expect("a job that is due has a spare input");
        self.door.as_mut().set_weight(spare.weight);
        let admitted = if was_cleared {
            self.door.as_mut().reset();
            Err(PoolError::Cleared)
        } else {
            match self.door.as_mut().poll(Applicant::MapRetry, may_queue, cx) {
                Poll::Ready(admitted) => admitted,
                Poll::Pending => return Step::Idle,
            }
        };
        *self.turn = Turn::Nobody;
        self.books.resting -= 1;
        match admitted.map(|()| R::spare(&spare.input).expect("retries can copy an input")) {
            Ok(input) => self.launch(index, input),
            Err(error) => Step::Refused(self.finish(index, Fate::of_error(error)), error),
        }
    }

    /// Starts an attempt in the slot that the door holds.
    #[inline]
    fn launch(&mut self, index: usize, input: T) -> Step {
        let mut entry = self.slots.as_mut().get(index).0.fields();
        *entry.stage = Stage::Running;
        self.door
            .as_mut()
            .hand_slot_to(entry.attempt.as_mut().tenancy_mut());
        entry
            .attempt
            .as_mut()
            .start_timeout(self.door.terms().timeout());
        entry.attempt.set_future((self.f)(input));
        self.books.polls_left -= 1;
        Step::Poll(index)
    }

    #[inline]
    fn next_woken(&mut self) -> Step {
        let Some(index) = self.slots.as_mut().next_woken() else {
            return Step::Idle;
        };
        self.books.polls_left -= u32::from(S::TRACKS_WAKES);
        Step::Poll(index)
    }

    #[inline(always)]
    fn poll_entry(&mut self, index: usize, cx: &mut Context<'_>) -> Option<Ended<O>> {
        let (entry, waker) = self.slots.as_mut().get(index);
        let cx = &mut Context::from_waker(waker.unwrap_or(cx.waker()));
        let mut entry = entry.fields();
        if *entry.stage == Stage::Running {
            let Poll::Ready(result) = entry.attempt.as_mut().poll(self.watch, cx) else {
                return None;
            };
            let history = entry.spare.as_mut().map(|spare| &mut spare.history);
            let pool = self.door.pool();
            let Some(due) = history.and_then(|past| self.retry.next_attempt(pool, past, &result))
            else {
                return Some(match result {
                    Ok(output) => (self.finish(index, Fate::Completed), Ok(output)),
                    Err(error) => (self.finish(index, Fate::of_error(error)), Err(error)),
                });
            };
            *entry.stage = Stage::BackingOff;
            self.books.resting += 1;
            entry.attempt.as_mut().start_backoff(due);
        }
        if R::RETRIES
            && *entry.stage == Stage::BackingOff
            && entry.attempt.poll_alarm(cx).is_ready()
        {
            *entry.stage = Stage::Due;
            self.books.due.push_back(self.slots.as_mut(), index);
        }
        None
    }

    /// Frees an entry, and returns its job's position.
    #[inline(always)]
    fn finish(&mut self, index: usize, fate: Fate) -> u64 {
        let mut entry = self.slots.as_mut().get(index).0.fields();
        // Whatever ended the job has dropped its future and given its slot back.
        entry.attempt.as_mut().tenancy_mut().end_vacated(fate);
        *entry.stage = Stage::Free;
        if R::RETRIES {
            *entry.spare = None;
        }
        let position = *entry.position;
        self.books.active -= 1;
        self.books.free.push_front(entry, index);
        position
    }

    #[cold]
    pub(super) fn next_cancelled(&mut self, cx: &mut Context<'_>) -> Option<Ended<O>> {
        if self.books.cancelling.is_none() {
            if self.books.intake == Intake::Open {
                let pulled = matches!(self.turn, Turn::Input(..));
                let next = (!pulled).then(|| self.inputs.as_mut().poll_next(cx));
                self.books.dropped_input = pulled || matches!(next, Some(Poll::Ready(Some(_))));
                self.books.intake = match next {
                    Some(Poll::Ready(None)) => Intake::Over,
                    _ => Intake::Stopped(PoolError::Cancelled),
                };
            }
            self.cancel_all();
        }
        while self.books.active > 0 {
            let index = self.books.cancelling?;
            self.books.cancelling = Some(index + 1);
            if *self.slots.as_mut().get(index).0.fields().stage == Stage::Cancelled {
                return Some((
                    self.finish(index, Fate::Cancelled),
                    Err(PoolError::Cancelled),
                ));
            }
        }
        None
    }

    pub(super) fn cancel_all(&mut self) {
        self.books.cancelling = Some(0);
        *self.turn = Turn::Nobody;
        self.door.as_mut().reset();
        for index in 0..self.slots.as_mut().len() {
            let entry = self.slots.as_mut().get(index).0.fields();
            if *entry.stage != Stage::Free {
                *entry.stage = Stage::Cancelled;
            }
            entry.attempt.end(Fate::Cancelled);
        }
    }
}
