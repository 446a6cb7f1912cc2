//! The processes that are watched one by one, sorted into sets by how likely each is to have something to show.
//!
//! | Set | Members | How they are found |
//! |---|---|---|
//! | young | Born in the last second | [`ProcessTable::births`](beamsight_runtime::ProcessTable::births) |
//! | hot | Not idle, or not for long | By any reading, as callees, and by the timer's samples |
//! | warm | Idle, but they run now and then, or are of a rare kind | By the first sweep, and by later readings |
//!
//! All other processes are *cold*, and are read by whole [pages](super::pages).

use super::chains::Seen;
use beamsight_runtime::Vitals;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use std::rc::Rc;

/// The most members of each [`Set`]. A process for which there is no room is cold.
const CAPACITIES: [usize; 3] = [4096, 16_384, 2048];
/// A process that runs but is found at rest is made hot only while that set is smaller than this.
const ROOMY_HOT: usize = 128;

const YOUTH_NS: u64 = 1_000_000_000;
/// A hot process that has been idle for this long becomes warm.
const COOLING_NS: u64 = 2_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Set {
    Young,
    Hot,
    Warm,
}

/// What is remembered of a watched process.
#[derive(Clone, Default)]
pub(super) struct Member {
    /// `None` until its slot has been looked up.
    pub address: Option<u64>,
    /// Its vitals when it was last looked at.
    pub vitals: Option<Vitals>,
    /// Its last reading, if that still had those vitals.
    pub seen: Option<Rc<Seen>>,
    pub has_run: bool,
    /// Whether the last look found it changed.
    pub is_busy: bool,
    /// Whether the last look found it idle.
    pub is_idle: bool,
    /// When it was last found changed, or not idle.
    pub active_ns: u64,
    /// Until when it counts as young.
    pub young_until_ns: u64,
    /// Until when it is read just before the beat, because its chain has lately ended in a process that was running.
    pub timed_until_ns: u64,
}

impl Member {
    /// A process that has been born since the last tick, or may be born during this one.
    pub fn newborn(address: Option<u64>, now_ns: u64) -> Self {
        Self { address, has_run: true, is_busy: true, young_until_ns: now_ns + YOUTH_NS, ..Self::default() }
    }
}

/// Each set's members, by their slots.
#[derive(Default)]
pub(super) struct Sets([IndexMap<u64, Member, RandomState>; 3]);

impl std::ops::Index<Set> for Sets {
    type Output = IndexMap<u64, Member, RandomState>;

    fn index(&self, set: Set) -> &Self::Output {
        &self.0[set as usize]
    }
}

impl Sets {
    pub fn get(&self, slot: u64) -> Option<&Member> {
        self.0.iter().find_map(|set| set.get(&slot))
    }

    pub fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.0.iter_mut().flat_map(IndexMap::values_mut)
    }

    pub fn is_full(&self, set: Set) -> bool {
        self[set].len() >= CAPACITIES[set as usize]
    }

    /// Puts a process in `set`, and takes it out of any other. Returns false if `set` is full, or is `None`: the process is
    /// then cold.
    pub fn place(&mut self, slot: u64, set: Option<Set>, member: Member) -> bool {
        if let Some(own) = set.and_then(|set| self.0[set as usize].get_mut(&slot)) {
            *own = member;
            return true;
        }
        self.0.iter_mut().for_each(|set| drop(set.swap_remove(&slot)));
        set.filter(|&set| !self.is_full(set)).map(|set| self.0[set as usize].insert(slot, member)).is_some()
    }

    /// Where a process belongs that has just been looked at, and was in `set` or else cold.
    pub fn next(&self, set: Option<Set>, member: &Member, now_ns: u64) -> Option<Set> {
        let is_cool = member.active_ns + COOLING_NS < now_ns;
        match set {
            _ if member.vitals.is_none() => None,
            _ if member.young_until_ns > now_ns => Some(Set::Young),
            _ if !member.is_idle => Some(Set::Hot),
            Some(Set::Young | Set::Hot) if !is_cool && self[Set::Hot].len() < CAPACITIES[Set::Hot as usize] / 2 => {
                Some(Set::Hot)
            }
            Some(Set::Warm) if member.is_busy && self[Set::Hot].len() < ROOMY_HOT => Some(Set::Hot),
            // A full set makes room by dropping those that do not run.
            Some(_) if member.is_busy || !self.is_full(Set::Warm) => Some(Set::Warm),
            None if member.is_busy => Some(Set::Warm),
            _ => None,
        }
    }
}
