//! The result of analysing one function or fragment, in a compact form that is looked up by address.

use super::flow::{Detour, FlowGraph, Mark};
use super::{Flavour, Flow, Paths, Receive, State, calls};
use beamsight_process::Memory;
use std::ops::Range;

/// One Erlang function or global fragment to analyse, and what the analysis must know of the code around it.
pub struct Unit<'a> {
    pub flavour: Flavour,
    /// Memory that has the unit's code, and the jump tables and veneers that the code uses.
    pub code: &'a dyn Memory,
    /// The unit's addresses, starting at its entry.
    pub span: Range<u64>,
    /// Whether control ever comes back from the global fragment at an address. `None` if no fragment is there.
    pub fragment_returns: &'a dyn Fn(u64) -> Option<bool>,
    /// Given a call's target and its fourth argument: whether it calls a BIF that always raises an exception.
    pub raises: &'a dyn Fn(u64, u64) -> bool,
    /// The address of the fragment that a `receive` calls for each message.
    pub fetches_message: Option<u64>,
}

impl Unit<'_> {
    /// Where a jump to `target` ends up, after any veneer.
    pub(super) fn follow(&self, target: u64) -> u64 {
        let is_fragment = (self.fragment_returns)(target).is_some();
        if is_fragment {
            return target;
        }
        self.flavour.veneer_target(self.code, target).unwrap_or(target)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct CallSite {
    /// The return address, as an offset from the unit's entry.
    returns_to: u32,
    /// The state just before the call instruction.
    state: Option<State>,
    /// The call's fourth argument, if that is a constant.
    argument: Option<u64>,
}

/// The [`State`] at each instruction of a [`Unit`], and what else the symbolizer needs to know of its code.
#[derive(Debug, Default, PartialEq)]
pub struct Analysis {
    /// The address of the unit's entry.
    start: u64,
    /// Ascending offsets from `start`, each with the state that holds from there to the next offset. The state is
    /// `None` for code whose depth could not be determined.
    states: Vec<(u32, Option<State>)>,
    /// By ascending return address.
    calls: Vec<CallSite>,
    detours: Vec<Detour>,
    /// The addresses outside the unit to which it jumps. `None` stands for a return or a computed jump.
    pub(crate) exits: Vec<Option<u64>>,
    pub(crate) paths: Paths,
    pub(crate) receives: Vec<Receive>,
}

impl Analysis {
    /// Analyses `unit`. `None` if its code cannot be read, or is too long or too tangled for the limits.
    pub fn new(unit: &Unit) -> Option<Self> {
        let instructions = unit.flavour.decode(unit.code, unit.span.clone())?;
        let mut graph = FlowGraph::new(unit, &instructions);
        graph.mark_from_entry();
        // Detours are told by being unreached, so they must be found before the handlers are marked.
        let detours = graph.detours();
        graph.mark_handlers();
        let paths = graph.paths();
        if graph.is_over_budget() {
            return None;
        }

        let is_fetch = |target| unit.fetches_message.is_some_and(|fetch| fetch == unit.follow(target));
        let receives = Receive::all(&instructions, &paths, is_fetch);
        let mut analysis = Self { start: unit.span.start, detours, paths, receives, ..Self::default() };
        for (index, (instruction, &mark)) in instructions.iter().zip(graph.marks()).enumerate() {
            let state = mark.state();
            if analysis.states.last().is_none_or(|&(_, last)| last != state) {
                analysis.states.push(((instruction.address - analysis.start) as u32, state));
            }

            match instruction.flow {
                _ if mark == Mark::Unreached => {}
                Flow::Return | Flow::Jump(None) => analysis.exits.push(None),
                Flow::Jump(Some(target)) | Flow::Branch(target) if !graph.jumps_within(index) => {
                    analysis.exits.extend(Some(unit.follow(target)).filter(|to| !unit.span.contains(to)).map(Some));
                }
                _ => {}
            }
        }
        analysis.exits.dedup();
        analysis.calls = calls(&instructions)
            .map(|(call, argument)| CallSite {
                returns_to: (call.end() - analysis.start) as u32,
                state: analysis.at(call.address),
                argument,
            })
            .collect();
        analysis.states.shrink_to_fit();
        analysis.calls.shrink_to_fit();
        analysis.exits.shrink_to_fit();
        Some(analysis)
    }

    fn call_site(&self, return_address: u64) -> Option<&CallSite> {
        let offset = u32::try_from(return_address.checked_sub(self.start)?).ok()?;
        self.calls.binary_search_by_key(&offset, |call| call.returns_to).ok().map(|index| &self.calls[index])
    }

    /// The state when the instruction at `pc` is about to run.
    pub fn at(&self, pc: u64) -> Option<State> {
        let offset = pc.checked_sub(self.start)?;
        let index = self.states.partition_point(|&(start, _)| u64::from(start) <= offset).checked_sub(1)?;
        self.states[index].1
    }

    /// The state during the call that returns to `return_address`.
    ///
    /// This can differ from the state at that address: if the call never returns, the code after it is an unrelated
    /// block, which may have a frame of another size.
    pub fn during_call(&self, return_address: u64) -> Option<State> {
        self.call_site(return_address).map_or_else(|| self.at(return_address), |call| call.state)
    }

    /// Whether `pc` is at or after the return address of the unit's first call.
    pub(crate) fn is_past_a_call(&self, pc: u64) -> bool {
        self.calls.first().is_some_and(|call| self.start + u64::from(call.returns_to) <= pc)
    }

    /// Where `pc` leads, if it is in a [`Detour`].
    pub(crate) fn detour(&self, pc: u64) -> Option<u64> {
        self.detours.iter().find(|detour| detour.addresses.contains(&pc)).map(|detour| detour.target)
    }

    /// The constant that the call returning to `return_address` passes as its fourth argument.
    pub(crate) fn argument(&self, return_address: u64) -> Option<u64> {
        self.call_site(return_address)?.argument
    }
}
