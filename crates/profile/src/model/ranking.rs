//! Sums up where a profile's time went: by kind of work, by function, and by process. The closing summary and `top`
//! show these sums.

use super::{
    BUSY_WAIT, COLLECTION, DEADLOCK, DIRTY_IO, Frame, GVL, Interned, MAILBOX_SCAN, Measure, OFF_CPU, PORT, Profile,
    RECEIVE, RUNNABLE, RUNNING, RUNTIME, SCHEDULER, SIGNALS, SUSPENDED,
};
use foldhash::HashMap;
use std::sync::Arc;

/// The kinds of work that have a marker. A stack with several of these counts as the one that is first in this list.
const MARKERS: [&str; 16] = [
    DEADLOCK,
    IN_A_CALL,
    RECEIVE,
    RUNNABLE,
    SUSPENDED,
    OFF_CPU,
    COLLECTION,
    SIGNALS,
    MAILBOX_SCAN,
    DIRTY_IO,
    SCHEDULER,
    BUSY_WAIT,
    PORT,
    RUNTIME,
    GVL,
    RUNNING,
];
/// Stands for every marker that names a callee.
const IN_A_CALL: &str = "in a call";
/// The kind of work of a stack that has none of the markers.
const APPLICATION: &str = "application";
/// The same in a wall-clock profile, for a stack that was on a CPU and for one that was not.
const ON_A_CPU: &str = "running";
const BLOCKED: &str = "blocked";

/// A kind of work with a smaller share is not listed, since it would read 0.0%.
const MIN_LISTED_PERCENT: f64 = 0.05;

/// The time of a function or a process, in nanoseconds. [`Ranking`] says what counts as its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    pub own: u64,
    pub total: u64,
}

impl std::ops::AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        self.own += other.own;
        self.total += other.total;
    }
}

/// What a frame counts as.
#[derive(Clone, Copy)]
enum Role {
    /// With an index into the distinct names of functions. Frames that differ only in their lines share one.
    Function(usize),
    /// With an index into [`MARKERS`].
    Marker(usize),
    Other,
}

/// The running sum of one function.
#[derive(Clone, Default)]
struct FunctionSum {
    times: Times,
    /// The index of the last sample that was added, so that a recursive function counts once in each sample.
    last_sample: Option<usize>,
}

/// A profile's time, summed in three ways.
#[derive(Clone, Default)]
pub struct Ranking {
    /// The weight of all samples.
    pub total: u64,
    /// By kind of work: a marker such as `[gc]`, or a word such as `application`.
    pub shares: HashMap<&'static str, u64>,
    /// By name. A function's own time includes the C code, kernel code and collections that it caused.
    pub functions: HashMap<Arc<str>, Times>,
    /// By [`super::Process::title`]. A process's own time leaves out its collections.
    pub processes: HashMap<Arc<str>, Times>,
}

impl Ranking {
    /// Sums up `profile`. With `several_vms`, each process is named with its VM.
    pub fn of(profile: &Profile, several_vms: bool) -> Self {
        let mut ranking = Self::default();
        let mut names = Interned::default();
        let role = |frame: &Frame| match frame.kind {
            kind if kind.is_function() => Role::Function(names.insert_full(frame.name.clone()).0),
            kind if kind.is_vm() => {
                let name = if frame.callee().is_some() { IN_A_CALL } else { &frame.name };
                MARKERS.iter().position(|&marker| marker == name).map_or(Role::Other, Role::Marker)
            }
            _ => Role::Other,
        };
        let roles = Vec::from_iter(profile.frames.0.iter().map(role));
        let mut functions = vec![FunctionSum::default(); names.len()];
        for (index, sample) in profile.sums().into_iter().enumerate() {
            let total = sample.weight;
            // The function that is nearest to the leaf takes all of this.
            let mut own = sample.weight;
            let mut first_marker = MARKERS.len();
            for id in profile.stacks[sample.place.stack as usize].iter().rev() {
                match roles[id.0 as usize] {
                    Role::Function(name) if functions[name].last_sample != Some(index) => {
                        functions[name].last_sample = Some(index);
                        functions[name].times += Times { own: std::mem::take(&mut own), total };
                    }
                    Role::Marker(marker) => first_marker = first_marker.min(marker),
                    _ => {}
                }
            }
            let origin = profile.origin(sample.place);
            let work = match MARKERS.get(first_marker) {
                Some(&RUNNING) => ON_A_CPU,
                Some(marker) => marker,
                None if profile.heading.measure != Measure::Wall => APPLICATION,
                None if origin.thread == 0 => BLOCKED,
                None => ON_A_CPU,
            };
            ranking.total += total;
            *ranking.shares.entry(work).or_default() += total;
            if let Some(process) = &origin.process {
                let name = origin.qualified(process.title(), several_vms);
                let own = if work == COLLECTION { 0 } else { total };
                *ranking.processes.entry(name.into()).or_default() += Times { own, total };
            }
        }
        let sampled = names.into_iter().zip(functions).filter(|(_, sum)| sum.last_sample.is_some());
        ranking.functions.extend(sampled.map(|(name, sum)| (name, sum.times)));
        ranking
    }

    /// The kinds of work, largest first, each with its percentage.
    pub fn shares_text(&self) -> String {
        let mut shares =
            Vec::from_iter(self.shares.iter().filter(|&(_, &time)| self.percent(time) >= MIN_LISTED_PERCENT));
        shares.sort_by_key(|&(name, time)| (std::cmp::Reverse(time), name));
        let text = |(name, &time): (_, &u64)| format!("{:.1}% {name}", self.percent(time));
        shares.into_iter().map(text).collect::<Vec<_>>().join(", ")
    }

    /// `time` as a percentage of the total.
    pub fn percent(&self, time: u64) -> f64 {
        100.0 * time as f64 / self.total.max(1) as f64
    }
}
