//! Follows every path through one function or fragment, tracking the depth of its frame.

use super::paths::{Jump, Paths};
use super::{Effect, Flavour, Flow, Instruction, calls};
use beamsight_process::{Memory, ReadBudget};
use beamsight_unwinder::beam::record::role;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

/// `select_val` tables hold a few thousand labels at most.
const MAX_TABLE_ENTRIES: u64 = 1 << 16;

/// How far an unreached block is followed in search of something that fixes its depth.
const MAX_PROBE_STEPS: usize = 4096;

/// For the instructions and table entries of one unit, as often as each is looked at.
const MAX_STEPS: u64 = 1 << 25;
/// ProbeTarget is aligned to 64 bytes at most.
const MAX_PADDING: usize = 256;

/// Where the caller's address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Stack,
    /// In the register that has this role in the record.
    Register(usize),
    Lost,
}

/// Where the Erlang stack pointer is kept while rsp is on the C stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Process,
    Register,
}

/// What holds just before an instruction runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// Words pushed on the Erlang stack since entry.
    pub depth: i32,
    pub link: Link,
    /// `None` outside of calls to C.
    pub runtime: Option<Saved>,
    /// The saved register has been given the stack pointer for a coming call.
    register_is_current: bool,
}

impl State {
    pub fn at_depth(flavour: Flavour, depth: i32) -> Self {
        let link = if flavour == Flavour::Aarch64 && depth == 0 { Link::Register(role::LINK) } else { Link::Stack };
        Self { depth, link, runtime: None, register_is_current: false }
    }

    fn after(mut self, effect: Effect, flavour: Flavour) -> Self {
        let on_c_stack = self.runtime.is_some() && flavour.uses_native_stack();
        match effect {
            Effect::LeaveRuntime => (self.runtime, self.register_is_current) = (None, false),
            Effect::Field(access) if access.stack_pointer && !access.store && on_c_stack => {
                (self.runtime, self.register_is_current) = (None, false);
            }
            _ if on_c_stack => {}
            Effect::Push(words) => self.depth = self.depth.saturating_add(words),
            Effect::PushLink => (self.depth, self.link) = (self.depth.saturating_add(1), Link::Stack),
            Effect::MoveLink(role) if self.depth == 0 => self.link = Link::Register(role),
            Effect::ClearTop if self.depth == 0 && self.link == Link::Stack => self.link = Link::Lost,
            Effect::LeaveFrame => self.depth = 0,
            Effect::SaveStack => self.register_is_current = true,
            Effect::EnterRuntime => {
                self.runtime = Some(if self.register_is_current { Saved::Register } else { Saved::Process })
            }
            _ => {}
        }
        self
    }
}

/// The code to analyse, and what it needs to know of the code around it.
pub struct Unit<'a> {
    pub flavour: Flavour,
    pub code: &'a dyn Memory,
    /// Starts at the entry.
    pub span: Range<u64>,
    /// For a global fragment's address, whether control comes back from it.
    pub fragment_returns: &'a dyn Fn(u64) -> Option<bool>,
    /// Whether a call to this fragment, with this fourth argument, is to a BIF that only raises.
    pub raises: &'a dyn Fn(u64, u64) -> bool,
}

