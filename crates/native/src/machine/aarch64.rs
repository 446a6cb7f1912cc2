//! Classifies aarch64 instructions for the analyses that follow machine code.
//!
//! `yaxpeax-arm` does the decoding. This module reduces its several hundred opcodes to the few that change control
//! flow, move a stack pointer, build a constant, or load or store at a known place. Every other word, including one
//! that is not an instruction, is [`Operation::Other`].
//!
//! General registers are given by number. Number 31 is `sp` where a field says so, and otherwise the zero register.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Instruction, Opcode, Operand, SIMDSizeCode, ShiftStyle, SizeCode};

/// The length of every instruction.
pub(crate) const INSTRUCTION_BYTES: usize = 4;

const STACK_POINTER: u16 = 31;
const ZERO_REGISTER: u16 = 31;
/// The bits of an address that `adrp` clears.
const PAGE_OFFSET_MASK: u64 = 0xfff;

/// A load or store of one or two registers, at a constant offset from a base register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The register that holds the address. 31 is `sp`.
    pub base: u8,
    /// The general registers that are loaded or stored, in order of address. A vector register is `None`.
    pub registers: [Option<u8>; 2],
    pub store: bool,
    /// How many bytes are moved for each register.
    pub bytes: u8,
    /// The first byte's distance from the value that the base had before the instruction.
    pub offset: i64,
    /// What the instruction adds to the base. Only the pre-indexed and post-indexed forms add anything.
    pub writeback: i64,
}

/// What one instruction does. Addresses are absolute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Nop,
    /// `bl`, with its target.
    Call(u64),
    /// `blr`, with the register that holds its target.
    CallTo(u8),
    /// `b`, with its target.
    Jump(u64),
    /// `br`, with the register that holds its target.
    JumpTo(u8),
    /// A conditional branch, with its target: `b.cond`, `cbz`, `cbnz`, `tbz` or `tbnz`.
    Branch(u64),
    Return,
    /// `udf` or `brk`.
    Trap,
    /// A 64-bit `add` or `sub` of an immediate. Register 31 is `sp`, so this includes `mov` to or from `sp`.
    Add {
        to: u8,
        from: u8,
        amount: i64,
    },
    /// Sets `sp` to a value that is only known at run time: `add` or `sub` of a register, or `and` with a mask.
    AdjustStack,
    /// `cmp`, with its immediate, or with `None` if it compares two registers.
    Compare(Option<u64>),
    /// A 64-bit `mov` between general registers.
    Move {
        to: u8,
        from: u8,
    },
    /// `movz`. The value is already shifted.
    Constant {
        register: u8,
        value: u64,
    },
    /// `movk`, which puts the 16 bits of `value` at bit `shift` and keeps the rest of the register.
    Insert {
        register: u8,
        value: u64,
        shift: u32,
    },
    /// `adr`
    Address {
        register: u8,
        value: u64,
    },
    /// `adrp`
    Page {
        register: u8,
        value: u64,
    },
    /// `ldr x, label`
    LoadLiteral {
        register: u8,
        address: u64,
    },
    /// `ldr x, [base, index, lsl #3]`, which is how a jump table is read.
    LoadIndexed {
        base: u8,
        index: u8,
    },
    Transfer(Transfer),
    Other,
}

/// Classifies the instruction `word`, which is at `address`.
pub fn decode_one(word: u32, address: u64) -> Operation {
    match InstDecoder::default().decode(&mut U8Reader::new(&word.to_le_bytes())) {
        // `udf` has an upper half of zeros. yaxpeax does not check all of it, and so takes some data for `udf`.
        Ok(Instruction { opcode: Opcode::UDF, .. }) if word >> 16 != 0 => Operation::Other,
        Ok(instruction) => classify(&instruction, address),
        // yaxpeax refuses SVE and SME, which glibc has. Neither has a branch.
        Err(_) => Operation::Other,
    }
}

/// Classifies each instruction of `code`, which is at `start`, and gives it with its address.
pub(crate) fn decode_all(code: &[u8], start: u64) -> impl Iterator<Item = (u64, Operation)> {
    let addresses = (start..).step_by(INSTRUCTION_BYTES);
    addresses.zip(code.as_chunks().0).map(|(address, &word)| (address, decode_one(u32::from_le_bytes(word), address)))
}

