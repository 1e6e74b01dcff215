//! A map's one `Admission`, which its jobs go through one at a time.

use core::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;

use crate::{
    clock::Alarm,
    map::absence::Excused,
    pool::{Admission, Applicant, JobAlarm, JobGuard, JobOptions, PoolError, PoolHandle},
};

pin_project! {
    #[project = AdmitterFields]
    pub(in crate::map) struct Admitter<P: PoolHandle> {
        #[pin]
        pub(in crate::map) admission: Admission<P>,
        #[pin]
        pub(super) alarm: JobAlarm<P>,
        excused: Excused<P::Clock>,
        // Has the applicant's options, and its slot from when that is granted until its job starts.
        pub(in crate::map) guard: JobGuard<P>,
    }
}

impl<P: PoolHandle> Admitter<P> {
    pub(super) fn new(handle: P, options: JobOptions<P>) -> Self {
        Self {
            admission: Admission::new(),
            alarm: JobAlarm::<P>::new(Alarm::unset),
            excused: Excused::new(),
            guard: JobGuard::new(handle, options),
        }
    }

    #[inline]
    pub(in crate::map) fn fields(self: Pin<&mut Self>) -> AdmitterFields<'_, P> {
        self.project()
    }

    /// For one that is not waiting.
    #[inline]
    pub(super) fn try_enter(self: Pin<&mut Self>) -> bool {
        let this = self.project();
        this.admission.try_enter(this.guard)
    }

    #[inline(never)]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        applicant: Applicant,
        absence: Duration,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), PoolError>> {
        let mut this = self.project();
        if let Some(time) = this.excused.catch_up(absence) {
            this.admission.as_mut().excuse(time);
        }
        this.admission.poll(this.guard, this.alarm, applicant, cx)
    }

    /// Gives up the place, but not the applicant's deadline.
    #[inline]
    pub(super) fn step_aside(self: Pin<&mut Self>) {
        let this = self.project();
        if this.admission.is_queued() {
            this.admission.leave_queue();
        }
    }

    /// Gives up the place or the slot, and forgets the applicant.
    pub(super) fn reset(self: Pin<&mut Self>) {
        let mut this = self.project();
        let mut guard = scopeguard::guard(this.guard, JobGuard::vacate);
        this.admission.reset(&mut guard);
        this.alarm.set(JobAlarm::<P>::new(Alarm::unset));
    }
}
