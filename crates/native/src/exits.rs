//! Finds the instructions at which a call of a C function ends, so that `trace` can put a uprobe on each.
//!
//! A uretprobe would need no such search. But it works by changing a return address on the stack, which kills a program
//! that switches stacks.

use crate::machine::aarch64::{self, INSTRUCTION_BYTES, Operation};
use beamsight_offsets::Arch;
use beamsight_process::Memory;
use iced_x86::{Decoder, DecoderOptions, FlowControl};
use std::collections::BTreeSet;
use std::ops::Range;

/// How many parts of one [`Body`] are searched for exits.
const MAX_PARTS: usize = 16;
/// Only this much of each part is decoded.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// A transfer of control, with its target. A `Jump` is unconditional and a `Branch` is conditional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Return,
    Call(u64),
    Jump(u64),
    Branch(u64),
}

/// The returns and the direct calls, jumps and branches in `code`, each with the address of its instruction.
pub fn transfers(arch: Arch, memory: &dyn Memory, code: &Range<u64>) -> Vec<(u64, Transfer)> {
    let bytes = memory.bytes(code.start, (code.end - code.start).min(MAX_FUNCTION_BYTES) as usize).unwrap_or_default();
    if arch == Arch::Aarch64 {
        let transfer = |(address, operation)| match operation {
            Operation::Return => Some((address, Transfer::Return)),
            Operation::Call(target) => Some((address, Transfer::Call(target))),
            Operation::Jump(target) => Some((address, Transfer::Jump(target))),
            Operation::Branch(target) => Some((address, Transfer::Branch(target))),
            _ => None,
        };
        return aarch64::decode_all(&bytes, code.start).filter_map(transfer).collect();
    }
    // A probe in the middle of an instruction would corrupt the program. After bytes that do not decode, the starts of
    // instructions are no longer known, so decoding ends there.
    let is_valid = |instruction: &iced_x86::Instruction| !instruction.is_invalid();
    let transfer = |instruction: iced_x86::Instruction| {
        let transfer = match instruction.flow_control() {
            FlowControl::Return => Transfer::Return,
            FlowControl::Call if instruction.is_call_near() => Transfer::Call(instruction.near_branch_target()),
            FlowControl::UnconditionalBranch => Transfer::Jump(instruction.near_branch_target()),
            FlowControl::ConditionalBranch => Transfer::Branch(instruction.near_branch_target()),
            _ => return None,
        };
        Some((instruction.ip(), transfer))
    };
    Decoder::with_ip(64, &bytes, code.start, DecoderOptions::NONE)
        .into_iter()
        .take_while(is_valid)
        .filter_map(transfer)
        .collect()
}

/// The address that follows the instruction at `address`.
pub fn next_instruction(arch: Arch, memory: &dyn Memory, address: u64) -> Option<u64> {
    const LONGEST_X86_INSTRUCTION: usize = 15;
    if arch == Arch::Aarch64 {
        return Some(address + INSTRUCTION_BYTES as u64);
    }
    let bytes = memory.bytes(address, LONGEST_X86_INSTRUCTION)?;
    let instruction = Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then(|| instruction.next_ip())
}

/// The code in which a call of a function runs until it ends.
pub struct Body {
    /// The function, its cold parts and the functions that it tail-calls.
    pub parts: Vec<Range<u64>>,
    /// The address of each `ret` in those parts, and of each jump to another traced function.
    pub exits: Vec<u64>,
}

/// Follows the jumps and branches that leave `function`, to find all of its parts and exits.
///
/// `traced` has the entry addresses of all traced functions. `extent` gives the function that holds an address.
pub fn body(
    arch: Arch,
    memory: &dyn Memory,
    function: &Range<u64>,
    traced: &BTreeSet<u64>,
    extent: &dyn Fn(u64) -> Option<Range<u64>>,
) -> Body {
    let mut parts = vec![function.clone()];
    let mut exits = Vec::new();
    for index in 0..MAX_PARTS {
        let Some(part) = parts.get(index).cloned() else { break };
        for (address, transfer) in transfers(arch, memory, &part) {
            match transfer {
                Transfer::Return => exits.push(address),
                Transfer::Jump(target) if traced.contains(&target) => exits.push(address),
                Transfer::Jump(target) | Transfer::Branch(target)
                    if !parts.iter().any(|part| part.contains(&target)) =>
                {
                    parts.extend(extent(target).filter(|_| !traced.contains(&target)));
                }
                _ => {}
            }
        }
    }
    Body { parts, exits }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Image;

    #[test]
    fn exits_are_found_in_cold_parts_and_tail_callees_but_not_past_data() {
        let code = [
            &[0x74, 0x06, 0x75, 0x02, 0xeb, 0x03][..], // 0: je 8; jne 6; jmp 9
            &[0xeb, 0x04],                             // 6: jmp 12
            &[0xc3],                                   // 8: a cold part
            &[0xb0, 0xc3, 0xc3],                       // 9: mov al, 0xc3; ret
            &[0x06, 0xc3, 0xc3],                       // 12: no instruction
        ];
        let memory = Image { start: 0, bytes: code.concat() };
        let extent = |address| [0..8, 8..9, 9..12, 12..15].into_iter().find(|part| part.contains(&address));
        assert_eq!(body(Arch::X86_64, &memory, &(0..8), &[0].into(), &extent).exits, [8, 11]);
        assert_eq!(body(Arch::X86_64, &memory, &(0..8), &[0, 9].into(), &extent).exits, [4, 8]);
    }
}
