//! [`Step::Gather`]: copies the control frames, and finds the method of each.
//!
//! A frame's method entry is in its *environment*, which holds its local variables. A block's environment has none, and
//! points to the environment around it, so that chain is followed outwards.
//!
//! Frames and the values below them are both copied in bulk. Only an environment that has moved to the heap costs a
//! read of its own.

use super::fingerprint;
use crate::memory::{WORD, array_at, read_prefix};
use crate::ruby::cursors::GatherCursor;
use crate::ruby::{Config, FRAME_WORDS, LEAF_FRAMES, MAX_FRAMES, ROOT_FRAMES, flag};
use crate::steps::native;
use crate::{Chunk, Fault, MAX_PROGRAMS, Memory, Span, Step, Stop, Walk};

// offsets/src/ruby/probe.c asserts these.
const MAGIC_MASK: u64 = 0x7fff_0001;
const METHOD: u64 = 0x1111_0001;
const C_METHOD: u64 = 0x5555_0001;
const C_BLOCK: u64 = 0x6666_0001;
const DUMMY: u64 = 0x7999_0001;
const LOCAL: u64 = 2;
/// The frame of a block that `define_method` made a method.
const BLOCK_METHOD: u64 = 0x40;

/// How many environments one program looks at. A method's frame takes one, and a block's one more for each level of
/// nesting.
const ENVIRONMENTS_PER_PROGRAM: usize = 384;
/// A frame whose chain of environments is longer than this counts as unreadable.
const MAX_LEVELS: u64 = 64;

/// How many programs are reserved for the root end of a deep stack.
const ROOT_PROGRAMS: u64 = 2;
/// The last program that may read from the leaf, leaving enough to read the root, add fingerprints and emit.
const LAST_LEAF_PROGRAM: u64 = MAX_PROGRAMS - ROOT_PROGRAMS - fingerprint::PROGRAMS - 1;

// Even after the longest native walk, enough programs are left for 1,024 frames of blocks within blocks.
const _: () = assert!((LAST_LEAF_PROGRAM - 2 - native::PROGRAMS) * ENVIRONMENTS_PER_PROGRAM as u64 >= 1024 * 3);

/// The first this many words of the chunk hold control frames. Values follow them.
const FRAMES_WORDS: usize = 2048;
/// The most control frames that one program copies.
const COPIED_FRAMES: u64 = 256;
/// The most values that one read copies.
const VALUES_WORDS: u64 = 1024;

/// Appends one program's share of the frames to the record, each as `[pc, iseq, holder]`. The holder is the method
/// entry, or the special variables that point to it.
#[inline(always)]
pub(crate) fn gather<M: Memory>(walk: &mut Walk, vm: &Config, chunk: &mut Chunk, memory: &M) -> Step {
    let cursor = &mut walk.cursors.ruby.gather;
    let bytes = cursor.frames.end.saturating_sub(cursor.frames.start).min(COPIED_FRAMES * vm.frame_size);
    cursor.copied = Span { start: cursor.frames.start, end: cursor.frames.start.wrapping_add(bytes) };
    if read_prefix(memory, cursor.copied.start, &mut chunk[..FRAMES_WORDS], bytes / WORD).is_err() {
        walk.record.header.vm_stop = Stop::RubyThreadUnreadable.code();
        return Step::Fingerprint;
    }
    for _ in 0..ENVIRONMENTS_PER_PROGRAM {
        // Makes each iteration start with nothing known, so that the verifier merges the many paths of the one before.
        M::forget(walk);
        if walk.cursors.ruby.gather.environment == 0 && !take_frame::<M>(walk, vm, chunk) {
            break;
        }
        follow_environment(walk, chunk, memory);
    }
    advance(walk, vm)
}

/// Makes the next control frame in the chunk the current one. `false` if there is none, or the record has no room.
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

/// Looks at the cursor's environment, and then either finishes the current frame or moves one environment outwards.
#[inline(always)]
fn follow_environment<M: Memory>(walk: &mut Walk, chunk: &mut Chunk, memory: &M) {
    let cursor = &mut walk.cursors.ruby.gather;
    // A real environment's flags are tagged as an integer. Anything else makes the frame unreadable.
    if load_environment(cursor, chunk, memory).is_err() || cursor.words[2] & 1 == 0 || cursor.level >= MAX_LEVELS {
        return push_frame::<M>(walk, 0, 0);
    }
    let [method, outer, flags] = cursor.words;
    let magic = flags & MAGIC_MASK;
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
        // A block in C, or a dummy frame with no code, is left out of the record.
        cursor.environment = 0;
    } else if flags & (LOCAL | BLOCK_METHOD) == 0 {
        (cursor.environment, cursor.level) = (outer | 1, cursor.level + 1);
    } else if magic == C_METHOD && cursor.level == 0 {
        // A JIT leaves whatever was there in such a frame's pc.
        cursor.pc = 0;
        push_frame::<M>(walk, 0, method);
    } else {
        let iseq = cursor.iseq;
        push_frame::<M>(walk, iseq, if magic == METHOD || flags & BLOCK_METHOD != 0 { method } else { 0 });
    }
}

/// Puts the last three words of the cursor's environment in the cursor, from the chunk if possible.
#[inline(always)]
fn load_environment<M: Memory>(cursor: &mut GatherCursor, chunk: &mut Chunk, memory: &M) -> Result<(), Fault> {
    let environment = cursor.environment & !7;
    let start = environment.wrapping_sub(2 * WORD);
    if start < cursor.values.start || environment >= cursor.values.end {
        if cursor.level != 0 || start < cursor.stack || start >= cursor.frames.end {
            return memory.read_words(start, &mut cursor.words);
        }
        // The callers' environments are just below this one on the stack, so one read serves them too.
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

/// Appends the current frame to the record, and marks it as done.
#[inline(always)]
fn push_frame<M: Memory>(walk: &mut Walk, iseq: u64, holder: u64) {
    let record = &mut walk.record;
    let at = record.header.vm_start() + FRAME_WORDS as u64 * record.header.vm.ruby().frames;
    if let Some(words) = array_at::<M, _, FRAME_WORDS>(&mut record.words, at) {
        *words = [walk.cursors.ruby.gather.pc, M::opaque(iseq), holder];
        record.header.vm.ruby_mut().frames += 1;
    }
    walk.cursors.ruby.gather.environment = 0;
}

/// Chooses the next step. When room in the record or programs run out, the walk skips to the last [`ROOT_FRAMES`]
/// frames, so that both ends of a deep stack are kept.
#[inline(always)]
fn advance(walk: &mut Walk, vm: &Config) -> Step {
    let (cursor, header) = (&mut walk.cursors.ruby.gather, &mut walk.record.header);
    if cursor.environment == 0 && cursor.frames.start >= cursor.frames.end {
        return Step::Fingerprint;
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
    if at_root { Step::Fingerprint } else { Step::Gather }
}
