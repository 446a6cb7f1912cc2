//! Finds the fibers that are parked. Ruby has no list of them, so they are found by their stacks.
//!
//! From 2.7, each fiber has a mapping of its own, with a guard page below it (cont.c):
//!
//! ```text
//! | guard | C stack, growing down ...  its first frames | VM stack: values ...  control frames, the oldest last |
//!                                                       ^ vm_stack
//! ```
//!
//! The oldest control frame points to the start of the VM stack. The first frames of C, just below that, have the
//! address of the fiber, and the fiber holds its execution context.

use crate::objects::Heap;
use crate::resolve::RubyVm;
use beamsight_offsets::ruby::Field;
use beamsight_process::{Backing, CachedMemory, Mappings, Memory, Overlay};
use beamsight_profile::FrameId;
use beamsight_runtime::{Context, Walker};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A guard is one page, of any size that Linux has.
const MAX_GUARD_BYTES: u64 = 64 << 10;
/// How many of the commonest sizes are tried. Threads' stacks have sizes that recur too.
const MAX_STACK_SIZES: usize = 4;
/// The oldest frame's environment is within this many words after the start of the VM stack.
const ENVIRONMENT_WORDS: u64 = 4;
/// How many words of the C stack are searched, and how many words of what each points to.
const FIRST_FRAMES_WORDS: usize = 256;
const FIBER_WORDS: usize = 32;
/// How many words on each side of `root_fiber` are tried as well.
const NEIGHBOURS: u64 = 2;

impl RubyVm {
    /// The stack of each parked fiber, root first, with the `Thread` object that it belongs to.
    pub(crate) fn parked_fibers(&mut self, walker: &mut Walker, context: &mut Context) -> Vec<(u64, Vec<FrameId>)> {
        let live = context.memory;
        let heap = self.vm.heap(live);
        let stacks = stacks(context.mappings).into_iter();
        let mut contexts = BTreeSet::from_iter(stacks.filter_map(|stack| context_in(heap, stack)));
        // A thread's first fiber runs on the thread's own stack. Attaching cannot validate the offset of the pointer to it,
        // so its neighbours are tried too. A fiber proves itself by its context.
        let near_root_fiber = self.vm.threads.layout.offset(Field::ThreadRootFiber).saturating_sub(8 * NEIGHBOURS);
        for thread in self.vm.threads.all(live).unwrap_or_default() {
            let fibers = live.words(thread.wrapping_add(near_root_fiber), 2 * NEIGHBOURS as usize + 1);
            contexts.extend(fibers.into_iter().flatten().filter_map(|fiber| first_context(heap, fiber, thread)));
        }
        contexts.into_iter().filter_map(|fiber| self.parked_fiber(fiber, walker, context)).collect()
    }

    /// `None` if the fiber with this execution context is its thread's current one, or ran while it was read.
    fn parked_fiber(&mut self, fiber: u64, walker: &mut Walker, context: &mut Context) -> Option<(u64, Vec<FrameId>)> {
        let live = context.memory;
        let heap = self.vm.heap(live);
        let thread = heap.thread_of_live(fiber)?;
        let current = thread.checked_add(self.vm.threads.layout.offset(Field::ThreadContext))?;
        let position = || self.vm.threads.position(live, fiber).filter(|_| live.word(current, 0) != Some(fiber));
        let before = position()?;
        // The walk starts from a thread. It is shown one whose current fiber is this one.
        let copies = &[(current, &fiber.to_le_bytes()[..])];
        let raw = walker.process(&Overlay { copies, rest: &CachedMemory::small(live) }, thread);
        let object = heap.word(thread, Field::ThreadObject).filter(|_| position() == Some(before))?;
        Some((object, self.resolve_saved(&raw, false, context))).filter(|(_, stack)| !stack.is_empty())
    }
}

