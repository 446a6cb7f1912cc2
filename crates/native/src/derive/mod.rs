//! Unwind rules for code that has no unwind information, such as musl's, read from the code itself.
//!
//! From each known function entry, every path is followed while tracking the stack pointer and the
//! saved registers. Code that no path reaches gets no rule, and neither does a path that returns
//! with anything left on the stack.

mod aarch64;
mod x86_64;

use crate::cfi::{Place, compose};
use crate::table::TableBuilder;
use beamsight_offsets::Arch;
use beamsight_process::ReadBudget;
use beamsight_unwinder::native::{Base, Rule};
use beamsight_unwinder::registers::{LINK, TRACKED};
use std::collections::BTreeSet;

/// Larger libraries take too long, and have unwind information anyway.
pub(crate) const MAX_CODE_BYTES: u64 = 4 << 20;
/// A path that proves unsound is forgotten, and may be followed again from another entry. This is how often, on average.
const MAX_VISITS: u64 = 32;

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Next,
    /// As `Next`, and it takes this address. One in the code is a function, such as the one that starts a thread.
    TakesAddress(u64),
    Call(Option<u64>),
    Branch(u64),
    Jump(u64),
    Return,
    /// A trap or a computed jump.
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    None,
    /// The stack grows by this many bytes.
    Grow(i32),
    /// A tracked register is stored at this offset from the stack pointer, or loaded from it.
    Save(u8, i32),
    Restore(u8, i32),
    /// `frame pointer = stack pointer + offset`, and the reverse.
    SetFrame(i32),
    FromFrame(i32),
    /// The stack pointer moves by an amount known only at run time.
    Realign,
}

struct Instruction {
    address: u64,
    flow: Flow,
    effects: [Effect; 3],
}

/// Depths are in bytes below the canonical frame address.
#[derive(Clone, Copy, PartialEq)]
struct State {
    stack: Option<i32>,
    frame: Option<i32>,
    saved: [Option<i32>; TRACKED],
}

impl State {
    /// On x86_64 the call has pushed the return address.
    fn at_entry(arch: Arch) -> Self {
        let mut saved = [None; TRACKED];
        saved[LINK] = (arch == Arch::X86_64).then_some(8);
        Self { stack: Some(saved[LINK].unwrap_or(0)), frame: None, saved }
    }

    fn after(mut self, effect: Effect) -> Self {
        let at = |base: Option<i32>, offset: i32| base?.checked_sub(offset);
        match effect {
            Effect::None => {}
            Effect::Grow(bytes) => self.stack = self.stack.and_then(|depth| depth.checked_add(bytes)),
            // Only the first store holds the caller's value.
            Effect::Save(register, offset) => {
                let saved = &mut self.saved[usize::from(register)];
                *saved = saved.or(at(self.stack, offset));
            }
            Effect::Restore(register, offset) => {
                self.saved[usize::from(register)].take_if(|depth| Some(*depth) == at(self.stack, offset));
            }
            Effect::SetFrame(offset) => self.frame = at(self.stack, offset),
            Effect::FromFrame(offset) => self.stack = at(self.frame, offset),
            Effect::Realign => self.stack = None,
        }
        self
    }

    fn rule(self, entry: Self) -> Option<Rule> {
        let (base, depth) = match self.stack {
            // Only a new thread pops what it did not push: `clone` leaves its argument there.
            Some(depth) if Some(depth) < entry.stack => return Some(Rule::end(Base::Root)),
            Some(depth) => (Base::Stack, depth),
            None => (Base::Frame, self.frame?),
        };
        compose(
            base,
            depth.into(),
            0,
            self.saved.map(|depth| depth.map_or(Place::Unchanged, |depth| Place::At(-i64::from(depth)))),
        )
    }
}

fn decode(arch: Arch, code: &[u8], start: u64) -> Vec<Instruction> {
    match arch {
        Arch::X86_64 => x86_64::decode(code, start),
        Arch::Aarch64 => aarch64::decode(code, start),
    }
}

/// How far the frame pointer is above the stack pointer at `address`, in the function `code` that is at `start`.
pub(crate) fn frame_pointer_offset(arch: Arch, code: &[u8], start: u64, address: u64) -> Option<i32> {
    let instructions = decode(arch, code, start);
    let marks = follow(&instructions, std::iter::once(start), State::at_entry(arch));
    let offset = |index: usize| marks[index].and_then(|(_, state)| state.stack?.checked_sub(state.frame?));
    let index = instructions.partition_point(|instruction| instruction.address <= address).checked_sub(1)?;
    if marks[index].is_some() {
        return offset(index);
    }
    // The cases of a `switch` are reached by a computed jump, and have the frame that it has.
    let mut at_jumps = (0..marks.len()).filter(|&index| instructions[index].flow == Flow::End).filter_map(offset);
    let first = at_jumps.next()?;
    at_jumps.all(|other| other == first).then_some(first)
}

