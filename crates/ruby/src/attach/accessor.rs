//! Finds the address of a field by emulating the function that returns the field.
//!
//! The collector's structure is private, and differs between builds, so no table has its offsets. But Ruby exports
//! accessors for the two fields that we need. Each is a chain of loads that starts at a global. Its only branches are
//! tests for null, and in a running VM no pointer on the chain is null.

use beamsight_native::machine::aarch64::{Operation, decode_one};
use beamsight_offsets::Arch;
use beamsight_process::Memory;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};
use std::collections::HashMap;

/// A function that runs more instructions than this is no simple accessor.
const MAX_INSTRUCTIONS: usize = 64;
const MAX_X86_64_INSTRUCTION_BYTES: usize = 15;

/// Emulates the function at `start` until it returns, and gives the address that its last load read from.
pub fn last_load(arch: Arch, start: u64, memory: &dyn Memory) -> Option<u64> {
    let mut emulator = Emulator { memory, registers: HashMap::new(), last_load: None, return_addresses: Vec::new() };
    let mut pc = start;
    for _ in 0..MAX_INSTRUCTIONS {
        let next = match arch {
            Arch::X86_64 => emulator.step_x86_64(pc)?,
            Arch::Aarch64 => emulator.step_aarch64(pc)?,
        };
        pc = match next {
            Next::At(address) => address,
            Next::Return => match emulator.return_addresses.pop() {
                Some(address) => address,
                None => return emulator.last_load,
            },
        };
    }
    None
}

/// Where execution goes on after an instruction.
enum Next {
    At(u64),
    Return,
}

/// Knows just enough instructions for an accessor. It reads the target's memory, and ignores stores.
struct Emulator<'a> {
    memory: &'a dyn Memory,
    /// The registers whose values are known, by their numbers.
    registers: HashMap<usize, u64>,
    /// The address that the latest load read from.
    last_load: Option<u64>,
    return_addresses: Vec<u64>,
}

impl Emulator<'_> {
    fn set(&mut self, register: usize, value: Option<u64>) {
        match value {
            Some(value) => self.registers.insert(register, value),
            None => self.registers.remove(&register),
        };
    }

    fn get(&self, register: usize) -> Option<u64> {
        self.registers.get(&register).copied()
    }

    fn load(&mut self, address: Option<u64>) -> Option<u64> {
        self.last_load = Some(address?);
        self.memory.word(address?, 0)
    }

    /// Runs the instruction at `pc`. `None` if it cannot be read or followed.
    fn step_x86_64(&mut self, pc: u64) -> Option<Next> {
        let bytes = self.memory.bytes(pc, MAX_X86_64_INSTRUCTION_BYTES)?;
        let instruction = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE).decode();
        let number = |register: Register| register.full_register() as usize;
        let has_memory =
            instruction.op_kinds().any(|kind| kind == OpKind::Memory) && instruction.memory_index() == Register::None;
        let base =
            if instruction.is_ip_rel_memory_operand() { Some(0) } else { self.get(number(instruction.memory_base())) };
        let address = base.filter(|_| has_memory).map(|base| base.wrapping_add(instruction.memory_displacement64()));
        let source = match instruction.mnemonic() {
            Mnemonic::Lea => address,
            Mnemonic::Nop => None,
            _ if has_memory => self.load(address),
            _ => self.get(number(instruction.op_register(instruction.op_count().saturating_sub(1)))),
        };
        let target = match instruction.flow_control() {
            FlowControl::Return => return Some(Next::Return),
            FlowControl::UnconditionalBranch | FlowControl::Call => instruction.near_branch_target(),
            FlowControl::IndirectBranch | FlowControl::IndirectCall => source?,
            // The test was for null, and the pointer is not null. So `jne` is taken, and other branches are not.
            FlowControl::ConditionalBranch if instruction.mnemonic() == Mnemonic::Jne => {
                instruction.near_branch_target()
            }
            FlowControl::Next | FlowControl::ConditionalBranch => instruction.next_ip(),
            _ => return None,
        };
        match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Lea if instruction.op0_kind() == OpKind::Register => {
                self.set(number(instruction.op0_register()), source)
            }
            Mnemonic::Call => self.return_addresses.push(instruction.next_ip()),
            _ => {}
        }
        Some(Next::At(target))
    }

    fn step_aarch64(&mut self, pc: u64) -> Option<Next> {
        let word = self.memory.number(pc, 0, 4)? as u32;
        match decode_one(word, pc) {
            Operation::Return => return Some(Next::Return),
            Operation::Trap => return None,
            Operation::Jump(target) => return Some(Next::At(target)),
            Operation::JumpTo(register) => return self.get(register.into()).map(Next::At),
            // As on x86_64, only the branch for "not null" is taken.
            Operation::Branch(target) if is_cbnz(word) => return Some(Next::At(target)),
            Operation::Call(target) => {
                self.return_addresses.push(pc + 4);
                return Some(Next::At(target));
            }
            Operation::Page { register, value } | Operation::Address { register, value } => {
                self.set(register.into(), Some(value))
            }
            Operation::Add { to, from, amount } => {
                self.set(to.into(), self.get(from.into()).map(|value| value.wrapping_add_signed(amount)))
            }
            Operation::Move { to, from } => self.set(to.into(), self.get(from.into())),
            Operation::Transfer(load) if !load.store => {
                let value = self.load(self.get(load.base.into()).map(|base| base.wrapping_add_signed(load.offset)));
                if let Some(register) = load.registers[0] {
                    self.set(register.into(), value);
                }
            }
            _ => {}
        }
        Some(Next::At(pc + 4))
    }
}

