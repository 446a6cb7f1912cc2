//! Copies the control frames, and follows each one's environments to the one that has its method.
//!
//! Frames and the values below them are both copied in bulk. Only an environment that has moved
//! to the heap costs a read of its own.

use super::stamp;
use crate::memory::{WORD, read_prefix, window};
use crate::ruby::cursors::GatherCursor;
use crate::ruby::{Config, FRAME_WORDS, LEAF_FRAMES, MAX_FRAMES, ROOT_FRAMES, flag};
use crate::steps::native;
use crate::{Chunk, Fault, MAX_PROGRAMS, Memory, Span, Step, Stop, Walk};

// offsets/src/ruby/probe.c asserts these.
const MAGIC: u64 = 0x7fff_0001;
const METHOD: u64 = 0x1111_0001;
const C_METHOD: u64 = 0x5555_0001;
const C_BLOCK: u64 = 0x6666_0001;
const DUMMY: u64 = 0x7999_0001;
const LOCAL: u64 = 2;
/// The frame of a block that `define_method` made a method.
const BLOCK_METHOD: u64 = 0x40;

/// Each looks at one environment. A method takes one, and a block one more for each level.
const TURNS: usize = 384;
const MAX_LEVELS: u64 = 64;

const ROOT_PROGRAMS: u64 = 2;
const LAST_LEAF_PROGRAM: u64 = MAX_PROGRAMS - ROOT_PROGRAMS - stamp::PROGRAMS - 1;

// Under the deepest C stack, 1,024 frames of blocks within blocks are still whole.
const _: () = assert!((LAST_LEAF_PROGRAM - 2 - native::PROGRAMS) * TURNS as u64 >= 1024 * 3);

/// The chunk holds frames, and after them values.
const FRAMES_WORDS: usize = 2048;
const COPIED_FRAMES: u64 = 256;
const VALUES_WORDS: u64 = 1024;

#[inline(always)]
pub(crate) fn gather<M: Memory>(walk: &mut Walk, vm: &Config, chunk: &mut Chunk, memory: &M) -> Step {
    let cursor = &mut walk.cursors.ruby.gather;
    let bytes = cursor.frames.end.saturating_sub(cursor.frames.start).min(COPIED_FRAMES * vm.frame_size);
    cursor.copied = Span { start: cursor.frames.start, end: cursor.frames.start.wrapping_add(bytes) };
    if read_prefix(memory, cursor.copied.start, &mut chunk[..FRAMES_WORDS], bytes / WORD).is_err() {
        walk.record.header.vm_stop = Stop::RubyThreadUnreadable.code();
        return Step::Stamp;
    }
    for _ in 0..TURNS {
        M::forget(walk);
        if walk.cursors.ruby.gather.environment == 0 && !take_frame::<M>(walk, vm, chunk) {
            break;
        }
        follow(walk, chunk, memory);
    }
    advance(walk, vm)
}

/// Says whether there was one, and room for it.
#[inline(always)]
fn take_frame<M: Memory>(walk: &mut Walk, vm: &Config, chunk: &Chunk) -> bool {
    let cursor = &mut walk.cursors.ruby.gather;
    if cursor.frames.start >= cursor.copied.end || walk.record.header.vm.ruby().frames >= cursor.limit {
        return false;
    }
    let at = cursor.frames.start.wrapping_sub(cursor.copied.start);
    let field = |offset: u64| chunk[M::opaque(at.wrapping_add(offset) / WORD) as usize % FRAMES_WORDS];
    (cursor.pc, cursor.iseq) = (field(vm.frame_pc), field(vm.frame_iseq));
    (cursor.environment, cursor.level) = (field(vm.frame_environment) | 1, 0);
    cursor.frames.start = cursor.frames.start.wrapping_add(vm.frame_size);
    true
}