/// `code` is at `start`. `entries` are the functions that symbols name or data points to.
pub(crate) fn add_rules(
    arch: Arch,
    code: &[u8],
    start: u64,
    entries: impl Iterator<Item = u64>,
    table: &mut TableBuilder,
) {
    let instructions = decode(arch, code, start);
    let entry = State::at_entry(arch);
    let marks = follow(&instructions, entries, entry);

    let address =
        |index: usize| instructions.get(index).map_or(start + code.len() as u64, |instruction| instruction.address);
    let mut first = 0;
    for run in marks.chunk_by(|a, b| a.map(|(owner, _)| owner) == b.map(|(owner, _)| owner)) {
        let states = (first..).zip(run.iter().flatten());
        let mut rules: Vec<_> = states
            .map(|(index, (_, state))| (address(index), state.rule(entry).unwrap_or(Rule::end(Base::Missing))))
            .collect();
        rules.dedup_by_key(|&mut (_, rule)| rule);
        if !rules.is_empty() {
            table.add_function(address(first)..address(first + run.len()), &rules);
        }
        first += run.len();
    }
}

/// For each instruction that is reached, the entry that it belongs to and the state before it.
fn follow(
    instructions: &[Instruction],
    entries: impl Iterator<Item = u64>,
    entry: State,
) -> Vec<Option<(usize, State)>> {
    let index = |address: u64| instructions.binary_search_by_key(&address, |instruction| instruction.address).ok();
    let called = instructions.iter().filter_map(|instruction| match instruction.flow {
        Flow::Call(target) => target,
        Flow::TakesAddress(address) => Some(address),
        _ => None,
    });
    let entries: BTreeSet<usize> = entries.chain(called).filter_map(index).collect();
    let mut marks = vec![None; instructions.len()];
    let visits = ReadBudget::new(MAX_VISITS * instructions.len() as u64);

    for &owner in &entries {
        // What follows a call may be another block or another function, if the call never returns.
        // So it waits until all that branches reach is marked.
        let mut seeds = std::collections::BTreeMap::from([(owner, entry)]);
        while let Some(seed) = seeds.pop_first() {
            let (mut pending, mut marked, mut continuations, mut sound) = (vec![seed], Vec::new(), Vec::new(), true);
            while let Some((at, before)) = pending.pop() {
                if marks.get(at).is_none_or(Option::is_some) || (at != owner && entries.contains(&at)) {
                    continue;
                }
                if visits.spend(1).is_none() {
                    sound = false;
                    break;
                }
                marks[at] = Some((owner, before));
                marked.push(at);
                let after = instructions[at].effects.into_iter().fold(before, State::after);
                match instructions[at].flow {
                    Flow::Next | Flow::TakesAddress(_) => pending.push((at + 1, after)),
                    Flow::Call(_) => continuations.push((at + 1, after)),
                    Flow::Branch(target) => {
                        pending.extend([Some(at + 1), index(target)].into_iter().flatten().map(|next| (next, after)))
                    }
                    Flow::Jump(target) => pending.extend(index(target).map(|next| (next, after))),
                    Flow::Return => sound &= before.stack == entry.stack,
                    Flow::End => {}
                }
            }
            if sound {
                seeds.extend(continuations);
            } else {
                marked.into_iter().for_each(|at| marks[at] = None);
            }
        }
    }
    marks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frame_pointer_is_found_from_the_stack_pointer_unless_the_frame_has_a_variable_size() {
        // push rbp; mov rbp, rsp; push rbx; sub rsp, 40; then `middle`; syscall; leave; ret
        let at_syscall = |middle: &[u8]| {
            let code = [&[0x55, 0x48, 0x89, 0xe5, 0x53, 0x48, 0x83, 0xec, 40], middle, &[0x0f, 5, 0xc9, 0xc3]].concat();
            frame_pointer_offset(Arch::X86_64, &code, 100, 109 + middle.len() as u64)
        };
        // nop, push rax, jmp rax, and sub rsp, rax
        let middles: [&[u8]; 4] = [&[0x90], &[0x50], &[0xff, 0xe0], &[0x48, 0x29, 0xc4]];
        assert_eq!(middles.map(at_syscall), [Some(48), Some(56), Some(48), None]);
    }

    #[test]
    fn entries_that_share_a_long_unsound_path_are_given_up() {
        // A `ret`; entries that each jump to 100 `nop`s, a `push` and a `ret`; and another `ret`.
        let reached = |entries: u32| {
            let jumps = (0..entries).rev().flat_map(|later| [&[0xe9][..], &(5 * later).to_le_bytes()].concat());
            let code = [vec![0xc3], jumps.collect(), vec![0x90; 100], vec![0x50, 0xc3, 0xc3]].concat();
            let starts = (0..entries.into()).map(|index: u64| 1 + 5 * index).chain([0, code.len() as u64 - 1]);
            follow(&x86_64::decode(&code, 0), starts, State::at_entry(Arch::X86_64)).iter().flatten().count()
        };
        assert_eq!([2, 100].map(reached), [2, 1]);
    }
}
