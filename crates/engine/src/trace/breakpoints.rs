//! Shares a thread's four hardware breakpoints among the functions of a trace. JIT code is in no file, so it cannot
//! take uprobes.
//!
//! Each function needs one breakpoint at its entry. The end of its calls is seen at its exit instructions, if there are
//! enough breakpoints for all of those, and otherwise at the return addresses of as many callers as fit.
//!
//! This module only decides. A function is given by its number, and a breakpoint as its address and its [`Point`].

use beamsight_runtime::{Callee, Caller};
use beamsight_unwinder::probe::{Point, action};
use std::collections::BTreeSet;

const BREAKPOINTS: usize = 4;
/// A function needs a breakpoint at its entry, and at least one more where its calls end.
pub(super) const FUNCTIONS_PER_TURN: usize = BREAKPOINTS / 2;

/// Which breakpoints are in use in one turn.
#[derive(Default)]
pub(super) struct Breakpoints {
    /// The addresses that have a breakpoint.
    taken: BTreeSet<u64>,
    /// The functions whose calls are seen to end at return addresses, and not at their own exits.
    by_return: Vec<u64>,
}

impl Breakpoints {
    /// Gives breakpoints to at most [`FUNCTIONS_PER_TURN`] functions, each of which comes with its number. Returns the
    /// points to set at the start of the turn, entries first.
    pub fn share(callees: &[(u64, Callee)]) -> (Self, Vec<(u64, Point)>) {
        let mut breakpoints = Self::default();
        let mut points = Vec::new();
        let owned = |callee: &Callee, points: Vec<(u64, Point)>| {
            Vec::from_iter(points.into_iter().map(|(address, point)| (address, Point { owner: callee.owner, ..point })))
        };
        for &(function, ref callee) in callees {
            let action = if callee.is_native { action::CALL_BIF } else { action::CALL };
            points.extend(owned(callee, breakpoints.take(&[(callee.entry, action)], function)));
        }
        for (index, &(function, ref callee)) in callees.iter().enumerate() {
            // One breakpoint is kept back for each of the functions that follow.
            let free = BREAKPOINTS.saturating_sub(breakpoints.taken.len() + callees.len() - index - 1);
            match &callee.exits {
                Some(exits) if (1..=free).contains(&exits.len()) => {
                    let wanted = Vec::from_iter(exits.iter().map(|&exit| (exit, action::EXIT)));
                    points.extend(owned(callee, breakpoints.take(&wanted, function)));
                }
                _ => {
                    breakpoints.by_return.push(function);
                    // Callers that are known from the code may never call. So if only one breakpoint is free, it is
                    // kept for the first caller that is seen to.
                    let known = if callee.callers.len() <= free && free > 1 { &callee.callers[..] } else { &[] };
                    points.extend(
                        known.iter().flat_map(|&address| breakpoints.add_caller(function, address, Caller::Direct)),
                    );
                }
            }
        }
        (breakpoints, points)
    }

    /// Takes a breakpoint for each pair of an address and an action in `wanted` that has none yet, and returns the new
    /// points. If they do not all fit, it takes none.
    fn take(&mut self, wanted: &[(u64, u64)], function: u64) -> Vec<(u64, Point)> {
        let new = Vec::from_iter(wanted.iter().filter(|(address, _)| !self.taken.contains(address)));
        let fitting = if self.taken.len() + new.len() <= BREAKPOINTS { new } else { Vec::new() };
        self.taken.extend(fitting.iter().map(|(address, _)| address));
        fitting.into_iter().map(|&(address, action)| (address, Point::new(action, function))).collect()
    }

    /// Takes the breakpoints that show calls of `function` returning to `address`. Returns their points, in the order
    /// in which to set them. The result is empty if none is needed, or if too few are free.
    pub fn add_caller(&mut self, function: u64, address: u64, caller: Caller) -> Vec<(u64, Point)> {
        match caller {
            _ if !self.by_return.contains(&function) => Vec::new(),
            Caller::Direct => self.take(&[(address, action::RETURN)], function),
            Caller::Any(call) => self.take(&[(call, action::CALL_ANY), (address, action::RETURN)], function),
            Caller::Shared => self.take(&[(address, action::RETURN_BIF)], function),
        }
    }

    /// Whether the calls of `function` that return to `address` are measured.
    pub fn covers(&self, function: u64, address: u64) -> bool {
        self.has(address) || self.has_exits(function)
    }

    pub fn has(&self, address: u64) -> bool {
        self.taken.contains(&address)
    }

    /// Whether the function's calls end at its own exits, whoever made them.
    pub fn has_exits(&self, function: u64) -> bool {
        !self.by_return.contains(&function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(exits: Option<&[u64]>, callers: &[u64]) -> (Breakpoints, Vec<(u64, u64)>) {
        let callee = Callee { entry: 1, exits: exits.map(Vec::from), callers: callers.into(), ..Callee::default() };
        let (breakpoints, points) = Breakpoints::share(&[(0, callee)]);
        (breakpoints, points.into_iter().skip(1).map(|(address, point)| (address, point.action)).collect())
    }

    #[test]
    fn exits_are_taken_if_they_fit_and_otherwise_return_addresses_as_they_come() {
        let (mut breakpoints, points) = share(Some(&[2, 3]), &[7]);
        assert_eq!(points, [(2, action::EXIT), (3, action::EXIT)]);
        assert!(breakpoints.add_caller(0, 7, Caller::Direct).is_empty() && breakpoints.covers(0, 7));
        assert_eq!(share(None, &[7]).1, [(7, action::RETURN)]);

        let (mut breakpoints, points) = share(Some(&[2, 3, 4, 5]), &[6, 7, 8, 9]);
        assert!(points.is_empty());
        let callers = [
            (9, Caller::Any(19)),
            (9, Caller::Any(19)),
            (8, Caller::Any(18)),
            (7, Caller::Direct),
            (6, Caller::Direct),
        ];
        assert_eq!(callers.map(|(address, caller)| breakpoints.add_caller(0, address, caller).len()), [2, 0, 0, 1, 0]);
        assert_eq!([9, 8, 7, 6].map(|address| breakpoints.covers(0, address)), [true, false, true, false]);
    }
}
