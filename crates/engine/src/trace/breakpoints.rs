//! Sharing a thread's four hardware breakpoints among the functions of a trace. JIT code is in no file,
//! so it cannot take uprobes.
//!
//! Each function needs one at its entry. Its calls end at its exits, if those all fit, and otherwise
//! where they return to.

use beamsight_runtime::{Callee, Caller};
use beamsight_unwinder::probe::{Point, action};
use std::collections::BTreeSet;

const BREAKPOINTS: usize = 4;
/// Each needs at least one more, where its calls end.
pub(super) const FUNCTIONS_PER_TURN: usize = BREAKPOINTS / 2;

#[derive(Default)]
pub(super) struct Breakpoints {
    taken: BTreeSet<u64>,
    /// The functions whose calls end where they return to.
    by_return: Vec<u64>,
}

impl Breakpoints {
    /// Each callee comes after its number. There are at most [`FUNCTIONS_PER_TURN`]. Returns the first points.
    pub fn share(callees: &[(u64, Callee)]) -> (Self, Vec<(u64, Point)>) {
        let (mut own, mut points) = (Self::default(), Vec::new());
        let owned = |callee: &Callee, points: Vec<(u64, Point)>| {
            Vec::from_iter(points.into_iter().map(|(address, point)| (address, Point { owner: callee.owner, ..point })))
        };
        for &(function, ref callee) in callees {
            let action = if callee.is_native { action::CALL_BIF } else { action::CALL };
            points.extend(owned(callee, own.take(&[(callee.entry, action)], function)));
        }
        for (index, &(function, ref callee)) in callees.iter().enumerate() {
            // Those that follow are left one each.
            let free = BREAKPOINTS.saturating_sub(own.taken.len() + callees.len() - index - 1);
            match &callee.exits {
                Some(exits) if (1..=free).contains(&exits.len()) => {
                    let wanted = Vec::from_iter(exits.iter().map(|&exit| (exit, action::EXIT)));
                    points.extend(owned(callee, own.take(&wanted, function)));
                }
                _ => {
                    own.by_return.push(function);
                    // A function's only breakpoint is kept for a caller that is seen to call it.
                    let known = if callee.callers.len() <= free && free > 1 { &callee.callers[..] } else { &[] };
                    points.extend(known.iter().flat_map(|&address| own.add_caller(function, address, Caller::Direct)));
                }
            }
        }
        (own, points)
    }

    /// All that are not yet taken, or none.
    fn take(&mut self, wanted: &[(u64, u64)], function: u64) -> Vec<(u64, Point)> {
        let new = Vec::from_iter(wanted.iter().filter(|(address, _)| !self.taken.contains(address)));
        let fitting = if self.taken.len() + new.len() <= BREAKPOINTS { new } else { Vec::new() };
        self.taken.extend(fitting.iter().map(|(address, _)| address));
        fitting.into_iter().map(|&(address, action)| (address, Point::new(action, function))).collect()
    }

    /// The points for a return address, if it needs some and they are free. They are to be set in this order.
    pub fn add_caller(&mut self, function: u64, address: u64, caller: Caller) -> Vec<(u64, Point)> {
        match caller {
            _ if !self.by_return.contains(&function) => Vec::new(),
            Caller::Direct => self.take(&[(address, action::RETURN)], function),
            Caller::Any(call) => self.take(&[(call, action::CALL_ANY), (address, action::RETURN)], function),
            Caller::Shared => self.take(&[(address, action::RETURN_BIF)], function),
        }
    }

    /// Whether calls that return there are measured.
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
        let (own, points) = Breakpoints::share(&[(0, callee)]);
        (own, points.into_iter().skip(1).map(|(address, point)| (address, point.action)).collect())
    }

    #[test]
    fn exits_are_taken_if_they_fit_and_otherwise_return_addresses_as_they_come() {
        let (mut own, points) = share(Some(&[2, 3]), &[7]);
        assert_eq!(points, [(2, action::EXIT), (3, action::EXIT)]);
        assert!(own.add_caller(0, 7, Caller::Direct).is_empty() && own.covers(0, 7));
        assert_eq!(share(None, &[7]).1, [(7, action::RETURN)]);

        let (mut own, points) = share(Some(&[2, 3, 4, 5]), &[6, 7, 8, 9]);
        assert!(points.is_empty());
        let callers = [
            (9, Caller::Any(19)),
            (9, Caller::Any(19)),
            (8, Caller::Any(18)),
            (7, Caller::Direct),
            (6, Caller::Direct),
        ];
        assert_eq!(callers.map(|(address, caller)| own.add_caller(0, address, caller).len()), [2, 0, 0, 1, 0]);
        assert_eq!([9, 8, 7, 6].map(|address| own.covers(0, address)), [true, false, true, false]);
    }
}
