//! Additive increase, multiplicative decrease: the rule for servers that refuse.

use core::time::Duration;

use super::{Sample, is_well_used};

/// Successes between a cut and the next try of the limit that was refused. Each try costs a refusal
/// or two, and without this pause a small limit would come round to one every few jobs.
const PATIENCE: u32 = 150;

/// Adds one for each round of successes, and takes a tenth off for each round with an overload.
#[derive(Debug)]
pub(super) struct Aimd {
    /// The weight that has succeeded since the limit last moved.
    progress: usize,
    last_cut: Option<Cut>,
}

#[derive(Debug)]
struct Cut {
    at: Duration,
    refused_limit: usize,
    patience_left: u32,
}

impl Aimd {
    pub(super) const fn new() -> Self {
        Self {
            progress: 0,
            last_cut: None,
        }
    }

    /// Returns the limit after a job that met an overloaded server.
    pub(super) fn overloaded(&mut self, limit: usize, job: &Sample) -> usize {
        if self.predates_cut(job) {
            return limit;
        }
        self.progress = 0;
        self.last_cut = Some(Cut {
            at: job.ended,
            refused_limit: limit,
            patience_left: PATIENCE,
        });
        limit - limit.div_ceil(10)
    }

    /// Returns the limit after a job that succeeded.
    pub(super) fn succeeded(&mut self, limit: usize, job: &Sample) -> usize {
        if self.predates_cut(job) || !is_well_used(job.in_use, limit) {
            return limit;
        }
        let raised = limit.saturating_add(1);
        self.progress = self.progress.saturating_add(job.weight);
        if let Some(cut) = &mut self.last_cut {
            cut.patience_left = cut.patience_left.saturating_sub(1);
            if cut.patience_left > 0 && raised == cut.refused_limit {
                return limit;
            }
        }
        if self.progress < limit {
            return limit;
        }
        self.progress = 0;
        raised
    }

    /// A job that started under the old limit says nothing about the new one. On a coarse clock a
    /// tie may be either, and to call it old only puts the next cut off by a tick.
    fn predates_cut(&self, job: &Sample) -> bool {
        self.last_cut
            .as_ref()
            .is_some_and(|cut| job.started <= cut.at)
    }
}
