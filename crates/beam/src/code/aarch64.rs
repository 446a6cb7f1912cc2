//! Decodes the aarch64 JIT's code into [`Instruction`]s, which say what it does to the Erlang stack.

use super::{Access, Effect, Flow, Instruction, StackPointerPatterns};
use beamsight_native::machine::aarch64::{Operation, Transfer, decode_one};
use beamsight_process::Memory;
use beamsight_unwinder::beam::Pattern;
use beamsight_unwinder::beam::record::role;

// The numbers of the registers, by what the JIT uses them for (jit/arm/beam_asm.hpp).
const RESULT: u8 = 0;
const FOURTH_ARGUMENT: u8 = 3;
const SCRATCH: u8 = 14;
const STACK: u8 = 20;
const PROCESS: u8 = 21;
const HEAP_TOP: u8 = 23;
const CODE_INDEX: u8 = 24;
/// Two callee-saved registers in which a fragment may keep its return address.
const SPARE_A: u8 = 25;
const SPARE_B: u8 = 26;
const LINK: u8 = 30;

/// Four instructions to build an address, and the branch to it.
const MAX_VENEER_INSTRUCTIONS: u64 = 5;
/// How many veneers are followed, where one leads to the next.
const MAX_CHAINED_VENEERS: usize = 3;

pub(super) fn stack_pointer_patterns(stop: u32) -> StackPointerPatterns {
    let [stack, process, heap_top] = [STACK, PROCESS, HEAP_TOP].map(u32::from);
    // stp x23, x20, [x21, #stop - 8] and str x20, [x21, #stop]
    let pair = 0xa900_0000 | (stop / 8).saturating_sub(1) << 15 | stack << 10 | process << 5 | heap_top;
    let single = 0xf900_0000 | (stop / 8) << 10 | process << 5 | stack;
    let exactly = |bits| Pattern { bits, mask: u32::MAX };
    // This bit turns either store into the matching load.
    let load = 1 << 22;
    // br, blr or ret. A reload that comes after one of these, or after a store, belongs to another call.
    let leaves = Pattern { bits: 0xd61f_0000, mask: 0xff9f_fc1f };
    StackPointerPatterns {
        in_stop: [exactly(pair | load), exactly(single | load)],
        in_register: [exactly(pair), leaves],
    }
}

/// A veneer is `b target`, or puts its target in x14 and branches to that. It may lead to
/// another veneer, and `address` may be that of any of its instructions.
pub(super) fn veneer_target(code: &dyn Memory, address: u64) -> Option<u64> {
    std::iter::successors(one_veneer(code, address), |&next| one_veneer(code, next)).take(MAX_CHAINED_VENEERS).last()
}

fn one_veneer(code: &dyn Memory, address: u64) -> Option<u64> {
    let at = |address| Some(decode_one(code.number(address, 0, 4)? as u32, address));
    if let Operation::Jump(target) = at(address)? {
        return Some(target);
    }
    // Go back to the veneer's first instruction, and then build the address as the veneer does.
    let continues =
        |address| matches!(at(address), Some(Operation::Insert { register: SCRATCH, .. } | Operation::JumpTo(SCRATCH)));
    let start =
        (0..MAX_VENEER_INSTRUCTIONS).map(|back| address.wrapping_sub(4 * back)).find(|&start| !continues(start))?;
    let mut recent = Recent::default();
    for operation in (0..MAX_VENEER_INSTRUCTIONS).map_while(|index| at(start.wrapping_add(4 * index))) {
        if operation == Operation::JumpTo(SCRATCH) {
            return recent.constant_in(SCRATCH);
        }
        recent.effect(operation, code);
        recent.constant_in(SCRATCH)?;
    }
    None
}

