//! The breakpoints of `trace calls` in one VM, as its code changes and its functions take turns.
//!
//! A thread has four hardware breakpoints, which is enough for two functions. If more are traced, they are divided into
//! groups, and each group has the breakpoints for a *turn*.

use super::breakpoints::{Breakpoints, FUNCTIONS_PER_TURN};
use super::open_calls::CallProbes;
use crate::attached::AttachedVm;
use crate::sampler::Sampler;
use beamsight_process::Result;
use beamsight_process::clock::now_ns;
use beamsight_profile::FrameId;
use beamsight_runtime::{Callee, Caller};
use beamsight_unwinder::probe::{Pending, Point};
use std::collections::HashMap;
use std::sync::Arc;

/// The address of each breakpoint, and what eBPF does there.
type Points = Vec<(u64, Point)>;

/// Identifies the calls of one function from one place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SiteKey {
    pub return_address: u64,
    pub function: u64,
}

/// The functions of the VM's language that are traced in one VM, and whose turn it is.
#[derive(Default)]
pub(super) struct Calls {
    /// The matching functions that the VM had loaded when it was last asked.
    pub loaded: Vec<Callee>,
    /// The groups that take turns. See [`turns`].
    pub turns: Vec<Vec<Callee>>,
    /// The index of the present group, modulo the number of groups.
    pub round: usize,
    /// `None` while no breakpoint is set.
    pub turn: Option<Turn>,
    /// The sites that have been seen since code was last loaded or purged. A new turn starts with these, so that it
    /// measures even the first calls from them.
    pub sites: Vec<Site>,
}

impl Calls {
    /// Notes a call site that the kernel has announced.
    pub fn learn(&mut self, site: Site) {
        if let Some(turn) = &mut self.turn {
            turn.learn(site);
        }
        if !self.sites.contains(&site) {
            self.sites.push(site);
        }
    }

    /// If a function is [crowded out](Turn::crowded_out) of the present turn, moves it to a group of its own, which
    /// comes next. Returns true if it did, and the caller must then end the present turn.
    pub fn split_turn(&mut self) -> bool {
        let Some(callee) = self.turn.as_ref().and_then(Turn::crowded_out) else { return false };
        self.round %= self.turns.len();
        self.turns[self.round].retain(|other| other != callee);
        self.turns.insert(self.round, vec![callee.clone()]);
        true
    }
}

/// A call site, as the kernel announces it at the first call of `function` that will return to `address`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Site {
    pub function: u64,
    pub address: u64,
    /// `None` if the VM cannot tell how the site reaches the function. It then gets no breakpoint.
    pub caller: Option<Caller>,
    /// The calling function.
    pub frame: Option<FrameId>,
}

/// How the calls from a [`Site`] are watched in one turn.
pub(super) struct WatchedSite {
    pub frame: Option<FrameId>,
    /// Whether the calls from the site are measured.
    pub is_covered: bool,
    /// Whether the site calls no other function.
    is_direct: bool,
    /// Since when the site has had its own breakpoints. `None` if it gets none, or until they are set.
    watched_since_ns: Option<u64>,
}

/// One stretch of time in which a group of functions has the breakpoints.
pub(super) struct Turn {
    /// Each function's number, and the function.
    pub callees: Vec<(u64, Callee)>,
    pub since_ns: u64,
    breakpoints: Breakpoints,
    pub sites: HashMap<SiteKey, WatchedSite>,
    /// The sites whose breakpoints have been chosen and not yet set. A point whose `since_ns` is 0 counts from the
    /// moment that it is set.
    unset: Vec<(SiteKey, Points)>,
}

/// Divides `callees` into the groups that take turns. `before` are the functions that were loaded when the VM was last
/// asked. They show which instance of a reloaded function is the old one.
pub(super) fn turns(callees: &[Callee], before: &[Callee]) -> Vec<Vec<Callee>> {
    // The old instance of a reloaded function is left out, unless all instances fit in one turn.
    let is_replaced =
        |old: &Callee| before.contains(old) && callees.iter().any(|it| it.name == old.name && !before.contains(it));
    let chosen = callees.iter().filter(|callee| callees.len() <= FUNCTIONS_PER_TURN || !is_replaced(callee));
    Vec::from_iter(chosen.cloned()).chunks(FUNCTIONS_PER_TURN).map(Vec::from).collect()
}

