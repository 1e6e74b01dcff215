//! Additive increase, multiplicative decrease: the rule for servers that refuse.
//!
//! Some servers time out or refuse now and then whatever the load, and to cut for each of those
//! would take the limit to its floor. Overloads that load causes stop at a lower limit, and *noise*
//! does not. So once rare overloads have gone on at half the limit, or at the floor, they are let
//! pass for as long as they stay rare.

use core::time::Duration;

use super::{Sample, is_well_used};

/// Successes between a cut and the next try of the limit that was refused. Each try costs a refusal
/// or two, and without this pause a small limit would come round to one every few jobs.
const PATIENCE: u8 = 150;

/// Overloads are rare while there are this many successes for each.
const SUCCESSES_PER_OVERLOAD: u8 = 20;

/// Rare overloads come in clusters too, so successes are saved up to pay for this many in a row.
const MAX_CREDIT: u8 = 8 * SUCCESSES_PER_OVERLOAD;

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
    patience_left: u8,
    /// The successes that have not yet paid for an overload.
    credit: u8,
    /// The highest limit that was refused since overloads were last frequent.
    highest_refused: usize,
    is_noise: bool,
}

impl Cut {
    /// Returns whether there were successes enough.
    fn pay_for_overload(&mut self) -> bool {
        let left = self.credit.checked_sub(SUCCESSES_PER_OVERLOAD);
        self.credit = left.unwrap_or(0);
        left.is_some()
    }

    /// Whether an overload at `limit` shows that cutting does not help.
    fn was_futile(&self, limit: usize) -> bool {
        // Nothing climbs back to the refused limit this soon, so the floor must have held it there.
        let is_at_floor = limit == self.refused_limit && self.patience_left > 0;
        is_at_floor || limit <= self.highest_refused / 2
    }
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
        let predates_cut = self.predates_cut(job);
        let (mut credit, mut highest_refused) = (0, limit);
        if let Some(cut) = &mut self.last_cut {
            let is_rare = cut.pay_for_overload();
            if predates_cut {
                return limit;
            }
            if is_rare {
                cut.is_noise |= cut.was_futile(limit);
                if cut.is_noise {
                    return limit;
                }
                (credit, highest_refused) = (cut.credit, cut.highest_refused.max(limit));
            }
        }
        self.progress = 0;
        self.last_cut = Some(Cut {
            at: job.ended,
            refused_limit: limit,
            patience_left: PATIENCE,
            credit,
            highest_refused,
            is_noise: false,
        });
        limit - limit.div_ceil(10)
    }

    /// Returns the limit after a job that succeeded.
    pub(super) fn succeeded(&mut self, limit: usize, job: &Sample) -> usize {
        if let Some(cut) = &mut self.last_cut {
            cut.credit = MAX_CREDIT.min(cut.credit + 1);
        }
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
