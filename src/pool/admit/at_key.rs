//! The part of a wait that is spent at a job's key, before the pool's queue.

use core::{
    ops::ControlFlow::{self, Break, Continue},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use super::{
    Admission, Applicant, Role,
    keys::{KeyTurn, Member},
    mark::Status,
};
use crate::pool::{JobGuard, PoolError, PoolHandle};

/// What a job does when its key's line lets it go.
enum LineEnd {
    Started,
    Queue,
}

impl<P: PoolHandle> Admission<P> {
    /// On `Continue` the job is to stand in the pool's queue, and this says whether it has just come.
    #[inline]
    pub(super) fn poll_key(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        applicant: Applicant,
        status: Status,
        cx: &mut Context<'_>,
    ) -> ControlFlow<Poll<Result<(), PoolError>>, bool> {
        // A job that steering has refused must not start because its key has room by now.
        let status = guard.handle.pool().rules().steering().apply(status);
        if !matches!(status, Status::Waiting { .. }) {
            return Break(Poll::Ready(Err(guard.error(status))));
        }
        let is_queued = self.is_queued();
        match self.as_mut().project().member.get_mut() {
            Some(Some(member)) if is_queued && member.is_sole(cx.waker()) => {
                return Continue(false);
            }
            Some(member @ None) if applicant.role == Role::Job => {
                *member = Member::sole(guard, cx.waker());
                if member.is_some() {
                    return Continue(true);
                }
            }
            _ => {}
        }
        match self.poll_line(guard, applicant, status, cx) {
            Poll::Ready(Ok(LineEnd::Queue)) => Continue(false),
            turn => Break(turn.map_ok(|_| ())),
        }
    }

    #[inline(never)]
    fn poll_line(
        mut self: Pin<&mut Self>,
        guard: &mut JobGuard<P>,
        applicant: Applicant,
        status: Status,
        cx: &mut Context<'_>,
    ) -> Poll<Result<LineEnd, PoolError>> {
        if let Some(member @ None) = self.as_mut().project().member.get_mut() {
            guard.check()?;
            *member = Some(Member::join(guard, applicant)?);
            // A map that stood by until now did so without this job's weight and costs.
            self.as_mut().leave_queue();
        }
        let mut pool_is_busy = false;
        let due = loop {
            let member = self.as_mut().project().member.get_mut();
            let member = member.and_then(Option::as_mut).expect("it has joined");
            match member.poll(pool_is_busy, cx.waker())? {
                KeyTurn::Wait { due } => break due,
                KeyTurn::Queue => return Poll::Ready(Ok(LineEnd::Queue)),
                KeyTurn::Try => {
                    self.as_mut().leave_queue();
                    if guard.try_start(self.applying()).is_ok() {
                        return Poll::Ready(Ok(LineEnd::Started));
                    }
                    pool_is_busy = true;
                }
            }
        };
        if due != Duration::MAX {
            self.as_mut().ticket_mut().wait_until(due);
        }
        // Its map hears of steering, but not of a limit or a burst that has become too small for it.
        if applicant.is_represented && guard.options.is_minimal() {
            self.leave_queue();
            return Poll::Pending;
        }
        guard.set_at_key(!applicant.is_represented);
        let refusal = ready!(self.poll_standby_as(guard, status, guard.options.weight, cx));
        Poll::Ready(Err(refusal))
    }
}
