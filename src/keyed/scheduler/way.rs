//! The limits on a job's *way* besides its key and the pool: a second key, and one of several upstreams.

use core::time::Duration;
use std::vec::Vec;

use super::{
    super::{KeyRef, PerKey},
    JobRequest, KeyId, PoolLimit, Scheduler, SetRef,
    arena::{Arena, Id},
    keys::SetKind,
    limit::Limit,
    order::Turn,
};
use crate::{
    policy::{Meter, MeterName, RATE, Report},
    pool::{Denial, PoolError},
    sync::Arc,
};

pub(crate) type WayId = Id<Way>;

/// The options that few jobs have. It may be dropped under the scheduler's lock, so it holds nothing foreign.
#[derive(Clone, Default)]
pub(crate) struct WayOptions {
    pub(crate) second: Option<(KeyRef, SetRef)>,
    pub(crate) upstreams: Option<SetRef>,
    /// The upstreams that earlier attempts went to: a bit for each index, modulo 64.
    pub(crate) tried: u64,
    /// On the meters that the pool lacks.
    pub(crate) costs: Vec<(Meter, u32)>,
    /// Settings for a key that has yet to be named.
    pub(crate) plan: Option<Arc<PerKey>>,
}

/// It lasts from when a job asks until it is turned away or ends.
pub(crate) struct Way {
    options: Arc<WayOptions>,
    /// The one that was chosen at the grant, and its index.
    pub(super) upstream: Option<(KeyId, u16)>,
    /// The second key's junction, and then the upstreams'.
    pub(super) stops: [Option<Stop>; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Stop {
    pub(super) junction: KeyId,
    /// From when its key first has room for the job.
    pub(super) turn: Option<Turn>,
    pub(super) is_there: bool,
}

/// What a job asks of each limit.
#[derive(Clone, Copy)]
pub(super) struct Usage<'a> {
    request: &'a JobRequest,
    costs: &'a [(Meter, u32)],
    pub(super) pool: &'a dyn PoolLimit,
    /// Its true costs, in place of the estimates.
    pub(super) report: Option<&'a Report>,
}

impl<'a> Usage<'a> {
    #[inline]
    pub(super) fn of(
        request: &'a JobRequest,
        ways: &'a Arena<Way>,
        pool: &'a dyn PoolLimit,
    ) -> Self {
        Self {
            request,
            costs: request.way.map_or(&[], |way| &ways[way].options.costs),
            pool,
            report: None,
        }
    }

    #[inline]
    pub(super) fn weight(&self) -> u32 {
        self.request.weight
    }

    /// `None` is a rate.
    #[inline]
    pub(super) fn cost(&self, meter: Option<Meter>) -> u32 {
        meter.map_or(self.request.costs[RATE], |meter| {
            self.named_cost(meter).unwrap_or(1)
        })
    }

    fn named_cost(&self, meter: Meter) -> Option<u32> {
        let mut readings = self.report.into_iter().flat_map(Report::readings);
        let reading = readings.find(|reading| reading.meter == meter);
        (reading.and_then(|reading| reading.cost))
            .or_else(|| Some(self.costs.iter().find(|own| own.0 == meter)?.1))
            .or_else(|| Some(self.request.costs[self.pool.index_of(meter)?]))
    }
}

impl Scheduler {
    /// The call that is given the request closes the way, unless the job starts or waits.
    #[inline]
    pub(crate) fn open_way(
        &mut self,
        request: JobRequest,
        options: Option<&Arc<WayOptions>>,
    ) -> JobRequest {
        let way = options.map(|options| self.add_way(options.clone()));
        JobRequest { way, ..request }
    }

    fn add_way(&mut self, options: Arc<WayOptions>) -> WayId {
        let second = options.second.as_ref().and_then(|(key, _)| key.id().ok());
        let upstreams = options.upstreams.as_ref();
        let upstreams = upstreams.map(|set| self.upstreams_of(set.id())[0]);
        let stops = [second, upstreams].map(|junction| {
            let junction = junction?;
            self.keys[junction].jobs += 1;
            Some(Stop {
                junction,
                turn: None,
                is_there: false,
            })
        });
        self.ways.insert(Way {
            options,
            upstream: None,
            stops,
        })
    }

    #[inline]
    pub(crate) fn close_way(&mut self, request: &JobRequest) {
        if let Some(way) = request.way {
            self.remove_way(way);
        }
    }

    fn remove_way(&mut self, way: WayId) {
        for Stop { junction, .. } in self.ways.remove(way).stops.into_iter().flatten() {
            self.keys[junction].jobs -= 1;
            self.note_if_idle(junction);
            if self.keys[junction].jobs == 0 {
                self.junctions.remove(&junction);
            }
        }
    }

    #[inline(always)]
    pub(super) fn junctions_of(&self, request: &JobRequest) -> impl Iterator<Item = KeyId> + use<> {
        let stops = request.way.map(|way| &self.ways[way].stops);
        let at = |at: usize| Some(stops?[at].as_ref()?.junction);
        present([at(0), at(1), None])
    }