impl Unit<'_> {
    /// Where a jump to `target` really leads.
    pub(super) fn follow(&self, target: u64) -> u64 {
        if (self.fragment_returns)(target).is_some() {
            return target;
        }
        self.flavour.veneer_target(self.code, target).unwrap_or(target)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct CallSite {
    returns_to: u32,
    state: Option<State>,
    argument: Option<u64>,
}

/// ProbeTarget that stands within a function without being its own, and only leads somewhere else: a
/// veneer that any function may jump through, or the trampoline that unpacks a fun's environment.
#[derive(Clone, Debug, PartialEq)]
struct Detour {
    addresses: Range<u64>,
    target: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Analysis {
    start: u64,
    /// Each state holds from its offset to the next. `None` is code whose depth is not proved.
    states: Vec<(u32, Option<State>)>,
    calls: Vec<CallSite>,
    detours: Vec<Detour>,
    /// Where it jumps to outside itself. `None` is a return, or a computed jump.
    pub exits: Vec<Option<u64>>,
    pub paths: Paths,
}

impl Analysis {
    pub fn new(unit: &Unit) -> Option<Self> {
        let instructions = unit.flavour.decode(unit.code, unit.span.clone())?;
        let mut walk = Walk::new(unit, &instructions);
        walk.spread(0, State::at_depth(unit.flavour, 0));
        let mut analysis = Self { start: unit.span.start, detours: walk.detours(), ..Self::default() };
        walk.enter_handlers();
        analysis.paths = walk.paths();
        if walk.steps.is_exhausted() {
            return None;
        }

        for (index, instruction) in instructions.iter().enumerate() {
            let state = if let Mark::Known(state) = walk.marks[index] { Some(state) } else { None };
            if analysis.states.last().is_none_or(|&(_, last)| last != state) {
                analysis.states.push(((instruction.address - analysis.start) as u32, state));
            }

            match instruction.flow {
                _ if walk.marks[index] == Mark::Unreached => {}
                Flow::Return | Flow::Jump(None) => analysis.exits.push(None),
                Flow::Jump(Some(target)) | Flow::Branch(target) if !unit.span.contains(&unit.follow(target)) => {
                    analysis.exits.push(Some(unit.follow(target)));
                }
                _ => {}
            }
        }
        analysis.exits.dedup();
        let site = |(call, argument): (&Instruction, _)| CallSite {
            returns_to: (call.end() - analysis.start) as u32,
            state: analysis.at(call.address),
            argument,
        };
        analysis.calls = calls(&instructions).map(site).collect();
        Some(analysis)
    }

    fn call(&self, returns_to: u64) -> Option<&CallSite> {
        let offset = u32::try_from(returns_to.checked_sub(self.start)?).ok()?;
        self.calls.binary_search_by_key(&offset, |call| call.returns_to).ok().map(|index| &self.calls[index])
    }

    /// The state when `pc` is about to run.
    pub fn at(&self, pc: u64) -> Option<State> {
        let offset = pc.checked_sub(self.start)?;
        self.states[self.states.partition_point(|&(start, _)| u64::from(start) <= offset).checked_sub(1)?].1
    }

    /// The state during the call that returns to `address`. What follows a call that never
    /// returns is another block, so it is the call that counts.
    pub fn during_call(&self, address: u64) -> Option<State> {
        self.call(address).map_or_else(|| self.at(address), |call| call.state)
    }

    /// Whether `pc` is at or after the return address of the first call.
    pub fn is_past_a_call(&self, pc: u64) -> bool {
        self.calls.first().is_some_and(|call| self.start + u64::from(call.returns_to) <= pc)
    }

    /// Where `pc` leads, if it is in a [`Detour`].
    pub fn detour(&self, pc: u64) -> Option<u64> {
        self.detours.iter().find(|detour| detour.addresses.contains(&pc)).map(|detour| detour.target)
    }

    /// The constant that the call returning to `address` passes as its fourth argument.
    pub fn argument(&self, address: u64) -> Option<u64> {
        self.call(address)?.argument
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unreached,
    Known(State),
    /// Paths with frames of different sizes meet. The compiler shares blocks that only raise.
    Ambiguous,
}

struct Walk<'a> {
    unit: &'a Unit<'a>,
    instructions: &'a [Instruction],
    marks: Vec<Mark>,
    labels: HashSet<usize>,
    /// The addresses of calls that never return.
    dead_ends: HashSet<u64>,
    sure: Vec<(usize, Mark)>,
    /// Edges that may never be taken: from a call or a branch on into a label, and to a label whose
    /// address is taken. They count only for code that no sure edge reaches.
    doubtful: BTreeMap<usize, Mark>,
    steps: ReadBudget,
}

impl<'a> Walk<'a> {
    fn new(unit: &'a Unit<'a>, instructions: &'a [Instruction]) -> Self {
        let marks = vec![Mark::Unreached; instructions.len()];
        let mut walk = Self {
            unit,
            instructions,
            marks,
            labels: HashSet::new(),
            dead_ends: dead_ends(unit, instructions),
            sure: Vec::new(),
            doubtful: BTreeMap::new(),
            steps: ReadBudget::new(MAX_STEPS),
        };
        walk.labels = instructions.iter().flat_map(|instruction| walk.targets(instruction)).collect();
        walk
    }

    fn index(&self, address: u64) -> Option<usize> {
        self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }

    /// The instructions of this unit to which `instruction` jumps.
    fn targets(&self, instruction: &Instruction) -> Vec<usize> {
        let addresses = match instruction.flow {
            _ if self.steps.spend(1).is_none() => return Vec::new(),
            Flow::Jump(Some(target)) | Flow::Branch(target) => vec![target],
            Flow::Table { address, count } if count <= MAX_TABLE_ENTRIES && self.steps.spend(count).is_some() => {
                self.unit.code.words(address, count as usize).unwrap_or_default()
            }
            _ => return Vec::new(),
        };
        addresses.into_iter().filter_map(|target| self.index(self.unit.follow(target))).collect()
    }

    fn falls_through(&self, instruction: &Instruction) -> bool {
        match instruction.flow {
            Flow::Call(_) => !self.dead_ends.contains(&instruction.address),
            Flow::Next | Flow::Padding | Flow::Branch(_) => true,
            Flow::Jump(_) | Flow::Table { .. } | Flow::Return | Flow::Trap => false,
        }
    }

    /// Every way from one instruction to another, including those that may never be taken.
    fn paths(&self) -> Paths {
        let entry = self.unit.span.start;
        let offset = |index: usize| (self.instructions[index].address - entry) as u32;
        let mut jumps = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            // `targets` looks through a jump that leads to another, which also runs.
            let direct = match (instruction.flow, instruction.effect) {
                (Flow::Jump(Some(target)) | Flow::Branch(target), _) | (_, Effect::Label(target)) => self.index(target),
                _ => None,
            };
            let targets = self.targets(instruction).into_iter().chain(direct);
            jumps.extend(targets.map(|target| Jump { from: offset(index), to: offset(target) }));
        }

        let landings: HashSet<u32> = jumps.iter().map(|jump| jump.to).collect();
        let mut block_starts = Vec::new();
        let mut is_cut_off = false;
        for (index, instruction) in self.instructions.iter().enumerate() {
            // The padding between two blocks never runs.
            if is_cut_off && instruction.flow == Flow::Padding && !landings.contains(&offset(index)) {
                continue;
            }
            block_starts.extend(is_cut_off.then(|| offset(index)));
            is_cut_off = !self.falls_through(instruction);
        }
        Paths::new(entry, jumps, block_starts)
    }

    /// Each direct jump that the entry does not reach, with the code before it that leaves the stack alone.
    fn detours(&self) -> Vec<Detour> {
        let is_inert = |&index: &usize| {
            let Instruction { address, flow, effect, .. } = self.instructions[index];
            // A trampoline copies a large environment in a loop.
            let stays = matches!(flow, Flow::Next)
                || matches!(flow, Flow::Branch(target) if (address.saturating_sub(64)..address).contains(&target));
            self.marks[index] == Mark::Unreached && stays && matches!(effect, Effect::None | Effect::Constant { .. })
        };
        let detour = |(index, jump): (usize, &Instruction)| {
            let Flow::Jump(Some(target)) = jump.flow else { return None };
            (self.marks[index] == Mark::Unreached && self.continuation(index).is_none()).then_some(())?;
            let first = (0..index).rev().take_while(is_inert).last().unwrap_or(index);
            Some(Detour { addresses: self.instructions[first].address..jump.end(), target: self.unit.follow(target) })
        };
        self.instructions.iter().enumerate().filter_map(detour).collect()
    }

    /// Marks the code that is entered from outside, which is that of exception handlers.
    fn enter_handlers(&mut self) {
        let catch_depth = self.catch_depth();
        let mut index = 0;
        while let Some(instruction) = self.instructions.get(index).filter(|_| !self.steps.is_exhausted()) {
            let unreached = self.marks[index] == Mark::Unreached && instruction.flow != Flow::Padding;
            match unreached.then(|| self.solve(index).or(catch_depth)) {
                Some(Some(depth)) => self.spread(index, State::at_depth(self.unit.flavour, depth)),
                Some(None) => {
                    index += self.instructions[index..].iter().take_while(|next| self.falls_through(next)).count()
                }
                None => {}
            }
            index += 1;
        }
    }

    /// The depth of every `try` and `catch`, if they all have the same. A handler starts at its own's.
    fn catch_depth(&self) -> Option<i32> {
        let catches =
            self.instructions.iter().zip(&self.marks).filter(|(instruction, _)| instruction.effect == Effect::Catch);
        let mut depths =
            catches.filter_map(|(_, mark)| if let Mark::Known(state) = mark { Some(state.depth) } else { None });
        let first = depths.next()?;
        depths.all(|depth| depth == first).then_some(first)
    }

    /// Marks all that `start` reaches. Only the entry's own paths can make known code ambiguous.
    fn spread(&mut self, start: usize, state: State) {
        self.sure.push((start, Mark::Known(state)));
        while let Some((index, mark, sure)) = (self.sure.pop().map(|(index, mark)| (index, mark, start == 0)))
            .or_else(|| self.doubtful.pop_first().map(|(index, mark)| (index, mark, false)))
        {
            let mark = match (self.marks.get(index), mark) {
                (Some(Mark::Unreached), _) => mark,
                (Some(Mark::Known(old)), Mark::Known(new)) if old.depth == new.depth => continue,
                (Some(Mark::Known(_)), _) if sure && index != 0 => Mark::Ambiguous,
                _ => continue,
            };
            self.marks[index] = mark;
            self.leave(index, mark);
        }
    }

    fn leave(&mut self, index: usize, before: Mark) {
        let instruction = &self.instructions[index];
        let change = |mark, change: &dyn Fn(State) -> State| {
            if let Mark::Known(state) = mark { Mark::Known(change(state)) } else { mark }
        };
        let mark = change(before, &|state| state.after(instruction.effect, self.unit.flavour));
        let targets = self.targets(instruction);
        self.sure.extend(targets.into_iter().map(|target| (target, mark)));
        if let Effect::Label(label) = instruction.effect
            && let Some(label) = self.index(label)
        {
            self.doubtful
                .entry(label)
                .or_insert(change(mark, &|state| state.after(Effect::LeaveRuntime, self.unit.flavour)));
        }
        if self.falls_through(instruction) {
            let padding = self.instructions[index + 1..]
                .iter()
                .take(MAX_PADDING)
                .take_while(|next| next.flow == Flow::Padding)
                .count();
            let into_label = (index + 1..=index + 1 + padding).any(|next| self.labels.contains(&next));
            if into_label && instruction.flow != Flow::Next {
                self.doubtful.entry(index + 1).or_insert(mark);
            } else {
                self.sure.push((index + 1, mark));
            }
        }
    }

    /// The depth at which code must enter `start` to join known code, or to leave with no frame.
    fn solve(&self, start: usize) -> Option<i32> {
        let flavour = self.unit.flavour;
        let mut pending = vec![(start, State::at_depth(flavour, 0), false)];
        let mut seen = HashSet::new();
        let mut joined = None;
        while let Some((index, state, after_call)) = pending.pop().filter(|_| seen.len() < MAX_PROBE_STEPS) {
            let Some(instruction) = self.instructions.get(index).filter(|_| seen.insert(index)) else {
                continue;
            };
            match self.marks[index] {
                // The join may be a shared block that raises, or follow a call that did. An exit is surer.
                Mark::Known(known) if !after_call => joined = joined.or(known.depth.checked_sub(state.depth)),
                _ => {}
            }
            if self.marks[index] != Mark::Unreached || instruction.effect == Effect::LeaveFrame {
                continue;
            }
            if self.is_exit(index) {
                return state.depth.checked_neg().filter(|&depth| depth >= 0);
            }
            let state = state.after(instruction.effect, flavour);
            pending.extend(self.targets(instruction).into_iter().map(|target| (target, state, false)));
            if let Some(continuation) = self.continuation(index) {
                pending.push((continuation, state, false));
            } else if self.falls_through(instruction) {
                let after_call =
                    matches!(instruction.flow, Flow::Call(_)) || (after_call && instruction.flow == Flow::Padding);
                pending.push((index + 1, state, after_call));
            }
        }
        joined.filter(|&depth| depth >= 0)
    }

    /// Without the native stack, x86_64 calls by `lea label; mov [rbp]; jmp`.
    fn continuation(&self, index: usize) -> Option<usize> {
        let is_call = self.unit.flavour == Flavour::Separate && matches!(self.instructions[index].flow, Flow::Jump(_));
        match self.instructions[index.checked_sub(2)?].effect {
            Effect::Label(label) if is_call && label >= self.instructions[index].end() => self.index(label),
            _ => None,
        }
    }

    /// Whether this is a return or a tail call, either of which needs the frame to be gone.
    fn is_exit(&self, index: usize) -> bool {
        // The `function_clause` error is raised from the function's own code info, just before it.
        let own_code_info = self.unit.span.start.saturating_sub(64)..self.unit.span.start;
        let elsewhere = |target| {
            let is_ours = self.unit.span.contains(&target) || own_code_info.contains(&target);
            !is_ours && (self.unit.fragment_returns)(target).is_none()
        };
        match self.instructions[index].flow {
            Flow::Return => true,
            Flow::Jump(target) => {
                self.continuation(index).is_none() && target.is_none_or(|target| elsewhere(self.unit.follow(target)))
            }
            _ => false,
        }
    }
}

fn dead_ends(unit: &Unit, instructions: &[Instruction]) -> HashSet<u64> {
    let never_returns = |&(call, argument): &(&Instruction, Option<u64>)| {
        let Flow::Call(Some(target)) = call.flow else { return false };
        let target = unit.follow(target);
        (unit.fragment_returns)(target) == Some(false)
            || argument.is_some_and(|argument| (unit.raises)(target, argument))
    };
    calls(instructions).filter(never_returns).map(|(call, _)| call.address).collect()
}