/// Whether an aarch64 instruction is `cbnz`, of either width.
fn is_cbnz(instruction: u32) -> bool {
    instruction >> 24 & 0x7f == 0x35
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Image;

    /// The code is at 0x1000. The global at 0x2000 points to a VM at 0x2100, whose word at 0x20 points to 0x2200.
    fn follow(arch: Arch, code: &[u8]) -> Option<u64> {
        let mut image = Image { start: 0x1000, bytes: vec![0; 0x1400] };
        image.bytes[..code.len()].copy_from_slice(code);
        image.bytes[0x1000..][..2].copy_from_slice(&[0x00, 0x21]);
        image.bytes[0x1120..][..2].copy_from_slice(&[0x00, 0x22]);
        last_load(arch, 0x1000, &image)
    }

    #[test]
    fn an_x86_64_accessor_is_followed_past_its_test_and_into_its_callee() {
        let code = [
            &[0x48, 0x8b, 0x05, 0xf9, 0x0f, 0, 0][..], // mov rax, [0x2000]
            &[0x48, 0x85, 0xc0, 0x75, 0x01, 0xc3],     // test rax, rax; jne +1; ret
            &[0x48, 0x8b, 0x78, 0x20],                 // mov rdi, [rax + 0x20]
            &[0xe8, 0x01, 0, 0, 0, 0xc3],              // call +1; ret
            &[0x0f, 0xb6, 0x47, 0x14, 0xc3],           // movzx eax, byte [rdi + 0x14]; ret
        ];
        assert_eq!(follow(Arch::X86_64, &code.concat()), Some(0x2214));
        assert_eq!(follow(Arch::X86_64, &[0xeb, 0xfe]), None);
    }

    #[test]
    fn an_aarch64_accessor_is_followed() {
        // adrp x0, 0x2000; ldr x0, [x0]; cbz x0, +16; ldr x0, [x0, #32]; ldr x0, [x0, #16]; ret
        let code = [0xb000_0000u32, 0xf940_0000, 0xb400_0080, 0xf940_1000, 0xf940_0800, 0xd65f_03c0];
        assert_eq!(follow(Arch::Aarch64, code.map(u32::to_le_bytes).as_flattened()), Some(0x2210));
    }
}