/// yaxpeax reports the underlying instruction and never an alias: `cmp` is `subs`, and `mov` is `orr` or `add`.
fn classify(instruction: &Instruction, address: u64) -> Operation {
    use Opcode::*;
    use Operand::{ControlReg, ImmShift, Immediate, PCOffset, RegRegOffset, RegShift, Register, RegisterOrSP};
    use SizeCode::X;

    let relative = |offset: i64| address.wrapping_add_signed(offset);
    match (instruction.opcode, instruction.operands) {
        (HINT, [ControlReg(0), Immediate(0), ..]) => Operation::Nop,
        (UDF | BRK, _) => Operation::Trap,
        (BL, [PCOffset(offset), ..]) => Operation::Call(relative(offset)),
        (B, [PCOffset(offset), ..]) => Operation::Jump(relative(offset)),
        (Bcc(_) | BCcc(_), [PCOffset(offset), ..])
        | (CBZ | CBNZ, [_, PCOffset(offset), ..])
        | (TBZ | TBNZ, [_, _, PCOffset(offset), _]) => Operation::Branch(relative(offset)),
        (BLR, [Register(_, target), ..]) => Operation::CallTo(target as u8),
        (BR, [Register(_, target), ..]) => Operation::JumpTo(target as u8),
        (RET | RETAA | RETAB | RETAASPPCR | RETABSPPCR, _) => Operation::Return,

        (ADD | SUB, [RegisterOrSP(X, to), RegisterOrSP(X, from), operand, _]) => match immediate(operand) {
            Some(value) => {
                let amount = if instruction.opcode == SUB { -(value as i64) } else { value as i64 };
                Operation::Add { to: to as u8, from: from as u8, amount }
            }
            None if to == STACK_POINTER => Operation::AdjustStack,
            None => Operation::Other,
        },
        (AND, [RegisterOrSP(X, STACK_POINTER), ..]) => Operation::AdjustStack,
        (SUBS, [Register(_, ZERO_REGISTER), Register(..), ..]) => Operation::Compare(None),
        (SUBS, [Register(_, ZERO_REGISTER), _, operand, _]) => {
            immediate(operand).map_or(Operation::Other, |value| Operation::Compare(Some(value)))
        }
        (ORR, [Register(X, to), Register(X, ZERO_REGISTER), RegShift(ShiftStyle::LSL, 0, X, from), _]) => {
            Operation::Move { to: to as u8, from: from as u8 }
        }

        (MOVZ, [Register(_, register), ImmShift(value, shift), ..]) => {
            Operation::Constant { register: register as u8, value: u64::from(value) << shift }
        }
        (MOVK, [Register(_, register), ImmShift(value, shift), ..]) => {
            Operation::Insert { register: register as u8, value: value.into(), shift: shift.into() }
        }
        (ADR, [Register(_, register), PCOffset(offset), ..]) => {
            Operation::Address { register: register as u8, value: relative(offset) }
        }
        (ADRP, [Register(_, register), PCOffset(offset), ..]) => {
            Operation::Page { register: register as u8, value: relative(offset) & !PAGE_OFFSET_MASK }
        }

        (LDR, [Register(X, register), PCOffset(offset), ..]) => {
            Operation::LoadLiteral { register: register as u8, address: relative(offset) }
        }
        (LDR, [Register(X, _), RegRegOffset(base, index, X, ShiftStyle::LSL, 3), ..]) => {
            Operation::LoadIndexed { base: base as u8, index: index as u8 }
        }
        _ => transfer(instruction).map_or(Operation::Other, Operation::Transfer),
    }
}

fn immediate(operand: Operand) -> Option<u64> {
    match operand {
        Operand::Immediate(value) => Some(value.into()),
        Operand::ImmShift(value, shift) => Some(u64::from(value) << shift),
        _ => None,
    }
}