    /// The limits that a junction chooses from. A second key is the only one of its own.
    pub(super) fn members<'a>(&'a self, junction: &'a KeyId) -> &'a [KeyId] {
        match self.set_of(*junction).map(|set| &set.kind) {
            Some(SetKind::Upstreams { members, .. }) => members,
            _ => core::slice::from_ref(junction),
        }
    }

    /// The limits that a job which has been granted holds, in the order in which a report goes to them.
    #[inline(always)]
    pub(super) fn limits_of(&self, request: &JobRequest) -> impl Iterator<Item = KeyId> + use<> {
        let way = request.way.map(|way| &self.ways[way]);
        let upstream = way.and_then(|way| Some(way.upstream?.0));
        let second = way.and_then(|way| Some(way.stops[0]?.junction));
        present([upstream, Some(request.key), second])
    }

    /// Changes each of those. The caller refreshes the job's key.
    #[inline(always)]
    pub(super) fn change_limits(
        &mut self,
        request: &JobRequest,
        pool: &dyn PoolLimit,
        mut change: impl FnMut(&mut Limit, &Usage<'_>),
    ) {
        let job = Usage::of(request, &self.ways, pool);
        for id in self.limits_of(request) {
            change(&mut self.keys[id].limit, &job);
        }
        self.touch_junctions(request);
    }

    /// Why none of a junction's limits could ever pass the job, if that is so.
    pub(super) fn judge_at(&self, junction: KeyId, job: &Usage<'_>) -> Result<(), PoolError> {
        let verdicts = self.members(&junction).iter();
        let verdicts = verdicts.map(|&id| self.keys[id].limit.judge(job));
        verdicts
            .reduce(|first, next| next.or(first))
            .unwrap_or(Ok(()))
    }

    /// If none of a junction's limits has room, the answer of the one that will have soonest.
    pub(super) fn check_at(
        &self,
        junction: KeyId,
        job: &Usage<'_>,
        ahead: u32,
    ) -> Result<(), Denial> {
        let members = self.members(&junction);
        let ahead = ahead / members.len() as u32;
        let mut soonest = None::<Denial>;
        for &id in members {
            let Err(denial) = self.keys[id].limit.check(job, ahead, self.now) else {
                return Ok(());
            };
            let wait = |denial: Denial| denial.retry_after().unwrap_or(Duration::MAX);
            soonest = soonest
                .filter(|&other| wait(other) <= wait(denial))
                .or(Some(denial));
        }
        soonest.map_or(Ok(()), Err)
    }

    /// For a job whose upstreams have room, if it has any. Of those it has not tried, or else of all,
    /// it takes the one with the most, and among equals the next in turn.
    pub(super) fn choose_upstream(
        &mut self,
        request: &JobRequest,
        way: WayId,
        pool: &dyn PoolLimit,
    ) {
        let options = &self.ways[way].options;
        let Some(set) = options.upstreams.as_ref().map(SetRef::id) else {
            return;
        };
        let (job, tried) = (Usage::of(request, &self.ways, pool), options.tried);
        let SetKind::Upstreams { members, next } = &mut self.sets[set].kind else {
            unreachable!("the set is one of upstreams");
        };
        let limit = |index: usize| &self.keys[members[index]].limit;
        // Backwards, since the last of equals is the maximum.
        let index = (*next..members.len()).chain(0..*next).rev();
        let index = index
            .filter(|&index| limit(index).check(&job, 0, self.now).is_ok())
            .max_by_key(|&index| {
                (
                    tried >> (index % 64) & 1 == 0,
                    limit(index).room(&job, self.now),
                )
            })
            .expect("a job goes past its upstreams only while one has room");
        *next = index + 1;
        self.ways[way].upstream = Some((members[index], index as u16));
    }

    /// Whether a limit on the job's way has the meter, or would have on its default settings. So a plan
    /// that is free of a meter does not make that meter unknown.
    pub(crate) fn has_meter(&self, request: &JobRequest, meter: Meter) -> bool {
        self.junctions_of(request).chain([request.key]).any(|stop| {
            let default = self.set_of(stop).map(|set| &set.default);
            let plans = self
                .members(&stop)
                .iter()
                .map(|&id| &self.keys[id].limit.plan);
            plans
                .chain(default)
                .any(|plan| plan.position(Some(meter)).is_some())
        })
    }

    /// Only a newcomer is asked this, so a meter can be taken away while jobs wait.
    #[inline]
    pub(super) fn check_meters(&self, request: &JobRequest) -> Result<(), PoolError> {
        let costs = request
            .way
            .map_or(&[][..], |way| &self.ways[way].options.costs);
        match costs.iter().find(|own| !self.has_meter(request, own.0)) {
            Some(&(meter, _)) => Err(PoolError::UnknownMeter {
                meter: MeterName::of(meter),
            }),
            None => Ok(()),
        }
    }
}

/// `flatten`, in a form that compiles to a few tests.
#[inline(always)]
fn present([mut first, mut second, mut third]: [Option<KeyId>; 3]) -> impl Iterator<Item = KeyId> {
    core::iter::from_fn(move || {
        first
            .take()
            .or_else(|| second.take())
            .or_else(|| third.take())
    })
}
