//! Unwind rules for code that has no unwind information, such as musl's, read from the code itself.
//!
//! From each known function entry, every path is followed while tracking the stack pointer and the
//! saved registers. Code that no path reaches gets no rule, and neither does a path that returns
//! with anything left on the stack.

mod aarch64;
mod x86_64;

use crate::rule::{Place, compose};
use crate::table::TableBuilder;
use beamsight_offsets::Arch;
use beamsight_process::ReadBudget;
use beamsight_unwinder::native::{Base, Rule};
use beamsight_unwinder::registers::{LINK, TRACKED};
use std::collections::{BTreeMap, BTreeSet};

/// Larger libraries take too long, and have unwind information anyway.
pub(crate) const MAX_CODE_BYTES: u64 = 4 << 20;
/// How often each instruction may be visited, on average. A path that returns with an unbalanced stack is discarded,
/// and other entries may lead to it again, so without a limit the work could be quadratic.
const MAX_VISITS: u64 = 32;

/// Where control goes after an instruction.
#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Next,
    /// As `Next`, but the instruction also computes this address. If that is in the code, it is taken for a function's
    /// entry, such as a thread's start routine.
    TakesAddress(u64),
    /// With its target, unless the call is indirect.
    Call(Option<u64>),
    Branch(u64),
    Jump(u64),
    Return,
    /// A trap or a computed jump.
    End,
}

/// What an instruction does to the stack. Registers are indices among the tracked ones, and offsets are in bytes.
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
    /// Applied in order.
    effects: [Effect; 3],
}

/// What is known of a frame at one instruction. Each number is a depth, in bytes below the canonical frame address.
#[derive(Clone, Copy, PartialEq)]
struct State {
    /// Where the stack pointer is. `None` after it has moved by an unknown amount.
    stack: Option<i32>,
    /// Where the frame pointer points, once the function has set it.
    frame: Option<i32>,
    /// Where the caller's value of each tracked register is. `None` while it is in the register.
    saved: [Option<i32>; TRACKED],
}

/// An instruction that some path reaches.
#[derive(Clone, Copy)]
struct Reached {
    /// The index of the first instruction of the function that it belongs to.
    function: usize,
    /// The state before it runs.
    state: State,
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

    /// The unwind rule for this state. `entry` is the state at a function's entry.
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
    let reached_at = follow(&instructions, std::iter::once(start), State::at_entry(arch));
    let offset =
        |index: usize| reached_at[index].and_then(|Reached { state, .. }| state.stack?.checked_sub(state.frame?));
    let index = instructions.partition_point(|instruction| instruction.address <= address).checked_sub(1)?;
    if reached_at[index].is_some() {
        return offset(index);
    }
    // No path that was followed leads here, so this is a case of a `switch`, reached by a computed jump. It has the
    // same frame as that jump, which is known if all such jumps agree.
    let mut at_jumps = (0..reached_at.len()).filter(|&index| instructions[index].flow == Flow::End).filter_map(offset);
    let first = at_jumps.next()?;
    at_jumps.all(|other| other == first).then_some(first)
}

/// Derives rules for `code`, which is at `start`, and adds them to `table`. `entries` are the addresses of the
/// functions that symbols name or data points to.
pub(crate) fn add_rules(
    arch: Arch,
    code: &[u8],
    start: u64,
    entries: impl Iterator<Item = u64>,
    table: &mut TableBuilder,
) {
    let instructions = decode(arch, code, start);
    let entry = State::at_entry(arch);
    let reached_at = follow(&instructions, entries, entry);

    let address =
        |index: usize| instructions.get(index).map_or(start + code.len() as u64, |instruction| instruction.address);
    let mut first = 0;
    for run in reached_at.chunk_by(|a, b| a.map(|it| it.function) == b.map(|it| it.function)) {
        let states = (first..).zip(run.iter().flatten());
        let mut rules: Vec<_> = states
            .map(|(index, Reached { state, .. })| {
                (address(index), state.rule(entry).unwrap_or(Rule::end(Base::Missing)))
            })
            .collect();
        rules.dedup_by_key(|&mut (_, rule)| rule);
        if !rules.is_empty() {
            table.add_function(address(first)..address(first + run.len()), &rules);
        }
        first += run.len();
    }
}

/// Follows every path from `entries`, and from the functions that the code itself calls or takes the address of. The
/// result has one item for each instruction.
fn follow(instructions: &[Instruction], entries: impl Iterator<Item = u64>, entry: State) -> Vec<Option<Reached>> {
    let index = |address: u64| instructions.binary_search_by_key(&address, |instruction| instruction.address).ok();
    let called = instructions.iter().filter_map(|instruction| match instruction.flow {
        Flow::Call(target) => target,
        Flow::TakesAddress(address) => Some(address),
        _ => None,
    });
    let entries: BTreeSet<usize> = entries.chain(called).filter_map(index).collect();
    let mut reached_at = vec![None; instructions.len()];
    let visits = ReadBudget::new(MAX_VISITS * instructions.len() as u64);

    for &function in &entries {
        // If a call never returns, the code after it is another block or another function, with another state. So that
        // code is only followed once everything that branches reach has been.
        let mut seeds = BTreeMap::from([(function, entry)]);
        while let Some(seed) = seeds.pop_first() {
            let mut pending = vec![seed];
            let mut marked = Vec::new();
            let mut after_calls = Vec::new();
            let mut is_valid = true;
            while let Some((at, before)) = pending.pop() {
                if reached_at.get(at).is_none_or(Option::is_some) || (at != function && entries.contains(&at)) {
                    continue;
                }
                if visits.spend(1).is_none() {
                    is_valid = false;
                    break;
                }
                reached_at[at] = Some(Reached { function, state: before });
                marked.push(at);
                let after = instructions[at].effects.into_iter().fold(before, State::after);
                match instructions[at].flow {
                    Flow::Next | Flow::TakesAddress(_) => pending.push((at + 1, after)),
                    Flow::Call(_) => after_calls.push((at + 1, after)),
                    Flow::Branch(target) => {
                        pending.push((at + 1, after));
                        pending.extend(index(target).map(|next| (next, after)));
                    }
                    Flow::Jump(target) => pending.extend(index(target).map(|next| (next, after))),
                    Flow::Return => is_valid &= before.stack == entry.stack,
                    Flow::End => {}
                }
            }
            if is_valid {
                seeds.extend(after_calls);
            } else {
                for at in marked {
                    reached_at[at] = None;
                }
            }
        }
    }
    reached_at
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
