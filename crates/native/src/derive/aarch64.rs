//! Reduces compiled aarch64 code to its control flow and its effects on the stack.

use super::{Effect, Flow, Instruction};
use crate::machine::aarch64::{Operation, Transfer, decode_all};
use beamsight_unwinder::registers::DWARF_AARCH64;

/// The register numbers of the frame pointer, x29, and of `sp`.
const FRAME: u8 = 29;
const STACK: u8 = 31;

pub(super) fn decode(code: &[u8], start: u64) -> Vec<Instruction> {
    decode_all(code, start)
        .map(|(address, operation)| Instruction { address, flow: flow(operation), effects: effects(operation) })
        .collect()
}

fn flow(operation: Operation) -> Flow {
    match operation {
        Operation::Call(target) => Flow::Call(Some(target)),
        Operation::CallTo(_) => Flow::Call(None),
        Operation::Branch(target) => Flow::Branch(target),
        Operation::Jump(target) => Flow::Jump(target),
        Operation::Return => Flow::Return,
        Operation::JumpTo(_) | Operation::Trap => Flow::End,
        _ => Flow::Next,
    }
}

fn effects(operation: Operation) -> [Effect; 3] {
    let effect = match operation {
        Operation::Add { to: STACK, from: STACK, amount } => Effect::Grow(-amount as i32),
        Operation::Add { to: FRAME, from: STACK, amount } => Effect::SetFrame(amount as i32),
        Operation::Add { to: STACK, from: FRAME, amount } => Effect::FromFrame(amount as i32),
        Operation::Add { to: STACK, .. } | Operation::AdjustStack => Effect::Realign,
        Operation::Transfer(Transfer { base: STACK, registers, store, bytes, offset, writeback }) => {
            let [first, second] = [0, 1].map(|index| {
                // A register's number is also its DWARF number.
                let tracked = registers[index]
                    .and_then(|register| DWARF_AARCH64.iter().position(|&number| number == u16::from(register)));
                let effect = if store { Effect::Save } else { Effect::Restore };
                tracked
                    .filter(|_| bytes == 8)
                    .map_or(Effect::None, |register| effect(register as u8, offset as i32 + 8 * index as i32))
            });
            return [first, second, Effect::Grow(-writeback as i32)];
        }
        _ => Effect::None,
    };
    [effect, Effect::None, Effect::None]
}
