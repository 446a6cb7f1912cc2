//! Decodes the x86_64 JIT's code into [`Instruction`]s, which say what it does to the Erlang stack.

use super::{Access, Effect, Flavour, Flow, Instruction, StackPointerPatterns};
use beamsight_process::Memory;
use beamsight_unwinder::beam::Pattern;
use beamsight_unwinder::beam::record::role;
use beamsight_unwinder::registers::{FRAME, SECOND_STACK};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};
use std::collections::BTreeSet;
use std::ops::Range;

type Decoded = iced_x86::Instruction;

// The registers that the JIT reserves (jit/x86/beam_asm.hpp).
/// `c_p`, the running process.
const PROCESS: Register = Register::R13;
/// Points into the scheduler's `ErtsSchedulerRegisters`, below which the C stack continues.
const SCHEDULER_REGISTERS: Register = Register::RBX;
const FOURTH_ARGUMENT: Register = Register::RCX;

/// The length of `jmp [rip + offset]`, the longer form of a veneer.
const MAX_VENEER_BYTES: usize = 6;
/// The opcodes of a veneer's two forms. The assembler may put one prefix before them.
const JUMP_OPCODES: [u8; 2] = [0xe9, 0xff];

/// Only within this many bytes of its entry does a function jump over data.
const MAX_PROLOGUE_BYTES: u64 = 64;

/// Tells the flavour from how the fragment for guard BIFs switches stacks.
pub(super) fn detect(code: &dyn Memory, fragment: &dyn Fn(&str) -> Option<Range<u64>>) -> Option<Flavour> {
    let instructions = |name| {
        let span = fragment(name)?;
        let bytes = code.bytes(span.start, usize::try_from(span.end.checked_sub(span.start)?).ok()?)?;
        Some(Decoder::new(64, &bytes, DecoderOptions::NONE).into_iter().collect::<Vec<_>>())
    };
    // This fragment calls C without saving the stack pointer in the process, unless frame pointers force it to.
    let guard = instructions("i_bif_guard_shared")?;
    let switches_to_c_stack = |i: &Decoded| i.mnemonic() == Mnemonic::Lea && i.op0_register() == Register::RSP;
    if !guard.iter().any(switches_to_c_stack) {
        return Some(Flavour::Separate);
    }
    if guard.iter().any(|i| i.mnemonic() == Mnemonic::Leave) {
        return Some(Flavour::FramePointers);
    }
    guard.iter().filter(|i| i.mnemonic() == Mnemonic::Mov && i.op1_register() == Register::RSP).find_map(|i| {
        match i.op0_register() {
            Register::RBP => Some(Flavour::Native { saved_in: FRAME }),
            Register::R12 => Some(Flavour::Native { saved_in: SECOND_STACK }),
            _ => None,
        }
    })
}

pub(super) fn stack_pointer_patterns(flavour: Flavour, stop: u32) -> StackPointerPatterns {
    // The eBPF program always tries two patterns of each kind. Where one is enough, it is given twice.
    let pattern = |bits, mask| [Pattern { bits: u32::from_le_bytes(bits), mask: u32::from_le_bytes(mask) }; 2];
    // mov any, [r13 + stop]. The JIT asserts that the offset fits a byte.
    let mut load_stop = pattern([0x49, 0x8b, 0x45, stop as u8], [0xfb, 0xff, 0xc7, 0xff]);
    let use_register = match flavour {
        Flavour::Native { saved_in: SECOND_STACK } => {
            // mov r12, any. After a BIF, OTP 24 passes `stop` through r12, which until then is stale.
            load_stop[1] = pattern([0x49, 0x89, 0xc4, 0], [0xfb, 0xff, 0xc7, 0])[0];
            // mov rsp, r12
            pattern([0x4c, 0x89, 0xe4, 0], [0xff, 0xff, 0xff, 0])
        }
        // mov rsp, [rbx + any], which comes after any load of `stop`.
        Flavour::Separate => pattern([0x48, 0x8b, 0x63, 0], [0xff, 0xff, 0xff, 0]),
        // mov rsp, rbp
        _ => pattern([0x48, 0x89, 0xec, 0], [0xff, 0xff, 0xff, 0]),
    };
    StackPointerPatterns { in_stop: load_stop, in_register: use_register }
}

pub(super) fn veneer_target(code: &dyn Memory, address: u64) -> Option<u64> {
    let mut bytes = [0; MAX_VENEER_BYTES];
    code.read(address, &mut bytes).ok()?;
    // Nearly every target is no veneer, and this is much quicker than making a decoder.
    if !bytes[..2].iter().any(|byte| JUMP_OPCODES.contains(byte)) {
        return None;
    }
    let first = Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode();
    if first.mnemonic() == Mnemonic::Jmp && !first.is_jmp_short() { target(&first, code) } else { None }
}

