//! Finds a field by following the function that returns it.
//!
//! The collector's structure is private, and differs between builds. Its accessors are a chain of
//! loads from a global, with at most some tests for null, which a running VM passes.

use beamsight_native::machine::aarch64::{Operation, decode_one};
use beamsight_offsets::Arch;
use beamsight_process::Memory;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};
use std::collections::HashMap;

const MAX_INSTRUCTIONS: usize = 64;

/// The address of the last thing that the function at `start` loads.
pub fn last_load(arch: Arch, start: u64, memory: &dyn Memory) -> Option<u64> {
    let mut machine = Machine { memory, registers: HashMap::new(), loaded: None, returns: Vec::new() };
    let mut pc = start;
    for _ in 0..MAX_INSTRUCTIONS {
        let next = if arch == Arch::X86_64 { machine.step_x86_64(pc)? } else { machine.step_aarch64(pc)? };
        let Some(next) = next.or_else(|| machine.returns.pop()) else { return machine.loaded };
        pc = next;
    }
    None
}

struct Machine<'a> {
    memory: &'a dyn Memory,
    /// Those whose values are known.
    registers: HashMap<usize, u64>,
    loaded: Option<u64>,
    returns: Vec<u64>,
}

impl Machine<'_> {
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
        self.loaded = Some(address?);
        self.memory.word(address?, 0)
    }

    /// The address of the next instruction, or `Some(None)` at a return.
    fn step_x86_64(&mut self, pc: u64) -> Option<Option<u64>> {
        let instruction = Decoder::with_ip(64, &self.memory.bytes(pc, 15)?, pc, DecoderOptions::NONE).decode();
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
            FlowControl::Return => return Some(None),
            FlowControl::UnconditionalBranch | FlowControl::Call => instruction.near_branch_target(),
            FlowControl::IndirectBranch | FlowControl::IndirectCall => source?,
            // The test was for null, and this is the way past it.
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
            Mnemonic::Call => self.returns.push(instruction.next_ip()),
            _ => {}
        }
        Some(Some(target))
    }

    fn step_aarch64(&mut self, pc: u64) -> Option<Option<u64>> {
        let word = self.memory.number(pc, 0, 4)? as u32;
        match decode_one(word, pc) {
            Operation::Return => return Some(None),
            Operation::Trap => return None,
            Operation::Jump(target) => return Some(Some(target)),
            Operation::JumpTo(register) => return self.get(register.into()).map(Some),
            // cbnz
            Operation::Branch(target) if word >> 24 & 0x7f == 0x35 => return Some(Some(target)),
            Operation::Call(target) => {
                self.returns.push(pc + 4);
                return Some(Some(target));
            }
            Operation::Page { register, value } | Operation::Address { register, value } => {
                self.set(register.into(), Some(value))
            }
            Operation::Add { to, from, amount } => {
                self.set(to.into(), self.get(from.into()).map(|it| it.wrapping_add_signed(amount)))
            }
            Operation::Move { to, from } => self.set(to.into(), self.get(from.into())),
            Operation::Transfer(load) if !load.store => {
                let value = self.load(self.get(load.base.into()).map(|base| base.wrapping_add_signed(load.offset)));
                load.registers[0].inspect(|&register| self.set(register.into(), value));
            }
            _ => {}
        }
        Some(Some(pc + 4))
    }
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