impl Turn {
    /// Sets the first breakpoints of `callees`.
    pub fn begin(callees: Vec<(u64, Callee)>, vm: &AttachedVm, sampler: &mut Sampler) -> Result<Self> {
        let (breakpoints, points) = Breakpoints::share(&callees);
        let since_ns = now_ns();
        // The entries are set last, so that every call that is seen to begin is also seen to end.
        for (address, point) in points.into_iter().rev() {
            sampler.probe_breakpoint(&vm.target, vm.serial, address, Point { since_ns, ..point })?;
        }
        Ok(Self { callees, since_ns, breakpoints, sites: HashMap::new(), unset: Vec::new() })
    }

    /// Chooses breakpoints for a call site, if its function is of this turn. [`Self::watch_new_sites`] sets them.
    pub fn learn(&mut self, Site { function, address, caller, frame }: Site) {
        if self.callees.iter().all(|&(own, _)| own != function) {
            return;
        }
        let is_direct = caller == Some(Caller::Direct);
        // A return to a direct site can only end a call of this function, so it may end one that began earlier in the
        // turn.
        let since_ns = if is_direct { self.since_ns } else { 0 };
        let points = caller.map(|it| self.breakpoints.add_caller(function, address, it)).unwrap_or_default();
        let watched_since_ns = (points.is_empty() && self.breakpoints.has(address)).then_some(self.since_ns);
        let is_covered = self.breakpoints.covers(function, address);
        let key = SiteKey { return_address: address, function };
        self.sites.entry(key).or_insert(WatchedSite { frame, is_covered, is_direct, watched_since_ns });
        if !points.is_empty() {
            let points = points.into_iter().map(|(at, point)| (at, Point { since_ns, ..point })).collect();
            self.unset.push((key, points));
        }
    }

    /// A function that is being called, but none of whose calls is measured, because the turn's other function has
    /// taken the breakpoints that it needs.
    pub fn crowded_out(&self) -> Option<&Callee> {
        let is_unmeasured = |function: u64| {
            let mut sites = self.sites.iter().filter(|(key, _)| key.function == function).peekable();
            sites.peek().is_some() && sites.all(|(_, site)| !site.is_covered)
        };
        self.callees
            .iter()
            .find(|&&(function, _)| self.callees.len() > 1 && is_unmeasured(function))
            .map(|(_, callee)| callee)
    }

    /// Sets the breakpoints that [`Self::learn`] has chosen.
    pub fn watch_new_sites(&mut self, vm: &AttachedVm, sampler: &mut Sampler) -> Result<()> {
        for (site, points) in std::mem::take(&mut self.unset) {
            for (address, point) in points {
                sampler.probe_breakpoint(&vm.target, vm.serial, address, point)?;
            }
            self.sites.entry(site).and_modify(|site| site.watched_since_ns = Some(now_ns()));
        }
        Ok(())
    }

    /// What this turn's breakpoints can show about `call`. `None` if the call is not one of this turn's.
    pub fn probes_of(&self, call: &Pending, function: Arc<str>, is_in_window: bool) -> Option<CallProbes> {
        let (_, callee) =
            self.callees.iter().find(|(own, _)| *own == call.function && self.since_ns <= call.began_ns)?;
        let site = self.sites.get(&SiteKey { return_address: call.return_address, function: call.function });
        let is_watched = site.and_then(|site| site.watched_since_ns).is_some_and(|since_ns| since_ns <= call.began_ns);
        Some(CallProbes {
            function,
            is_traced: is_in_window,
            sees_return: is_watched || self.breakpoints.has_exits(call.function),
            owns_return_address: is_watched || site.is_some_and(|site| site.is_direct),
            makes_tail_calls: callee.exits.is_none() || callee.calls_itself_last,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_take_turns_in_pairs_and_replaced_code_gives_way() {
        let callee = |(name, entry): (&str, u64)| Callee { name: name.into(), entry, ..Callee::default() };
        let entries = |now: &[(&str, u64)], before: &[(&str, u64)]| {
            let [now, before] = [now, before].map(|all| Vec::from_iter(all.iter().copied().map(callee)));
            Vec::from_iter(turns(&now, &before).iter().map(|turn| Vec::from_iter(turn.iter().map(|it| it.entry))))
        };
        assert_eq!(entries(&[("a", 1), ("b", 2), ("c", 3)], &[]), [vec![1, 2], vec![3]]);
        assert_eq!(entries(&[("a", 1), ("a", 2)], &[("a", 1)]), [[1, 2]]);
        assert_eq!(entries(&[("a", 1), ("a", 2), ("b", 3)], &[("a", 1), ("b", 3)]), [[2, 3]]);
    }
}
