//! Follows every path through one function or fragment, to give each instruction the depth of its frame.
//!
//! The depth is 0 at the entry, and each instruction passes its [`State`] on to its successors:
//!
//! ```text
//!                       depth before
//! entry: jne  second    0
//!        sub  rsp, 16   0    allocate 2
//!        call raise     2    never returns
//! second:
//!        ret            0    from the branch, and not 2 from the call above it
//! ```
//!
//! Three things make this harder than it looks:
//!
//! - **Some edges are never taken.** An unrelated block follows a call that raises an exception, as above. Calls that
//!   are known to raise have no successor. Where any other call or branch falls through into a label, the edge is only
//!   *tentative*: it counts if no certain edge reaches the label.
//! - **The entry does not reach all the code.** The VM jumps straight to an exception handler, so the depth of a
//!   handler is deduced from where it ends ([`FlowGraph::mark_handlers`]). Other unreached code is a [`Detour`].
//! - **Paths with different depths can meet.** The code from there on is [`Mark::Ambiguous`], and a sample in it is
//!   truncated.

use super::edges::Edges;
use super::paths::{Jump, Paths};
use super::{Effect, Flavour, Flow, Instruction, State, Unit};
use beamsight_process::ReadBudget;
use foldhash::HashSet;
use std::collections::BTreeMap;
use std::ops::Range;

/// How many instructions of an unreached block are followed in search of something that fixes its depth.
const MAX_DEDUCTION_STEPS: usize = 4096;

/// The budget for one unit. Each look at an instruction's targets, or at an entry of a jump table, costs a step.
const MAX_STEPS: u64 = 1 << 25;

/// The most no-ops that are skipped in search of a label. Code is aligned to 64 bytes at most.
const MAX_PADDING: usize = 256;

/// How far back the branch may lead with which a fun's trampoline loops over a large environment.
const MAX_TRAMPOLINE_LOOP_BYTES: u64 = 64;

/// A function's `ErtsCodeInfo` lies within this many bytes before its entry.
const MAX_CODE_INFO_BYTES: u64 = 64;

/// The index of the instruction at the unit's entry.
const ENTRY: usize = 0;

/// Code that lies within a function but is not part of it, and only leads somewhere else. It is a veneer, which any
/// function may jump through, or the trampoline that unpacks a fun's environment.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Detour {
    pub addresses: Range<u64>,
    pub target: u64,
}

/// What has been found out about one instruction.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Unreached,
    Known(State),
    /// Paths with frames of different sizes lead here. The compiler shares blocks that only raise an exception.
    Ambiguous,
}

impl Mark {
    pub fn state(self) -> Option<State> {
        if let Mark::Known(state) = self { Some(state) } else { None }
    }

    fn after(self, effect: Effect, flavour: Flavour) -> Self {
        self.state().map_or(self, |state| Mark::Known(state.after(effect, flavour)))
    }
}

/// The control flow of one unit, while it is analysed. Instructions are referred to by their index.
pub(super) struct FlowGraph<'a> {
    unit: &'a Unit<'a>,
    instructions: &'a [Instruction],
    /// One for each instruction.
    marks: Vec<Mark>,
    edges: Edges,
    /// Edges that are yet to be followed: the instruction that each leads to, and the mark that it brings there.
    certain_edges: Vec<(usize, Mark)>,
    /// Likewise, for edges that may never be taken: falling through from a call or a branch into a label, and going to
    /// a label whose address is taken. They count only for code that no certain edge reaches.
    tentative_edges: BTreeMap<usize, Mark>,
    steps: ReadBudget,
}

impl<'a> FlowGraph<'a> {
    pub fn new(unit: &'a Unit<'a>, instructions: &'a [Instruction]) -> Self {
        let steps = ReadBudget::new(MAX_STEPS);
        Self {
            unit,
            instructions,
            marks: vec![Mark::Unreached; instructions.len()],
            edges: Edges::new(unit, instructions, &steps),
            certain_edges: Vec::new(),
            tentative_edges: BTreeMap::new(),
            steps,
        }
    }

    pub fn marks(&self) -> &[Mark] {
        &self.marks
    }

    /// Whether the instruction at `index` jumps to one of this unit's.
    pub fn jumps_within(&self, index: usize) -> bool {
        self.edges.targets(index, &ReadBudget::new(u64::MAX)).next().is_some()
    }

    /// If so, some edges were not followed, and the marks must not be used.
    pub fn is_over_budget(&self) -> bool {
        self.steps.is_exhausted()
    }

    /// Marks all the code that the entry reaches.
    pub fn mark_from_entry(&mut self) {
        self.propagate(ENTRY, State::at_depth(self.unit.flavour, 0));
    }

