//! What the aarch64 JIT's instructions do to the Erlang stack.

use super::{Access, Effect, Flow, Instruction};
use beamsight_native::machine::aarch64::{Operation, Transfer, decode_one};
use beamsight_process::Memory;
use beamsight_unwinder::beam::Pattern;
use beamsight_unwinder::beam::record::role;

const FOURTH_ARGUMENT: u8 = 3;
const SCRATCH: u8 = 14;
const STACK: u8 = 20;
const PROCESS: u8 = 21;
const HEAP_TOP: u8 = 23;
const CODE_INDEX: u8 = 24;
const LINK: u8 = 30;

/// Four to make an address, and the branch.
const MAX_VENEER_INSTRUCTIONS: u64 = 5;

pub(super) fn patterns(stop: u32) -> ([Pattern; 2], [Pattern; 2]) {
    let [stack, process, heap_top] = [STACK, PROCESS, HEAP_TOP].map(u32::from);
    // stp x23, x20, [x21, #stop - 8] and str x20, [x21, #stop]
    let pair = 0xa900_0000 | (stop / 8).saturating_sub(1) << 15 | stack << 10 | process << 5 | heap_top;
    let single = 0xf900_0000 | (stop / 8) << 10 | process << 5 | stack;
    let exactly = |bits| Pattern { bits, mask: u32::MAX };
    let load = 1 << 22;
    // br, blr or ret. A reload that comes after one of these, or after a store, belongs to another call.
    let leaves = Pattern { bits: 0xd61f_0000, mask: 0xff9f_fc1f };
    ([exactly(pair | load), exactly(single | load)], [exactly(pair), leaves])
}

/// A veneer is `b target`, or puts its target in x14 and branches to that. It may lead to
/// another, and `address` may be in the middle of it.
pub(super) fn veneer_target(code: &dyn Memory, address: u64) -> Option<u64> {
    std::iter::successors(one_veneer(code, address), |&next| one_veneer(code, next)).take(3).last()
}

fn one_veneer(code: &dyn Memory, address: u64) -> Option<u64> {
    let at = |address| Some(decode_one(code.number(address, 0, 4)? as u32, address));
    if let Operation::Jump(target) = at(address)? {
        return Some(target);
    }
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

/// What the last few instructions built up.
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

    fn effect(&mut self, operation: Operation, code: &dyn Memory) -> Effect {
        self.table = match operation {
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
            (Operation::Move { to: 25, from: LINK }, _) => Effect::MoveLink(role::SPARE_A),
            (Operation::Move { to: 26, from: LINK }, _) => Effect::MoveLink(role::SPARE_B),
            (Operation::Move { to: PROCESS, from: 0 }, _) => Effect::SetProcess,
            (Operation::Transfer(transfer), _) => transfer_effect(transfer),
            _ => Effect::None,
        }
    }
}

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
