//! The record of the limits that the agent has set, by which it tells them from other people's.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Failure, Means, Progress, Step, StepResult, Wanted, cgroup_files};
use crate::host::Host;
use crate::model::{LimitOutcome, LimitRequest, LimitedBy};

/// By cgroup. It is part of the boot state, since no cgroup outlasts a boot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(BTreeMap<String, Vec<Limit>>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Limit {
    means: Means,
    own: BTreeSet<u64>,
    foreign: Option<u64>,
    /// What was wanted at the last attempt.
    tried: Option<u64>,
    /// The limit as it was last read back.
    in_force: Option<u64>,
    failure: Option<Failure>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = (&str, &Means)> {
        let all = self.0.iter();
        all.flat_map(|(cgroup, limits)| limits.iter().map(|limit| (cgroup.as_str(), &limit.means)))
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &Failure> {
        self.0.values().flatten().filter_map(|limit| limit.failure.as_ref())
    }

    fn get(&self, cgroup: &str, means: &Means) -> Option<&Limit> {
        self.0.get(cgroup)?.iter().find(|limit| limit.means == *means)
    }

    pub(super) fn step(&self, cgroup: &str, means: &Means, wanted: Option<u64>) -> Step {
        let known = self.get(cgroup, means);
        let own = known.map(|limit| limit.own.clone()).unwrap_or_default();
        let request = LimitRequest { wanted, own, foreign: known.and_then(|limit| limit.foreign) };
        let progress = match known.filter(|limit| limit.tried == wanted) {
            Some(Limit { failure: Some(_), .. }) => Progress::Failed,
            Some(_) if wanted.is_some() => Progress::Done,
            _ => Progress::New,
        };
        Step { cgroup: cgroup.into(), means: means.clone(), request, progress }
    }

    /// Records a limit before it is set, so that it is known as ours after a crash.
    pub fn begin(&mut self, Step { cgroup, means, request, .. }: &Step) {
        if self.get(cgroup, means).is_none() {
            let (own, foreign, tried, in_force, failure) = Default::default();
            let limit = Limit { means: means.clone(), own, foreign, tried, in_force, failure };
            self.0.entry(cgroup.clone()).or_default().push(limit);
        }
        let limits = self.0.get_mut(cgroup).into_iter().flatten();
        limits
            .filter(|limit| limit.means == *means)
            .for_each(|limit| limit.own.extend(request.wanted));
    }

    pub fn finish(&mut self, Step { cgroup, means, request, .. }: &Step, result: StepResult) {
        let Some(limits) = self.0.get_mut(cgroup) else { return };
        let Some(limit) = limits.iter_mut().find(|limit| limit.means == *means) else { return };
        limit.tried = request.wanted;
        limit.failure = result.and_then(|outcome| limit.read_back(outcome)).err();
        if request.wanted.is_none() && limit.failure.is_none() {
            limits.retain(|limit| limit.means != *means);
        }
        self.0.retain(|_, limits| !limits.is_empty());
    }

    /// Returns the cgroups that have gone, and their limits with them.
    pub fn gone(&self, host: &Host) -> Vec<String> {
        self.0
            .keys()
            .filter(|cgroup| !host.exists(cgroup_files::directory(cgroup)))
            .cloned()
            .collect()
    }

    pub fn forget(&mut self, cgroups: &[String]) {
        self.0.retain(|cgroup, _| !cgroups.contains(cgroup));
    }

    /// Says what holds the cgroup to its wanted limit by `all_means`. dmem is read now. For NVML
    /// the agent's last reading counts, since the question alone is no reason to load it.
    pub fn limited_by(
        &self,
        host: &Host,
        cgroup: &str,
        all_means: &[Means],
        wanted: &Wanted,
    ) -> Option<LimitedBy> {
        let holds = |means: &Means| {
            let in_force = match means {
                Means::Dmem { region } => cgroup_files::dmem_max(host, cgroup, region).ok()?,
                Means::Nvml { .. } => self.get(cgroup, means)?.in_force,
            };
            // While the budget is unknown, the limit that was set for it stays.
            let wanted = wanted.bytes(cgroup, means).or_else(|| self.get(cgroup, means)?.tried)?;
            Some(is_within(in_force, wanted))
        };
        all_means
            .iter()
            .all(|means| holds(means) == Some(true))
            .then_some(all_means.first()?.limited_by())
    }
}

impl Limit {
    fn read_back(
        &mut self,
        LimitOutcome { in_force, foreign, .. }: LimitOutcome,
    ) -> Result<(), Failure> {
        (self.in_force, self.foreign) = (in_force, foreign);
        // Before Linux 7.3, dmem takes a limit below the present use and keeps the old one.
        if self.tried.is_some_and(|wanted| !is_within(in_force, wanted)) {
            return Err(Failure {
                cause: "the new value was accepted, and is not in force".into(),
                fix: "restart the container that is over its budget in `gpushare-agent top`".into(),
            });
        }
        // A driver may round the value down.
        self.own.extend(in_force.filter(|_| in_force != foreign));
        Ok(())
    }
}

fn is_within(in_force: Option<u64>, wanted: u64) -> bool {
    in_force.is_some_and(|bytes| bytes <= wanted)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_limit_that_is_rounded_down_to_pages_of_any_size_holds_and_is_still_ours() {
        const BUDGET: u64 = (16 << 30) / 3;
        for page in [4 << 10, 16 << 10, 64 << 10] {
            let (mut limits, in_force) = (Limits::default(), Cell::new(None));
            let mut set = |wanted| {
                let step = limits.step("/pod", &Means::Dmem { region: "vram".into() }, wanted);
                let write = |bytes: Option<u64>| {
                    in_force.set(bytes.map(|bytes| bytes / page * page));
                    Ok(())
                };
                limits.begin(&step);
                limits.finish(&step, step.request.carry_out(|| Ok(in_force.get()), write));
                assert_eq!(limits.failures().next(), None);
                in_force.get()
            };
            assert_eq!(set(Some(BUDGET)), Some(BUDGET - BUDGET % page));
            assert_eq!(set(None), None);
        }
    }
}