    /// Marks the code that is still unreached. The VM enters such code from outside: it is that of exception handlers.
    pub fn mark_handlers(&mut self) {
        let catch_depth = self.catch_depth();
        let mut index = 0;
        while index < self.instructions.len() && !self.is_over_budget() {
            if self.marks[index] == Mark::Unreached && self.instructions[index].flow != Flow::Padding {
                if let Some(depth) = self.deduce_depth(index).or(catch_depth) {
                    self.propagate(index, State::at_depth(self.unit.flavour, depth));
                } else {
                    // Leave the whole block unreached.
                    index +=
                        (index..self.instructions.len()).take_while(|&next| self.edges.falls_through(next)).count();
                }
            }
            index += 1;
        }
    }

    /// The depth at which every `try` and `catch` of the unit begins, if they all agree. A handler starts with the
    /// depth of its own `try` or `catch`, so this is then the depth of every handler.
    fn catch_depth(&self) -> Option<i32> {
        let marked = self.instructions.iter().zip(&self.marks);
        let catches = marked.filter(|(instruction, _)| instruction.effect == Effect::Catch);
        let mut depths = catches.filter_map(|(_, mark)| mark.state()).map(|state| state.depth);
        let first = depths.next()?;
        depths.all(|depth| depth == first).then_some(first)
    }

    /// Gives `start` the state `state`, and marks all the code that it reaches.
    fn propagate(&mut self, start: usize, state: State) {
        self.certain_edges.push((start, Mark::Known(state)));
        loop {
            // Only a certain edge on a path from the entry can make known code ambiguous. A handler's depth is itself
            // deduced, and must not overrule what the entry has shown.
            let (index, incoming, may_overrule) = if let Some((index, mark)) = self.certain_edges.pop() {
                (index, mark, start == ENTRY)
            } else if let Some((index, mark)) = self.tentative_edges.pop_first() {
                (index, mark, false)
            } else {
                return;
            };
            let mark = match (self.marks.get(index), incoming) {
                (Some(Mark::Unreached), _) => incoming,
                (Some(Mark::Known(old)), Mark::Known(new)) if old.depth == new.depth => continue,
                (Some(Mark::Known(_)), _) if may_overrule && index != ENTRY => Mark::Ambiguous,
                _ => continue,
            };
            self.marks[index] = mark;
            self.queue_successors(index, mark);
        }
    }

    /// Queues the edges that leave the instruction at `index`, which has just been given the mark `before`.
    fn queue_successors(&mut self, index: usize, before: Mark) {
        let flavour = self.unit.flavour;
        let instruction = &self.instructions[index];
        let after = before.after(instruction.effect, flavour);
        for target in self.edges.targets(index, &self.steps) {
            self.certain_edges.push((target, after));
        }
        // Whatever later jumps to a label whose address is taken does so from Erlang code, and not from the C stack.
        if let Effect::Label(label) = instruction.effect
            && let Some(label) = self.edges.index(label)
        {
            self.tentative_edges.entry(label).or_insert(after.after(Effect::LeaveRuntime, flavour));
        }
        if self.edges.falls_through(index) {
            if instruction.flow != Flow::Next && self.is_padded_label(index + 1) {
                self.tentative_edges.entry(index + 1).or_insert(after);
            } else {
                self.certain_edges.push((index + 1, after));
            }
        }
    }

    /// Whether a jump leads to the instruction at `index`, or to the end of the padding that starts there.
    fn is_padded_label(&self, index: usize) -> bool {
        let following = self.instructions[index..].iter().take(MAX_PADDING);
        let padding = following.take_while(|instruction| instruction.flow == Flow::Padding).count();
        (index..=index + padding).any(|index| self.edges.is_label(index))
    }

    /// The depth with which the unreached code at `start` must be entered.
    ///
    /// The code is followed with depths that are relative to `start`. At a return or a tail call the true depth is 0,
    /// which gives the answer. Failing that, the code may join other code whose depth is known. A join is less
    /// sure, because it may be to a block that raises and that frames of several sizes share.
    fn deduce_depth(&self, start: usize) -> Option<i32> {
        struct Visit {
            index: usize,
            /// Its depth is relative to `start`.
            state: State,
            /// It was reached by falling through from a call, which may have raised instead of returning.
            follows_call: bool,
        }

        let flavour = self.unit.flavour;
        let mut pending = vec![Visit { index: start, state: State::at_depth(flavour, 0), follows_call: false }];
        let mut seen = HashSet::default();
        let mut depth_from_join = None;
        while seen.len() < MAX_DEDUCTION_STEPS
            && let Some(Visit { index, state, follows_call }) = pending.pop()
        {
            let Some(instruction) = self.instructions.get(index) else { continue };
            if !seen.insert(index) {
                continue;
            }
            if let Mark::Known(known) = self.marks[index]
                && !follows_call
            {
                depth_from_join = depth_from_join.or(known.depth.checked_sub(state.depth));
            }
            // `leave` drops a frame of any size, so what follows it says nothing about the depth.
            if self.marks[index] != Mark::Unreached || instruction.effect == Effect::LeaveFrame {
                continue;
            }
            if self.is_exit(index) {
                return state.depth.checked_neg().filter(|&depth| depth >= 0);
            }

            let state = state.after(instruction.effect, flavour);
            for target in self.edges.targets(index, &self.steps) {
                pending.push(Visit { index: target, state, follows_call: false });
            }
            if let Some(continuation) = self.continuation(index) {
                pending.push(Visit { index: continuation, state, follows_call: false });
            } else if self.edges.falls_through(index) {
                let follows_call =
                    matches!(instruction.flow, Flow::Call(_)) || (follows_call && instruction.flow == Flow::Padding);
                pending.push(Visit { index: index + 1, state, follows_call });
            }
        }
        depth_from_join.filter(|&depth| depth >= 0)
    }