pub(super) fn decode(flavour: Flavour, code: &dyn Memory, bytes: &[u8], start: u64) -> Vec<Instruction> {
    let mut decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE);
    let mut result: Vec<Instruction> = Vec::with_capacity(bytes.len() / 4);
    let mut jump_targets = BTreeSet::new();
    // What the last `cmp` compared with. Before a jump through a table, that is the number of entries.
    let mut bound = 0;
    let mut decoded = Decoded::default();
    while decoder.can_decode() {
        decoder.decode_out(&mut decoded);
        while jump_targets.first().is_some_and(|&landing| landing <= decoded.ip()) {
            jump_targets.pop_first();
        }
        // A prologue or a NIF's stub jumps over data. If decoding that data has run past the jump's target, start
        // again at the target.
        if let Some(&landing) = jump_targets.first().filter(|&&landing| landing < decoded.next_ip()) {
            decoder.set_ip(landing);
            if decoder.set_position((landing - start) as usize).is_err() {
                break;
            }
            continue;
        }
        if decoded.mnemonic() == Mnemonic::Cmp {
            bound = decoded.try_immediate(1).unwrap_or(0);
        }
        let flow = match (flow(&decoded, code), result.last().map(|previous| previous.effect)) {
            // lea rax, [table]; jmp [rax + index * 8]
            (Flow::Jump(None), Some(Effect::Label(address))) if decoded.memory_index() != Register::None => {
                Flow::Table { address, count: bound }
            }
            (flow, _) => flow,
        };
        if let Flow::Jump(Some(landing)) = flow
            && decoded.is_jmp_short()
            && decoded.ip() < start + MAX_PROLOGUE_BYTES
        {
            jump_targets.insert(landing);
        }
        result.push(Instruction {
            address: decoded.ip(),
            length: decoded.len() as u8,
            flow,
            effect: effect(&decoded, flavour),
        });
    }
    result
}

/// The target of a call or a jump. A far one is loaded from a table at the end of the module.
fn target(decoded: &Decoded, code: &dyn Memory) -> Option<u64> {
    match decoded.op0_kind() {
        OpKind::NearBranch64 => Some(decoded.near_branch64()),
        OpKind::Memory if decoded.is_ip_rel_memory_operand() => code.word(decoded.ip_rel_memory_address(), 0),
        _ => None,
    }
}

fn flow(decoded: &Decoded, code: &dyn Memory) -> Flow {
    match decoded.flow_control() {
        FlowControl::Next if decoded.mnemonic() == Mnemonic::Nop => Flow::Padding,
        FlowControl::Next => Flow::Next,
        FlowControl::Call | FlowControl::IndirectCall => Flow::Call(target(decoded, code)),
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => Flow::Jump(target(decoded, code)),
        FlowControl::ConditionalBranch => Flow::Branch(decoded.near_branch64()),
        FlowControl::Return => Flow::Return,
        FlowControl::Interrupt | FlowControl::XbeginXabortXend | FlowControl::Exception => Flow::Trap,
    }
}

fn effect(decoded: &Decoded, flavour: Flavour) -> Effect {
    use Mnemonic::{Add, Inc, Lea, Leave, Mov, Pop, Push, Sub};
    if !matches!(decoded.mnemonic(), Add | Inc | Lea | Leave | Mov | Pop | Push | Sub) {
        return Effect::None;
    }
    let native = flavour.uses_native_stack();
    let stack = if native { Register::RSP } else { Register::RBP };
    let destination = decoded.op0_register();
    let origin = decoded.op1_register();
    let base = decoded.memory_base();
    let displacement = decoded.memory_displacement64() as i64;
    let immediate = decoded.try_immediate(1).ok();
    let stores = decoded.op0_kind() == OpKind::Memory;
    let at_top = base == stack && displacement == 0;
    let words = |bytes: i64| i32::try_from(bytes / 8).map_or(Effect::None, Effect::Push);

    match (decoded.mnemonic(), immediate) {
        (Sub, Some(bytes)) if destination == stack => words(bytes as i64),
        (Add, Some(bytes)) if destination == stack => words((bytes as i64).wrapping_neg()),
        (Lea, _) if destination == stack && base == stack => words(displacement.wrapping_neg()),
        (Push, _) if native => Effect::Push(1),
        (Pop, _) if native => Effect::Push(-1),
        (Leave, _) if native => Effect::LeaveFrame,
        (Lea, _) if destination == Register::RSP && base == SCHEDULER_REGISTERS => Effect::EnterRuntime,
        (Lea, _) if decoded.is_ip_rel_memory_operand() => Effect::Label(decoded.ip_rel_memory_address()),
        // `c_p->catches++`
        (Inc, _) if base == PROCESS => Effect::Catch,

        (Mov, _) if base == PROCESS => Effect::Field(Access {
            offset: displacement as u32,
            bytes: decoded.memory_size().size() as u8,
            store: stores,
            stack_pointer: destination == stack || origin == stack,
        }),
        (Mov, _) if destination == Register::RSP => Effect::LeaveRuntime,
        (Mov, _) if origin == Register::RSP => match (flavour, destination) {
            (Flavour::Native { saved_in: FRAME }, Register::RBP) => Effect::SaveStack,
            (Flavour::Native { saved_in: SECOND_STACK }, Register::R12) => Effect::SaveStack,
            (Flavour::Separate, _) if base == SCHEDULER_REGISTERS => Effect::EnterRuntime,
            _ => Effect::None,
        },
        // Without the native stack, a function returns by loading the top slot into rdx, clearing it, and jumping.
        (Mov, _) if !native && at_top && destination == Register::RDX => Effect::MoveLink(role::LINK),
        (Mov, Some(_)) if !native && at_top => Effect::ClearTop,
        (Mov, Some(value)) if !stores => {
            Effect::Constant { value, argument: destination.full_register() == FOURTH_ARGUMENT }
        }
        (Mov, _) if destination == PROCESS && origin == Register::RAX => Effect::SetProcess,
        _ => Effect::None,
    }
}