/// Recognizes plain loads and stores. Atomic, exclusive and ordered ones, and prefetches, are `None`.
fn transfer(instruction: &Instruction) -> Option<Transfer> {
    use Opcode::*;

    let [first, second, third, _] = instruction.operands;
    let (store, bytes) = match instruction.opcode {
        STR | STUR | STTR | STP | STNP => (true, register_bytes(first)?),
        STRH | STURH | STTRH => (true, 2),
        STRB | STURB | STTRB => (true, 1),
        LDR | LDUR | LDTR | LDP | LDNP => (false, register_bytes(first)?),
        LDRSW | LDURSW | LDTRSW | LDPSW => (false, 4),
        LDRH | LDURH | LDTRH | LDRSH | LDURSH | LDTRSH => (false, 2),
        LDRB | LDURB | LDTRB | LDRSB | LDURSB | LDTRSB => (false, 1),
        _ => return None,
    };
    let memory = if third == Operand::Nothing { second } else { third };
    let (base, offset, writeback) = match memory {
        Operand::RegPreIndex(base, offset, writes_back) => (base, offset, if writes_back { offset } else { 0 }),
        Operand::RegPostIndex(base, amount) => (base, 0, amount),
        _ => return None,
    };
    let registers = [general_register(first), general_register(second)];
    Some(Transfer { base: base as u8, registers, store, bytes, offset: offset.into(), writeback: writeback.into() })
}

fn general_register(operand: Operand) -> Option<u8> {
    match operand {
        Operand::Register(_, number) => Some(number as u8),
        _ => None,
    }
}