/// Looks at the environment in hand, and either enters the frame in the record or moves outwards.
#[inline(always)]
fn follow<M: Memory>(walk: &mut Walk, chunk: &mut Chunk, memory: &M) {
    let cursor = &mut walk.cursors.ruby.gather;
    // Flags are tagged as an integer.
    if load(cursor, chunk, memory).is_err() || cursor.words[2] & 1 == 0 || cursor.level >= MAX_LEVELS {
        return push::<M>(walk, 0, 0);
    }
    let [method, outer, flags] = cursor.words;
    let magic = flags & MAGIC;
    if walk.record.header.vm.ruby().frames | cursor.level == 0 {
        let is_mixed = magic == C_METHOD && cursor.pc | cursor.iseq != 0;
        walk.record.header.flags |= if magic == METHOD {
            flag::METHOD_ON_TOP
        } else if is_mixed {
            flag::MIXED_TOP
        } else {
            0
        };
    }
    if cursor.level == 0 && (magic == C_BLOCK || (magic == DUMMY && cursor.pc == 0)) {
        cursor.environment = 0;
    } else if flags & (LOCAL | BLOCK_METHOD) == 0 {
        (cursor.environment, cursor.level) = (outer | 1, cursor.level + 1);
    } else if magic == C_METHOD && cursor.level == 0 {
        // A JIT leaves whatever was there in such a frame's pc.
        cursor.pc = 0;
        push::<M>(walk, 0, method);
    } else {
        let iseq = cursor.iseq;
        push::<M>(walk, iseq, if magic == METHOD || flags & BLOCK_METHOD != 0 { method } else { 0 });
    }
}

#[inline(always)]
fn load<M: Memory>(cursor: &mut GatherCursor, chunk: &mut Chunk, memory: &M) -> Result<(), Fault> {
    let environment = cursor.environment & !7;
    let start = environment.wrapping_sub(2 * WORD);
    if start < cursor.values.start || environment >= cursor.values.end {
        if cursor.level != 0 || start < cursor.stack || start >= cursor.frames.end {
            return memory.read_words(start, &mut cursor.words);
        }
        // The callers' own environments are just below.
        let end = environment.wrapping_add(WORD);
        let words = (end.wrapping_sub(cursor.stack) / WORD).min(VALUES_WORDS);
        cursor.values = Span { start: end.wrapping_sub(words * WORD), end };
        read_prefix(memory, cursor.values.start, &mut chunk[FRAMES_WORDS..], words)?;
    }
    let at = FRAMES_WORDS + M::opaque(start.wrapping_sub(cursor.values.start) / WORD) as usize % VALUES_WORDS as usize;
    for index in 0..3 {
        cursor.words[index] = M::opaque(chunk[at + index]);
    }
    Ok(())
}

#[inline(always)]
fn push<M: Memory>(walk: &mut Walk, iseq: u64, holder: u64) {
    let record = &mut walk.record;
    let at = record.header.vm_start() + FRAME_WORDS as u64 * record.header.vm.ruby().frames;
    if let Some(words) = window::<M, _, FRAME_WORDS>(&mut record.words, at) {
        *words = [walk.cursors.ruby.gather.pc, M::opaque(iseq), holder];
        record.header.vm.ruby_mut().frames += 1;
    }
    walk.cursors.ruby.gather.environment = 0;
}

/// Decides what follows. When room or programs run out, the walk leaps to the root's end.
#[inline(always)]
fn advance(walk: &mut Walk, vm: &Config) -> Step {
    let (cursor, header) = (&mut walk.cursors.ruby.gather, &mut walk.record.header);
    if cursor.environment == 0 && cursor.frames.start >= cursor.frames.end {
        return Step::Stamp;
    }
    let at_root = cursor.limit != LEAF_FRAMES;
    let last_program = LAST_LEAF_PROGRAM + if at_root { ROOT_PROGRAMS } else { 0 };
    if header.vm.ruby().frames < cursor.limit && walk.programs < last_program {
        return Step::Gather;
    }
    let root = cursor.frames.end.wrapping_sub(ROOT_FRAMES * vm.frame_size);
    if at_root || root > cursor.frames.start {
        (header.vm_stop, header.vm.ruby_mut().leaf_frames) = (Stop::RubyTooDeep.code(), header.vm.ruby().frames);
        (cursor.frames.start, cursor.environment) = (root, 0);
    }
    cursor.limit = MAX_FRAMES as u64;
    if at_root { Step::Stamp } else { Step::Gather }
}