pub(super) fn decode(code: &dyn Memory, bytes: &[u8], start: u64) -> Vec<Instruction> {
    let mut recent = Recent::default();
    let words = (start..).step_by(4).zip(bytes.as_chunks().0);
    words
        .map(|(address, &word)| {
            let operation = decode_one(u32::from_le_bytes(word), address);
            let flow = recent.flow(operation);
            Instruction { address, length: 4, flow, effect: recent.effect(operation, code) }
        })
        .collect()
}

/// What the last few instructions built up. Loading a constant or jumping through a table takes several.
#[derive(Default)]
struct Recent {
    /// The register that the last instruction gave a constant, and that constant.
    constant: Option<(u8, u64)>,
    /// The jump table from which the last instruction loaded.
    table: Option<u64>,
    /// What the table's index was compared with.
    bound: u64,
}

impl Recent {
    fn constant_in(&self, wanted: u8) -> Option<u64> {
        self.constant.filter(|&(register, _)| register == wanted).map(|(_, value)| value)
    }

    fn flow(&self, operation: Operation) -> Flow {
        match operation {
            Operation::Nop => Flow::Padding,
            Operation::Call(target) => Flow::Call(Some(target)),
            Operation::CallTo(register) => Flow::Call(self.constant_in(register)),
            Operation::Jump(target) => Flow::Jump(Some(target)),
            Operation::JumpTo(register) => match self.table {
                Some(address) => Flow::Table { address, count: self.bound },
                None => Flow::Jump(self.constant_in(register)),
            },
            Operation::Branch(target) => Flow::Branch(target),
            Operation::Return => Flow::Return,
            Operation::Trap => Flow::Trap,
            _ => Flow::Next,
        }
    }

    /// Also takes note of `operation`, for the instructions that follow.
    fn effect(&mut self, operation: Operation, code: &dyn Memory) -> Effect {
        self.table = match operation {
            // A load by the code index is that of a remote call, which picks an address from an export entry.
            Operation::LoadIndexed { base, index } if index != CODE_INDEX => self.constant_in(base),
            _ => None,
        };
        self.bound = match operation {
            Operation::Compare(Some(bound)) => bound,
            Operation::Compare(None) => self.constant.map_or(0, |(_, bound)| bound),
            _ => self.bound,
        };
        self.constant = match operation {
            Operation::Constant { register, value } | Operation::Address { register, value } => Some((register, value)),
            Operation::LoadLiteral { register, address } => code.word(address, 0).map(|value| (register, value)),
            Operation::Insert { register, value, shift } => {
                self.constant_in(register).map(|old| (register, old & !(0xffff << shift) | value << shift))
            }
            _ => None,
        };
        match (operation, self.constant) {
            (Operation::Address { value, .. }, _) => Effect::Label(value),
            (_, Some((register, value))) => Effect::Constant { value, argument: register == FOURTH_ARGUMENT },
            (Operation::Add { to: STACK, from: STACK, amount }, _) => Effect::Push((-amount / 8) as i32),
            (Operation::Move { to: SPARE_A, from: LINK }, _) => Effect::MoveLink(role::SPARE_A),
            (Operation::Move { to: SPARE_B, from: LINK }, _) => Effect::MoveLink(role::SPARE_B),
            (Operation::Move { to: PROCESS, from: RESULT }, _) => Effect::SetProcess,
            (Operation::Transfer(transfer), _) => transfer_effect(transfer),
            _ => Effect::None,
        }
    }
}

/// The effect of a load or a store, of one register or of a pair.
fn transfer_effect(transfer: Transfer) -> Effect {
    let Transfer { base, registers, store, bytes, offset, writeback } = transfer;
    match base {
        STACK if store && registers[0] == Some(LINK) && writeback == -8 => Effect::PushLink,
        STACK if writeback != 0 => Effect::Push((-writeback / 8) as i32),
        PROCESS => {
            let index = registers.iter().position(|&register| register == Some(STACK));
            let offset = (offset + 8 * index.unwrap_or(0) as i64) as u32;
            Effect::Field(Access { offset, bytes, store, stack_pointer: index.is_some() })
        }
        _ => Effect::None,
    }
}