/// The ranges that may be a fiber's stack.
///
/// Ruby maps stacks in pools, all of one size. The kernel merges the last stack of a pool with a like mapping above it,
/// and the first guard with one below. So a range of each size that recurs is also tried above any guard.
fn stacks(mappings: &Mappings) -> Vec<Range<u64>> {
    let guarded = Vec::from_iter(mappings.0.array_windows().filter_map(|[guard, stack]| {
        let is_guard = !guard.readable && guard.end == stack.start;
        let is_stack = stack.readable && stack.backing == Backing::Anonymous;
        (is_guard && is_stack).then_some((guard.end - guard.start, stack.start..stack.end))
    }));
    let whole = guarded.iter().filter(|(guard_bytes, _)| *guard_bytes <= MAX_GUARD_BYTES).map(|(_, stack)| stack);
    let mut counts = BTreeMap::<u64, usize>::new();
    whole.clone().for_each(|stack| *counts.entry(stack.end - stack.start).or_default() += 1);
    let mut sizes = Vec::from_iter(counts.into_iter().filter(|&(_, count)| count > 1));
    sizes.sort_by_key(|&(_, count)| Reverse(count));
    sizes.truncate(MAX_STACK_SIZES);

    let parts = guarded.iter().flat_map(|(_, mapping)| {
        let fitting = sizes.iter().filter(|&&(size, _)| size <= mapping.end - mapping.start);
        fitting.map(|&(size, _)| mapping.start..mapping.start + size)
    });
    let mut stacks = Vec::from_iter(whole.cloned().chain(parts));
    stacks.sort_by_key(|stack| (stack.start, stack.end));
    stacks.dedup();
    stacks
}

/// The execution context of the fiber that uses `mapping`, if one does.
fn context_in(heap: Heap, mapping: Range<u64>) -> Option<u64> {
    let memory = &CachedMemory::small(heap.memory);
    let heap = Heap { memory, ..heap };
    let oldest_frame = mapping.end.checked_sub(heap.layout.offset(Field::FrameSize))?;
    let environment = heap.word(oldest_frame, Field::FrameEnvironment).filter(|it| mapping.contains(it))?;
    let first_frames = environment.checked_sub(8 * FIRST_FRAMES_WORDS as u64)?;
    let vm_stacks = environment - 8 * ENVIRONMENT_WORDS..=environment;
    let is_its_own = |&context: &u64| heap.word(context, Field::ContextStack).is_some_and(|it| vm_stacks.contains(&it));
    let words = memory.words(first_frames, FIRST_FRAMES_WORDS)?;
    let mut pointers =
        words.into_iter().rev().filter(|&word| word >> 16 != 0 && word % 8 == 0 && !mapping.contains(&word));
    pointers
        .find_map(|fiber| places_in(fiber).filter(is_its_own).find(|&context| heap.thread_of_live(context).is_some()))
}

/// The execution context in `fiber`, which is one of `thread`'s.
fn first_context(heap: Heap, fiber: u64, thread: u64) -> Option<u64> {
    let heap = Heap { memory: &CachedMemory::small(heap.memory), ..heap };
    places_in(Some(fiber).filter(|&fiber| fiber != 0)?).find(|&context| heap.thread_of_live(context) == Some(thread))
}

/// Where in a fiber its execution context may be.
fn places_in(fiber: u64) -> impl Iterator<Item = u64> {
    (0..FIBER_WORDS as u64).map_while(move |word| fiber.checked_add(8 * word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stacks_at_both_ends_of_a_pool_are_found_although_the_kernel_has_merged_them() {
        let maps = "100000-201000 ---p 0 00:00 0\n201000-210000 rw-p 0 00:00 0\n\
                    210000-211000 ---p 0 00:00 0\n211000-220000 rw-p 0 00:00 0\n\
                    220000-221000 ---p 0 00:00 0\n221000-230000 rw-p 0 00:00 0\n\
                    230000-231000 ---p 0 00:00 0\n231000-300000 rw-p 0 00:00 0\n";
        let found = stacks(&Mappings::read(maps.as_bytes()).unwrap());
        for start in [0x201000, 0x211000, 0x221000, 0x231000] {
            assert!(found.contains(&(start..start + 0xf000)), "{start:x} is not in {found:x?}");
        }
    }
}
