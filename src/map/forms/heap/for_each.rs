//! The `for_each` forms that keep their results on the heap.

use alloc::{boxed::Box, collections::VecDeque};
use core::task::{Context, Poll};

use scopeguard::ScopeGuard;

use super::{Boxed, ordered::Reorder};
use crate::map::{
    forms::for_each::{Results, Undelivered},
    runner::Drive,
};

pub(super) struct HeapResults<V> {
    ready: VecDeque<V>,
    /// If the body takes them in input order, those that have come too early.
    early: Option<Reorder<V>>,
}

impl<V> Results for HeapResults<V> {
    type Item = V;

    #[inline(always)]
    fn sort(&mut self, position: u64, result: V) -> Option<V> {
        let Some(early) = &mut self.early else {
            return Some(result);
        };
        self.ready.extend(early.insert(position, result));
        self.ready.extend(core::iter::from_fn(|| early.pop()));
        None
    }

    fn push(&mut self, result: V) {
        self.ready.push_back(result);
    }

    fn pop(&mut self) -> Option<V> {
        self.ready.pop_front()
    }

    fn has_next(&self) -> bool {
        !self.ready.is_empty()
    }

    fn held(&self) -> usize {
        self.ready.len() + self.early.as_ref().map_or(0, Reorder::held)
    }

    fn is_full(&self) -> bool {
        false
    }
}

pub(super) fn undelivered<D: Drive<V>, V>(
    runner: D,
    in_order: bool,
) -> Undelivered<Box<D>, HeapResults<V>> {
    let results = HeapResults {
        ready: VecDeque::new(),
        early: in_order.then(Reorder::new),
    };
    Undelivered::new(Box::pin(runner), results)
}

/// For a body that does not borrow from its closure, as a future that is `Unpin`.
pub(super) struct ForEach<D, V, BodyFut> {
    backlog: Undelivered<Box<D>, HeapResults<V>>,
    body: Boxed<Option<BodyFut>>,
}

impl<D: Drive<V>, V, BodyFut: Future> ForEach<D, V, BodyFut> {
    pub(super) fn new(runner: D, in_order: bool) -> Self {
        Self {
            backlog: undelivered(runner, in_order),
            body: Box::pin(None),
        }
    }

    pub(super) fn poll<E>(
        &mut self,
        start_body: &mut impl FnMut(V) -> BodyFut,
        judge: impl Fn(BodyFut::Output) -> Result<(), E>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), E>> {
        // An error or a panic in the body drops the jobs.
        let mut backlog =
            scopeguard::guard(&mut self.backlog, |backlog| backlog.runner.as_mut().abort());
        loop {
            if let Some(running) = self.body.as_mut().as_pin_mut() {
                let Poll::Ready(output) = backlog.poll_beside(running, cx) else {
                    break;
                };
                self.body.set(None);
                judge(output)?;
            }
            match backlog.poll_next(cx) {
                Poll::Ready(Some(result)) => self.body.set(Some(start_body(result))),
                Poll::Ready(None) => return Poll::Ready(Ok(())),
                Poll::Pending => break,
            }
        }
        ScopeGuard::into_inner(backlog);
        Poll::Pending
    }
}
