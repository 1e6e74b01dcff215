use alloc::{boxed::Box, collections::VecDeque};
use core::task::{Context, Poll};

use scopeguard::ScopeGuard;

use super::Boxed;
use crate::{map::runner::Drive, pool::PoolError};

/// Polls the jobs and a body side by side.
pub(super) struct ForEach<D, O, BodyFut> {
    runner: Boxed<D>,
    /// Results that the body has yet to take.
    backlog: VecDeque<Result<O, PoolError>>,
    body: Boxed<Option<BodyFut>>,
}

impl<D: Drive<O>, O, BodyFut: Future> ForEach<D, O, BodyFut> {
    pub(super) fn new(runner: Boxed<D>) -> Self {
        Self {
            runner,
            backlog: VecDeque::new(),
            body: Box::pin(None),
        }
    }

    pub(super) fn poll<E>(
        &mut self,
        start_body: &mut impl FnMut(Result<O, PoolError>) -> BodyFut,
        judge: impl Fn(BodyFut::Output) -> Result<(), E>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), E>> {
        let Self {
            runner,
            backlog,
            body,
        } = self;
        // An error or a panic in the body drops the jobs.
        let mut runner = scopeguard::guard(runner.as_mut(), D::abort);
        runner.as_mut().begin_poll();
        // The body has registered the waker once it is pending, and is not polled again here.
        let mut is_body_pending = false;
        loop {
            while !is_body_pending {
                if let Some(running) = body.as_mut().as_pin_mut() {
                    let Poll::Ready(output) = running.poll(cx) else {
                        is_body_pending = true;
                        break;
                    };
                    body.set(None);
                    judge(output)?;
                }
                let Some(result) = backlog.pop_front() else {
                    break;
                };
                body.set(Some(start_body(result)));
            }
            match runner.as_mut().poll_job(backlog.len(), cx) {
                Poll::Ready(Some((_, result))) => backlog.push_back(result),
                Poll::Ready(None) => match runner.as_mut().take_stop() {
                    Some(error) => backlog.push_back(Err(error)),
                    None if is_body_pending => break,
                    None => return Poll::Ready(Ok(())),
                },
                Poll::Pending => break,
            }
        }
        ScopeGuard::into_inner(runner);
        Poll::Pending
    }
}
