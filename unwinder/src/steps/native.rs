//! The walk through C frames, up to the VM's own code or the thread's root.

use crate::memory::{WINDOW_WORDS, WORD, array_at, read_prefix, words_left_in_page};
use crate::native::{Base, LOST, Mappings, Packed, UNCHANGED};
use crate::record::{MAX_NATIVE_FRAMES, Record};
use crate::registers::{FRAME, LINK, TRACKED};
use crate::{Fault, Memory, Stop, Walk};

const FRAMES_PER_PROGRAM: usize = 16;
/// The most programs that the native walk takes, out of [`crate::MAX_PROGRAMS`].
pub(crate) const PROGRAMS: u64 = (MAX_NATIVE_FRAMES / FRAMES_PER_PROGRAM) as u64;

/// Unwinds one program's share of the C frames, and says whether there are more.
#[inline(always)]
pub(crate) fn unwind<M: Memory>(walk: &mut Walk, mappings: &Mappings, memory: &M) -> bool {
    for _ in 0..FRAMES_PER_PROGRAM {
        match step(walk, mappings, memory) {
            Ok(true) => {}
            Ok(false) => return false,
            Err(stop) => {
                walk.record.header.native_stop = stop.code();
                return false;
            }
        }
    }
    if walk.record.header.native_frames as usize >= MAX_NATIVE_FRAMES {
        walk.record.header.native_stop = Stop::NativeTooDeep.code();
        return false;
    }
    true
}

/// Appends a native frame. The VM's part of the record follows these frames, so it must still be empty.
#[inline(always)]
pub(crate) fn push_frame<M: Memory>(record: &mut Record, pc: u64) {
    if let Some([word]) = array_at::<M, _, 1>(&mut record.words, record.header.vm_start()) {
        *word = pc;
        record.header.native_frames += 1;
    }
}

/// Records the current frame and moves to its caller's. Says whether there is one.
#[inline(always)]
fn step<M: Memory>(walk: &mut Walk, mappings: &Mappings, memory: &M) -> Result<bool, Stop> {
    // In every frame but the first, the pc is a return address. The rule is looked up one byte earlier, inside the
    // call, since the call may be the last instruction of its function. `is_caller` is `native_frames != 0` as 1 or 0.
    let is_caller = M::opaque(u64::from(walk.record.header.native_frames).wrapping_neg()) >> 63;
    let pc = walk.registers.pc.wrapping_sub(is_caller);
    let Some(mapping) = mappings.find::<M>(pc) else {
        walk.native.left_native_code = 1;
        return Ok(false);
    };
    push_frame::<M>(&mut walk.record, walk.registers.pc);

    let rule = mapping.rule(pc, memory).ok_or(Stop::NoUnwindInfo)?;
    if rule.is(Base::Root) {
        return Ok(false);
    }
    let cfa = frame_address(walk, rule, memory)?;
    // Stacks grow down, so a caller's frame must be higher, which also ends any cycle. Only a leaf's frame can be
    // empty.
    if cfa < walk.registers.sp + M::opaque(u64::from(walk.record.header.native_frames > 1)) {
        return Err(Stop::UnsupportedRule);
    }
    restore(walk, rule, cfa, memory).map_err(|Fault| Stop::NativeStackUnreadable)?;
    walk.registers.sp = cfa;
    walk.registers.pc = walk.registers.tracked[LINK] & mappings.address_mask;
    Ok(walk.registers.pc != 0)
}

/// Computes the canonical frame address (CFA) by the equation of the rule's [`Base`].
#[inline(always)]
fn frame_address<M: Memory>(walk: &Walk, rule: Packed, memory: &M) -> Result<u64, Stop> {
    let from_stack = walk.registers.sp.wrapping_add(rule.offset());
    let from_frame = walk.registers.tracked[FRAME].wrapping_add(rule.offset());
    let cfa_slot = if rule.is(Base::Stack) {
        return Ok(from_stack);
    } else if rule.is(Base::Frame) {
        return Ok(from_frame);
    } else if rule.is(Base::Plt) {
        return Ok(from_stack.wrapping_add(if walk.registers.pc % 16 >= rule.addend() { WORD } else { 0 }));
    } else if rule.is(Base::ThroughStack) {
        from_stack
    } else if rule.is(Base::ThroughFrame) {
        from_frame
    } else if rule.is(Base::Missing) {
        return Err(Stop::NoUnwindInfo);
    } else {
        return Err(Stop::UnsupportedRule);
    };
    let stored_cfa = memory.read_word(cfa_slot).map_err(|Fault| Stop::NativeStackUnreadable)?;
    Ok(stored_cfa.wrapping_add(rule.addend()))
}

/// Gives the tracked registers their caller's values. The stack is read into the window, so that one read usually
/// serves several frames.
#[inline(always)]
fn restore<M: Memory>(walk: &mut Walk, rule: Packed, cfa: u64, memory: &M) -> Result<(), Fault> {
    let start = cfa.wrapping_add(rule.span_start().wrapping_mul(WORD));
    let end = start.wrapping_add(rule.span_words() * WORD);
    if start != end && (start < walk.native.window_start || end > walk.native.window_end) {
        // The page of the span's last word is known to be mapped; the next may not be.
        let words = (rule.span_words() - 1 + words_left_in_page(end.wrapping_sub(WORD))).min(WINDOW_WORDS as u64);
        walk.native.window_start = start;
        walk.native.window_end = start.wrapping_add(words * WORD);
        read_prefix(memory, start, &mut walk.window, words)?;
    }
    let first = start.wrapping_sub(walk.native.window_start) / WORD;
    for register in 0..TRACKED {
        let saved = rule.saved(register);
        // A mask: all ones if `saved` is below the limit, and otherwise 0. Branches here would multiply the verifier's
        // paths.
        let below = |limit: u8| (M::opaque(saved.wrapping_sub(u64::from(limit))) as i64 >> 63) as u64;
        let on_stack = walk.window[M::opaque(first + saved) as usize % WINDOW_WORDS];
        let value = &mut walk.registers.tracked[register];
        // The word from the stack if the register was saved, 0 if it is `LOST`, and its old value if it is `UNCHANGED`.
        *value = on_stack & M::opaque(below(LOST)) | *value & M::opaque(!below(UNCHANGED));
    }
    Ok(())
}