    /// If the jump at `index` is really a call, the instruction to which that call returns.
    ///
    /// Without the native stack, x86_64 calls with three instructions: `lea` of the label to return to, `mov` of that
    /// address to `[rbp]`, and `jmp`.
    fn continuation(&self, index: usize) -> Option<usize> {
        let jump = &self.instructions[index];
        let may_be_call = self.unit.flavour == Flavour::Separate && matches!(jump.flow, Flow::Jump(_));
        match self.instructions[index.checked_sub(2)?].effect {
            Effect::Label(label) if may_be_call && label >= jump.end() => self.edges.index(label),
            _ => None,
        }
    }

    /// Whether the instruction at `index` is a return or a tail call. Before either, the frame must be gone.
    fn is_exit(&self, index: usize) -> bool {
        let span = &self.unit.span;
        // A jump to the function's own code info is no tail call: it raises `function_clause`.
        let own_code_info = span.start.saturating_sub(MAX_CODE_INFO_BYTES)..span.start;
        let is_other_function = |target| {
            let is_ours = span.contains(&target) || own_code_info.contains(&target);
            !is_ours && (self.unit.fragment_returns)(target).is_none()
        };
        match self.instructions[index].flow {
            Flow::Return => true,
            Flow::Jump(target) => {
                self.continuation(index).is_none()
                    && target.is_none_or(|target| is_other_function(self.unit.follow(target)))
            }
            _ => false,
        }
    }

    /// Finds each direct jump that is unreached, together with the code before it that leaves the stack alone.
    pub fn detours(&self) -> Vec<Detour> {
        let mut detours = Vec::new();
        for (index, jump) in self.instructions.iter().enumerate() {
            if let Flow::Jump(Some(target)) = jump.flow
                && self.marks[index] == Mark::Unreached
                && self.continuation(index).is_none()
            {
                let first =
                    (0..index).rev().take_while(|&before| self.may_be_in_detour(before)).last().unwrap_or(index);
                let addresses = self.instructions[first].address..jump.end();
                detours.push(Detour { addresses, target: self.unit.follow(target) });
            }
        }
        detours
    }

    fn may_be_in_detour(&self, index: usize) -> bool {
        let Instruction { address, flow, effect, .. } = self.instructions[index];
        let stays_inside = match flow {
            Flow::Next => true,
            Flow::Branch(target) => (address.saturating_sub(MAX_TRAMPOLINE_LOOP_BYTES)..address).contains(&target),
            _ => false,
        };
        self.marks[index] == Mark::Unreached && stays_inside && matches!(effect, Effect::None | Effect::Constant { .. })
    }

    /// Every way from one instruction to another, including the edges that may never be taken.
    pub fn paths(&self) -> Paths {
        let entry = self.unit.span.start;
        let offset = |index: usize| (self.instructions[index].address - entry) as u32;
        let mut jumps = Vec::new();
        let mut is_jump_target = vec![false; self.instructions.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            // Where a jump leads to another jump, `targets` gives only the final target. The jump in between runs too.
            let direct = match (instruction.flow, instruction.effect) {
                (Flow::Jump(Some(target)) | Flow::Branch(target), _) | (_, Effect::Label(target)) => {
                    self.edges.index(target)
                }
                _ => None,
            };
            for target in self.edges.targets(index, &self.steps).chain(direct) {
                is_jump_target[target] = true;
                jumps.push(Jump { from: offset(index), to: offset(target) });
            }
        }

        let mut block_starts = Vec::new();
        let mut has_block_ended = false;
        for (index, instruction) in self.instructions.iter().enumerate() {
            if has_block_ended {
                // The padding between two blocks never runs.
                if instruction.flow == Flow::Padding && !is_jump_target[index] {
                    continue;
                }
                block_starts.push(offset(index));
            }
            has_block_ended = !self.edges.falls_through(index);
        }
        Paths::new(entry, jumps, block_starts)
    }
}