fn register_bytes(operand: Operand) -> Option<u8> {
    match operand {
        Operand::SIMDRegister(SIMDSizeCode::B, _) => Some(1),
        Operand::SIMDRegister(SIMDSizeCode::H, _) => Some(2),
        Operand::SIMDRegister(SIMDSizeCode::S, _) | Operand::Register(SizeCode::W, _) => Some(4),
        Operand::SIMDRegister(SIMDSizeCode::D, _) | Operand::Register(SizeCode::X, _) => Some(8),
        Operand::SIMDRegister(SIMDSizeCode::Q, _) => Some(16),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::Operation::*;
    use super::{Operation, decode_one};

    /// Where each instruction is taken to be.
    const AT: u64 = 0x1000_3450;

    fn check(table: &[(u32, Operation)]) {
        for &(word, expected) in table {
            assert_eq!(decode_one(word, AT), expected, "{word:#010x}");
        }
    }

    fn load(base: u8, registers: [Option<u8>; 2], bytes: u8, offset: i64, writeback: i64) -> Operation {
        Transfer(super::Transfer { base, registers, store: false, bytes, offset, writeback })
    }

    fn store(base: u8, registers: [Option<u8>; 2], bytes: u8, offset: i64, writeback: i64) -> Operation {
        Transfer(super::Transfer { base, registers, store: true, bytes, offset, writeback })
    }

    #[test]
    fn control_flow() {
        check(&[
            (0xd503_201f, Nop),                   // nop
            (0x9400_0010, Call(AT + 0x40)),       // bl .+0x40
            (0x9600_0000, Call(AT - 0x800_0000)), // bl .-0x8000000
            (0xd63f_0100, CallTo(8)),             // blr x8
            (0x17ff_ffff, Jump(AT - 4)),          // b .-4
            (0xd61f_01c0, JumpTo(14)),            // br x14
            (0x5400_0041, Branch(AT + 8)),        // b.ne .+8
            (0xb400_0080, Branch(AT + 16)),       // cbz x0, .+16
            (0x35ff_ff81, Branch(AT - 16)),       // cbnz w1, .-16
            (0x3608_0100, Branch(AT + 32)),       // tbz w0, #1, .+32
            (0xb7ff_ff02, Branch(AT - 32)),       // tbnz x2, #63, .-32
            (0xd65f_03c0, Return),                // ret
            (0xd65f_0bff, Return),                // retaa
            (0x0000_beef, Trap),                  // udf #0xbeef
            (0xd420_7d00, Trap),                  // brk #0x3e8
        ]);
    }

    #[test]
    fn arithmetic_and_constants() {
        check(&[
            (0xd100_c3ff, Add { to: 31, from: 31, amount: -48 }), // sub sp, sp, #48
            (0x9140_0694, Add { to: 20, from: 20, amount: 4096 }), // add x20, x20, #1, lsl #12
            (0x9100_03fd, Add { to: 29, from: 31, amount: 0 }),   // mov x29, sp
            (0xcb2c_63ff, AdjustStack),                           // sub sp, sp, x12
            (0x927a_e53f, AdjustStack),                           // and sp, x9, #-64
            (0x7100_1c1f, Compare(Some(7))),                      // cmp w0, #7
            (0xf140_081f, Compare(Some(8192))),                   // cmp x0, #2, lsl #12
            (0xeb02_003f, Compare(None)),                         // cmp x1, x2
            (0xaa1e_03f9, Move { to: 25, from: 30 }),             // mov x25, x30
            (0xd2a2_468e, Constant { register: 14, value: 0x1234_0000 }), // mov x14, #0x12340000
            (0xf2df_ffee, Insert { register: 14, value: 0xffff, shift: 32 }), // movk x14, #0xffff, lsl #32
            (0x30ff_ffe3, Address { register: 3, value: AT - 3 }), // adr x3, .-3
            (0xd0ff_ffe0, Page { register: 0, value: 0x1000_1000 }), // adrp x0, #-8192
        ]);
    }

    #[test]
    fn loads_and_stores() {
        check(&[
            (0x5800_004e, LoadLiteral { register: 14, address: AT + 8 }), // ldr x14, .+8
            (0xf878_7928, LoadIndexed { base: 9, index: 24 }),            // ldr x8, [x9, x24, lsl #3]
            (0xa9be_7bfd, store(31, [Some(29), Some(30)], 8, -32, -32)),  // stp x29, x30, [sp, #-32]!
            (0xa8c2_7bfd, load(31, [Some(29), Some(30)], 8, 0, 32)),      // ldp x29, x30, [sp], #32
            (0xa905_52b7, store(21, [Some(23), Some(20)], 8, 80, 0)),     // stp x23, x20, [x21, #80]
            (0xadbe_07e0, store(31, [None, None], 16, -64, -64)),         // stp q0, q1, [sp, #-64]!
            (0x6941_0440, load(2, [Some(0), Some(1)], 4, 8, 0)),          // ldpsw x0, x1, [x2, #8]
            (0xf81f_8e9e, store(20, [Some(30), None], 8, -8, -8)),        // str x30, [x20, #-8]!
            (0xfc41_07e8, load(31, [None, None], 8, 0, 16)),              // ldr d8, [sp], #16
            (0xb85f_e001, load(0, [Some(1), None], 4, -2, 0)),            // ldur w1, [x0, #-2]
            (0x7980_0c01, load(0, [Some(1), None], 2, 6, 0)),             // ldrsh x1, [x0, #6]
            (0x3900_52bf, store(21, [Some(31), None], 1, 20, 0)),         // strb wzr, [x21, #20]
        ]);
    }

    #[test]
    fn near_misses_are_other() {
        check(&[
            (0xd503_233f, Other), // paciasp
            (0xd503_245f, Other), // bti c
            (0xd400_0001, Other), // svc #0
            (0x1100_0400, Other), // add w0, w0, #1
            (0x8b02_0020, Other), // add x0, x1, x2
            (0x8b02_003f, Other), // add xzr, x1, x2
            (0xf100_0400, Other), // subs x0, x0, #1
            (0xeb21_401f, Other), // cmp x0, w1, uxtw
            (0x2a01_03e0, Other), // mov w0, w1
            (0x9280_0000, Other), // mov x0, #-1
            (0x1800_0040, Other), // ldr w0, .+8
            (0xf862_6820, Other), // ldr x0, [x1, x2]
            (0xc8df_fc20, Other), // ldar x0, [x1]
            (0xf980_23e0, Other), // prfm pldl1keep, [sp, #64]
            (0xa400_a020, Other), // ld1b {z0.b}, p0/z, [x1]
            (0x2000_0000, Other), // data, which yaxpeax takes for udf
            (0xffff_ffff, Other), // data
        ]);
    }
}
