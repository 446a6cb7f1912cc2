//! The breakpoints of `trace calls` in one VM, as its code changes and its functions take turns.

use super::breakpoints::{Breakpoints, FUNCTIONS_PER_TURN};
use super::open_calls::Cover;
use crate::attached::AttachedVm;
use crate::sampler::Sampler;
use beamsight_process::Result;
use beamsight_process::clock::now_ns;
use beamsight_profile::FrameId;
use beamsight_runtime::{Callee, Caller};
use beamsight_unwinder::probe::{Pending, Point};
use std::collections::HashMap;
use std::sync::Arc;

/// Each after its address.
type Points = Vec<(u64, Point)>;

/// The kernel has seen a first call of `function` that will return to `address`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Site {
    pub function: u64,
    pub address: u64,
    pub caller: Option<Caller>,
    pub frame: Option<FrameId>,
}

/// How the calls from a [`Site`] are watched in one turn.
pub(super) struct CallSite {
    pub frame: Option<FrameId>,
    /// Whether the calls that return there are measured.
    pub is_covered: bool,
    /// Whether all that return there are calls of the function.
    is_direct: bool,
    /// Since when it has had its own breakpoints. `None` if it has none, or until they are set.
    watched_since_ns: Option<u64>,
}

/// The functions whose turn it is.
pub(super) struct Turn {
    /// Each after its number.
    pub callees: Vec<(u64, Callee)>,
    pub since_ns: u64,
    breakpoints: Breakpoints,
    /// By return address and function.
    pub sites: HashMap<[u64; 2], CallSite>,
    /// Sites that are to get breakpoints, each with its points. Without a time, a point counts from when it is set.
    wanted: Vec<([u64; 2], Points)>,
}

/// Divides functions into turns. `before` are those that were loaded at the last look.
pub(super) fn turns(callees: &[Callee], before: &[Callee]) -> Vec<Vec<Callee>> {
    // Old code gives way, unless all fit in one turn.
    let is_replaced =
        |old: &Callee| before.contains(old) && callees.iter().any(|it| it.name == old.name && !before.contains(it));
    let chosen = callees.iter().filter(|callee| callees.len() <= FUNCTIONS_PER_TURN || !is_replaced(callee));
    Vec::from_iter(chosen.cloned()).chunks(FUNCTIONS_PER_TURN).map(Vec::from).collect()
}

impl Turn {
    pub fn begin(callees: Vec<(u64, Callee)>, vm: &AttachedVm, sampler: &mut Sampler) -> Result<Self> {
        let ((breakpoints, points), since_ns) = (Breakpoints::share(&callees), now_ns());
        // What ends a call is set first, so that whatever is seen to begin is seen to end.
        for (address, point) in points.into_iter().rev() {
            sampler.probe_breakpoint(&vm.target, vm.serial, address, Point { since_ns, ..point })?;
        }
        Ok(Self { callees, since_ns, breakpoints, sites: HashMap::new(), wanted: Vec::new() })
    }

    pub fn learn(&mut self, Site { function, address, caller, frame }: Site) {
        if self.callees.iter().all(|&(own, _)| own != function) {
            return;
        }
        let is_direct = caller == Some(Caller::Direct);
        let since_ns = if is_direct { self.since_ns } else { 0 };
        let points = caller.map(|it| self.breakpoints.add_caller(function, address, it)).unwrap_or_default();
        let watched_since_ns = (points.is_empty() && self.breakpoints.has(address)).then_some(self.since_ns);
        let is_covered = self.breakpoints.covers(function, address);
        self.sites.entry([address, function]).or_insert(CallSite { frame, is_covered, is_direct, watched_since_ns });
        let points = Vec::from_iter(points.into_iter().map(|(at, point)| (at, Point { since_ns, ..point })));
        self.wanted.extend((!points.is_empty()).then_some(([address, function], points)));
    }

    /// A function that is called, and of whose calls none is measured since it shares the breakpoints.
    pub fn crowded_out(&self) -> Option<&Callee> {
        let is_it = |function: u64| {
            let mut sites = self.sites.iter().filter(|([_, own], _)| *own == function).peekable();
            sites.peek().is_some() && sites.all(|(_, site)| !site.is_covered)
        };
        self.callees.iter().find(|&&(function, _)| self.callees.len() > 1 && is_it(function)).map(|(_, callee)| callee)
    }

    /// Sets the breakpoints of the sites that have been learnt.
    pub fn watch_new_sites(&mut self, vm: &AttachedVm, sampler: &mut Sampler) -> Result<()> {
        for (site, points) in std::mem::take(&mut self.wanted) {
            for (address, point) in points {
                sampler.probe_breakpoint(&vm.target, vm.serial, address, point)?;
            }
            self.sites.entry(site).and_modify(|site| site.watched_since_ns = Some(now_ns()));
        }
        Ok(())
    }

    /// `None` if the call is not one of this turn's.
    pub fn cover(&self, call: &Pending, function: Arc<str>, is_in_window: bool) -> Option<Cover> {
        let (_, callee) =
            self.callees.iter().find(|(own, _)| *own == call.function && self.since_ns <= call.began_ns)?;
        let site = self.sites.get(&[call.return_address, call.function]);
        let is_watched = site.and_then(|site| site.watched_since_ns).is_some_and(|since_ns| since_ns <= call.began_ns);
        Some(Cover {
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
