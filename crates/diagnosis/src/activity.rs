//! What the processes of one name spend their time in.

use crate::Case;
use crate::facts::{Seen, Who};
use crate::words::percent;
use beamsight_profile::{Frame, Profile, RUNNABLE, Tier};
use foldhash::HashMap;

/// With fewer samples than this, the sweeps tell more.
const LEAST_SAMPLES: u64 = 10;

/// The commonest place.
pub(crate) struct Activity {
    /// Such as `` `prim_inet:recv0/3`, under `Shop.query/2` ``, or `a call to Shop.Db`.
    pub place: String,
    /// Of its time. `None` if it was seen only once.
    pub share: Option<f64>,
    /// It mostly waits for a scheduler.
    pub is_starved: bool,
}

/// Sums weights by text, and gives the largest.
#[derive(Default)]
pub(crate) struct Tally {
    weights: HashMap<String, u64>,
    pub total: u64,
}

impl Tally {
    pub fn add(&mut self, text: Option<String>, weight: u64) {
        self.total = self.total.saturating_add(weight);
        if let Some(sum) = text.map(|text| self.weights.entry(text).or_default()) {
            *sum = sum.saturating_add(weight);
        }
    }

    /// With its share of the total.
    pub fn largest(&self) -> Option<(String, f64)> {
        let (text, weight) = self.weights.iter().max_by_key(|&(text, weight)| (weight, text))?;
        Some((text.clone(), *weight as f64 / self.total.max(1) as f64))
    }
}

/// The newest function of a stack, with the newest of the user's own if that is another.
pub(crate) fn place<'a>(profile: &Profile, stack: impl DoubleEndedIterator<Item = &'a Frame>) -> Option<String> {
    let mut functions = stack.rev().filter(|frame| frame.kind.is_function()).peekable();
    let newest = functions.peek()?.name.clone();
    let own = functions.find(|frame| profile.packages.get(&frame.name).is_some_and(|it| it.tier == Tier::Own));
    Some(match own.filter(|own| own.name != newest) {
        Some(own) => format!("`{newest}`, under `{}`", own.name),
        None => format!("`{newest}`"),
    })
}

impl Seen {
    pub(crate) fn place(&self) -> Option<String> {
        match (&self.callee, &self.functions[..]) {
            (Some(callee), _) => Some(format!("a call to {}", callee.name)),
            (_, [newest, caller, ..]) => Some(format!("`{newest}`, under `{caller}`")),
            (_, functions) => functions.first().map(|only| format!("`{only}`")),
        }
    }
}

impl Activity {
    /// Without a pid, this is of all that have the name, while others wait on them.
    ///
    /// It comes from the wall-clock profile, else from the CPU's, else from the sweeps.
    pub fn of(case: &Case, who: &Who) -> Option<Self> {
        let is_waiting =
            case.facts.calls.iter().flat_map(|it| &it.seen).any(|it| it.who.name == who.name && it.callee.is_some());
        let of_cpu = || Self::in_profile(case.cpu.filter(|_| !is_waiting)?, who, 0.5);
        case.wall
            .and_then(|wall| Self::in_profile(wall, who, 0.0))
            .or_else(of_cpu)
            .or_else(|| Self::in_sweeps(case, who))
    }

    /// A chain has a stack for each process in it. `None` unless they add up to this share of the duration.
    fn in_profile(profile: &Profile, who: &Who, least_share: f64) -> Option<Self> {
        let (mut places, mut runnable, mut samples) = (Tally::default(), 0u64, 0u64);
        for sum in profile.sums() {
            let origin = profile.origin(sum.place).process.as_ref();
            let is_its = |pid: &str| origin.is_some_and(|it| it.pid.as_deref().is_none_or(|own| own == pid));
            let mut name = origin.filter(|_| who.pid.as_deref().is_some_and(is_its)).map(|it| it.title_without_data());
            let stack = Vec::from_iter(profile.stack(sum.place));
            for frames in stack.split_inclusive(|frame| frame.callee().is_some()) {
                let callee = frames.last().and_then(|frame| frame.callee());
                if std::mem::replace(&mut name, callee) == Some(&who.name) {
                    let call = callee.map(|callee| format!("a call to {callee}"));
                    places.add(call.or_else(|| place(profile, frames.iter().copied())), sum.weight);
                    runnable += if frames.iter().any(|frame| &*frame.name == RUNNABLE) { sum.weight } else { 0 };
                    samples += sum.count;
                }
            }
        }
        let is_enough =
            samples >= LEAST_SAMPLES && places.total as f64 >= least_share * profile.duration.as_nanos() as f64;
        let (place, share) = places.largest().filter(|_| is_enough)?;
        Some(Self { place, share: Some(share), is_starved: runnable > places.total / 2 })
    }

    fn in_sweeps(case: &Case, who: &Who) -> Option<Self> {
        let seen =
            Vec::from_iter(case.facts.calls.iter().flat_map(|calls| &calls.seen).filter(|it| it.who.name == who.name));
        let mut places = Tally::default();
        seen.iter().for_each(|seen| places.add(seen.place(), 1));
        let (place, share) = places.largest()?;
        let is_starved = 2 * seen.iter().filter(|seen| seen.is_runnable).count() > seen.len();
        Some(Self { place, share: (case.facts.calls.len() > 1).then_some(share), is_starved })
    }
}

/// Follows the name of a process.
impl std::fmt::Display for Activity {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.share {
            _ if self.is_starved => write!(out, "mostly waits for a scheduler, in {}", self.place),
            Some(share) => write!(out, "spends {} of its time in {}", percent(share), self.place),
            None => write!(out, "is in {}", self.place),
        }
    }
}
