//! Where a profile's time went: by kind of work, by function, and by process.

use super::{BUSY_WAIT, COLLECTION, DIRTY_IO, Frame, GVL, Interned, PORT, Profile, RUNTIME, SCHEDULER, SIGNALS};
use foldhash::HashMap;
use std::sync::Arc;

/// All time that has none of the markers.
const APPLICATION: &str = "application";
const MARKERS: [&str; 8] = [COLLECTION, SIGNALS, DIRTY_IO, SCHEDULER, BUSY_WAIT, PORT, RUNTIME, GVL];

/// In nanoseconds.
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

/// What a frame counts as, with an index into the names of functions or into [`MARKERS`].
#[derive(Clone, Copy)]
enum Role {
    Function(usize),
    Marker(usize),
    Other,
}

#[derive(Clone, Default)]
pub struct Ranking {
    pub total: u64,
    pub shares: HashMap<&'static str, u64>,
    /// A function's own time includes the C, kernel code and collections that it caused.
    pub functions: HashMap<Arc<str>, Times>,
    /// By [`super::Process::title`]. A process's own time leaves out its collections.
    pub processes: HashMap<Arc<str>, Times>,
}

impl Ranking {
    /// With `several_vms`, each process is named with its VM.
    pub fn of(profile: &Profile, several_vms: bool) -> Self {
        let mut ranking = Self::default();
        let mut names = Interned::default();
        let role = |frame: &Frame| match frame.kind {
            kind if kind.is_function() => Role::Function(names.insert_full(frame.name.clone()).0),
            kind if kind.is_vm() => {
                MARKERS.iter().position(|&marker| *marker == *frame.name).map_or(Role::Other, Role::Marker)
            }
            _ => Role::Other,
        };
        let roles = Vec::from_iter(profile.frames.0.iter().map(role));
        // Each with the last sample that had it, since recursion counts once.
        let mut functions = vec![(Times::default(), None); names.len()];
        for (number, sample) in profile.sums().into_iter().enumerate() {
            let (total, mut own, mut marker) = (sample.weight, sample.weight, MARKERS.len());
            for id in profile.stacks[sample.place.stack as usize].iter().rev() {
                match roles[id.0 as usize] {
                    Role::Function(name) if functions[name].1.replace(number) != Some(number) => {
                        functions[name].0 += Times { own: std::mem::take(&mut own), total };
                    }
                    Role::Marker(index) => marker = marker.min(index),
                    _ => {}
                }
            }
            let kind = MARKERS.get(marker).copied().unwrap_or(APPLICATION);
            ranking.total += total;
            *ranking.shares.entry(kind).or_default() += total;
            let origin = profile.origin(sample.place);
            if let Some(process) = &origin.process {
                let own = if kind == COLLECTION { 0 } else { total };
                *ranking.processes.entry(origin.qualified(process.title(), several_vms).into()).or_default() +=
                    Times { own, total };
            }
        }
        ranking
            .functions
            .extend(names.into_iter().zip(functions).filter_map(|(name, (times, last))| last.map(|_| (name, times))));
        ranking
    }

    /// The kinds of work, largest first, each with its percentage.
    pub fn shares_text(&self) -> String {
        let mut shares = Vec::from_iter(self.shares.iter().filter(|&(_, &time)| self.percent(time) >= 0.05));
        shares.sort_by_key(|&(name, time)| (std::cmp::Reverse(time), name));
        let text = |(name, &time): (_, &u64)| format!("{:.1}% {name}", self.percent(time));
        shares.into_iter().map(text).collect::<Vec<_>>().join(", ")
    }

    pub fn percent(&self, time: u64) -> f64 {
        100.0 * time as f64 / self.total.max(1) as f64
    }
}
