//! All that the rules look at.

use crate::facts::{Calls, Facts, Holder, MemoryLimit, latest};
use beamsight_profile::{Measure, Profile};

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub facts: &'a Facts,
    pub cpu: Option<&'a Profile>,
    pub wall: Option<&'a Profile>,
}

impl<'a> Case<'a> {
    pub fn new(facts: &'a Facts, profiles: &'a [Profile]) -> Self {
        let of = |measure| profiles.iter().find(|it| it.heading.measure == measure && !it.duration.is_zero());
        Self { facts, cpu: of(Measure::Cpu), wall: of(Measure::Wall) }
    }

    pub(crate) fn holders(&self) -> impl Iterator<Item = &'a Holder> + use<'a> {
        self.facts.memory.iter().flat_map(|memory| &memory.processes)
    }

    /// The limit on its memory, if it is near that.
    pub(crate) fn near_limit(&self) -> Option<MemoryLimit> {
        let resident = latest(&self.facts.resident);
        self.facts.memory_limit.filter(|limit| limit.concerns(resident) && limit.share() >= MemoryLimit::NEAR)
    }

    /// Whether it was killed for lack of memory, or soon may be. Then whatever has grown matters, steadily or not.
    pub(crate) fn is_short_of_memory(&self) -> bool {
        self.facts.ending.as_ref().is_some_and(|ending| ending.is_oom_kill()) || self.near_limit().is_some()
    }

    /// The least of `figure` in all but the lowest fifth of the sweeps. So a burst counts for nothing.
    pub(crate) fn usually(&self, figure: impl Fn(&Calls) -> u64) -> u64 {
        let mut figures = Vec::from_iter(self.facts.calls.iter().map(figure));
        figures.sort_unstable();
        figures.get(figures.len() / 5).copied().unwrap_or(0)
    }
}
