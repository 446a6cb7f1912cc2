//! Reduces compiled x86_64 code to its control flow and its effects on the stack.

use super::{Effect, Flow, Instruction};
use beamsight_unwinder::registers::{FRAME, PROCESS, SECOND_STACK, SPARE_A, SPARE_B};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

pub(super) fn decode(code: &[u8], start: u64) -> Vec<Instruction> {
    let decoder = Decoder::with_ip(64, code, start, DecoderOptions::NONE);
    decoder
        .into_iter()
        .map(|decoded| Instruction { address: decoded.ip(), flow: flow(&decoded), effects: effects(&decoded) })
        .collect()
}

fn flow(decoded: &iced_x86::Instruction) -> Flow {
    let target = (decoded.op0_kind() == OpKind::NearBranch64).then(|| decoded.near_branch64());
    match (decoded.flow_control(), target) {
        _ if decoded.mnemonic() == Mnemonic::Hlt => Flow::End,
        _ if decoded.mnemonic() == Mnemonic::Syscall => Flow::Next,
        _ if decoded.mnemonic() == Mnemonic::Lea && decoded.is_ip_rel_memory_operand() => {
            Flow::TakesAddress(decoded.ip_rel_memory_address())
        }
        (FlowControl::Next, _) => Flow::Next,
        (FlowControl::Call | FlowControl::IndirectCall, _) => Flow::Call(target),
        (FlowControl::ConditionalBranch, Some(target)) => Flow::Branch(target),
        (FlowControl::UnconditionalBranch, Some(target)) => Flow::Jump(target),
        (FlowControl::Return, _) => Flow::Return,
        _ => Flow::End,
    }
}

fn effects(decoded: &iced_x86::Instruction) -> [Effect; 3] {
    let (first, second) = (decoded.op0_register(), decoded.op1_register());
    let tracked = match first {
        Register::RBP => Some(FRAME),
        Register::R12 => Some(SECOND_STACK),
        Register::R13 => Some(PROCESS),
        Register::RBX => Some(SPARE_A),
        Register::R14 => Some(SPARE_B),
        _ => None,
    };
    let on_top = |effect: fn(u8, i32) -> Effect| tracked.map_or(Effect::None, |register| effect(register as u8, 0));
    let pushed = Effect::Grow(-decoded.stack_pointer_increment());
    let displacement = decoded.memory_displacement64() as i32;
    let indexed = decoded.memory_index() != Register::None;

    let effect = match (decoded.mnemonic(), decoded.try_immediate(1)) {
        (Mnemonic::Push | Mnemonic::Pushfq, _) => return [pushed, on_top(Effect::Save), Effect::None],
        (Mnemonic::Pop | Mnemonic::Popfq, _) => return [on_top(Effect::Restore), pushed, Effect::None],
        (Mnemonic::Leave, _) => return [Effect::FromFrame(0), Effect::Restore(FRAME as u8, 0), Effect::Grow(-8)],
        (Mnemonic::Mov, _) if (first, second) == (Register::RBP, Register::RSP) => Effect::SetFrame(0),
        (Mnemonic::Cmp | Mnemonic::Test, _) => Effect::None,
        _ if first != Register::RSP => Effect::None,
        (Mnemonic::Sub, Ok(bytes)) => Effect::Grow(bytes as i32),
        (Mnemonic::Add, Ok(bytes)) => Effect::Grow((bytes as i32).wrapping_neg()),
        (Mnemonic::Lea, _) if !indexed && decoded.memory_base() == Register::RSP => {
            Effect::Grow(displacement.wrapping_neg())
        }
        (Mnemonic::Lea, _) if !indexed && decoded.memory_base() == Register::RBP => Effect::FromFrame(displacement),
        (Mnemonic::Mov, _) if second == Register::RBP => Effect::FromFrame(0),
        _ => Effect::Realign,
    };
    [effect, Effect::None, Effect::None]
}
