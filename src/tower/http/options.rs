//! What both layers can be told: which requests to skip, and where to count.

use alloc::sync::Arc;
use core::panic::AssertUnwindSafe;

use http::Request;

use super::reason::{REASONS, Reason};
use crate::sync::{Ordering::Relaxed, Total};

type Predicate = dyn Fn(&Request<()>) -> bool + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Options {
    /// It is only ever called, so a panic can spoil nothing of ours.
    skip: Option<Arc<AssertUnwindSafe<alloc::boxed::Box<Predicate>>>>,
    pub(super) counts: Option<Arc<LayerCounts>>,
}

/// Relaxed: they guard no data.
pub(super) struct LayerCounts {
    pub(super) allowed: Total,
    pub(super) skipped: Total,
    pub(super) refused: [Total; REASONS.len()],
    pub(super) would_refuse: [Total; REASONS.len()],
}

impl Options {
    pub(super) fn set_skip(&mut self, skip: impl Fn(&Request<()>) -> bool + Send + Sync + 'static) {
        self.skip = Some(Arc::new(AssertUnwindSafe(alloc::boxed::Box::new(skip))));
    }

    #[inline]
    pub(super) fn may_skip(&self) -> bool {
        self.skip.is_some()
    }

    /// Whether to skip the request. The predicate sees it without its body, and so needs no type for that.
    #[inline(never)]
    pub(super) fn skips<B>(&self, request: Request<B>) -> (bool, Request<B>) {
        let (parts, body) = request.into_parts();
        let head = Request::from_parts(parts, ());
        let is_skipped = self.skip.as_ref().is_some_and(|skip| skip.0(&head));
        if is_skipped {
            self.count(|counts| &counts.skipped);
        }
        (is_skipped, head.map(|()| body))
    }

    #[inline]
    pub(super) fn count_allowed(&self) {
        self.count(|counts| &counts.allowed);
    }

    pub(super) fn count_refused(&self, reason: Reason) {
        self.count(|counts| &counts.refused[reason as usize]);
    }

    pub(super) fn count_would_refuse(&self, reason: Reason) {
        self.count(|counts| &counts.would_refuse[reason as usize]);
    }

    #[inline]
    fn count(&self, which: impl FnOnce(&LayerCounts) -> &Total) {
        if let Some(counts) = &self.counts {
            which(counts).increment(Relaxed);
        }
    }
}
