//! From the sampled thread to its own Ruby thread, whether or not that holds the GVL.

use crate::memory::{WORD, read_prefix};
use crate::record::LEAVING_CPU;
use crate::ruby::examine::{bytes, copy};
use crate::ruby::{Config, ThreadState, flag};
use crate::steps::native::push_frame;
use crate::walk::field;
use crate::{Fault, Memory, Step, Stop, Walk};

/// Without thread-local storage, only this many threads are searched.
const SEARCHED_THREADS: usize = 128;

/// A `pthread_t` is the thread pointer, or on aarch64 the start of the structure that ends there.
const MAX_PTHREAD_BYTES: u64 = 4096;

// The first bits of `rb_objspace.flags`, in gc.c.
const MODE: u64 = 3;
const MARKING: u64 = 1;
const DURING_GC: u32 = 5;

#[inline(always)]
pub(crate) fn enter<M: Memory>(walk: &mut Walk, vm: &Config, memory: &M) -> Step {
    if walk.native.left_native_code != 0 {
        if vm.interpreter.contains(walk.registers.pc) {
            walk.record.header.flags |= flag::INTERPRETING;
        } else {
            // User space tells a JIT's code from a library that has just been loaded.
            push_frame::<M>(&mut walk.record, walk.registers.pc);
            walk.record.header.native_stop = Stop::UnknownMapping.code();
        }
    }
    let result = match own_context(walk, vm, memory) {
        Ok(0) => Ok(Step::Emit),
        context => context.and_then(|context| enter_context(walk, vm, context, memory)),
    };
    next(walk, result)
}

pub(crate) fn enter_suspended<M: Memory>(walk: &mut Walk, vm: &Config, thread: u64, memory: &M) -> Step {
    let context = memory.read_word(thread.wrapping_add(vm.thread_context));
    let result = context.and_then(|context| enter_context(walk, vm, context, memory));
    next(walk, result)
}

#[inline(always)]
fn next(walk: &mut Walk, result: Result<Step, Fault>) -> Step {
    match result {
        Ok(step) => step,
        Err(Fault) => {
            walk.record.header.vm_stop = Stop::RubyThreadUnreadable.code();
            Step::Emit
        }
    }
}

/// 0 if the thread runs no Ruby.
#[inline(always)]
fn own_context<M: Memory>(walk: &mut Walk, vm: &Config, memory: &M) -> Result<u64, Fault> {
    let pointer = memory.thread_pointer()?;
    if pointer == 0 {
        return Ok(0);
    }
    if vm.context_slot != 0 {
        return memory.read_word(pointer.wrapping_add(vm.context_slot));
    }
    // The list is a ring. Its head is no thread, and has no such id.
    let first = memory.read_word(memory.read_word(vm.first_context)?.wrapping_add(vm.context_thread))?;
    walk.cursors.ruby.thread = first;
    for _ in 0..SEARCHED_THREADS {
        read_prefix(memory, walk.cursors.ruby.thread, &mut walk.window, vm.thread_bytes / WORD)?;
        let id = match vm.thread_native {
            0 => field::<M>(walk, vm.thread_id),
            native => memory.read_word(field::<M>(walk, native).wrapping_add(vm.thread_id)).unwrap_or(0),
        };
        if pointer.wrapping_sub(id) < MAX_PTHREAD_BYTES {
            return Ok(field::<M>(walk, vm.thread_context));
        }
        walk.cursors.ruby.thread = walk.window[0];
        if walk.cursors.ruby.thread == first {
            return Ok(0);
        }
    }
    Err(Fault)
}

#[inline(always)]
fn enter_context<M: Memory>(walk: &mut Walk, vm: &Config, context: u64, memory: &M) -> Result<Step, Fault> {
    read_prefix(memory, context, &mut walk.window, vm.context_thread / WORD + 1)?;
    let (stack, words) = (field::<M>(walk, vm.context_stack), field::<M>(walk, vm.context_stack_size));
    let (top, thread) = (field::<M>(walk, vm.context_frame), field::<M>(walk, vm.context_thread));
    // The oldest frame is a dummy.
    walk.cursors.ruby.gather.reset::<M>(
        stack,
        top,
        stack.wrapping_add(words.wrapping_mul(WORD)).wrapping_sub(vm.frame_size),
    );

    read_prefix(memory, thread, &mut walk.window, vm.thread_bytes / WORD)?;
    walk.record.header.flags |= flag::THREAD | if thread == vm.main_thread { flag::MAIN_THREAD } else { 0 };
    walk.record.header.vm.ruby_mut().thread = field::<M>(walk, vm.thread_object);
    let is_runnable = field::<M>(walk, vm.thread_status) >> (vm.thread_status % WORD * 8) & 3 == 0;
    let state = vm.locks.thread(
        thread,
        is_runnable,
        #[inline(always)]
        |offset| field::<M>(walk, offset),
    );
    note_collector(walk, vm, &state, memory);
    // Only a walk from user space has no thread id, and it too is of a thread that is not running.
    let is_off_cpu = walk.record.header.has(LEAVING_CPU) || walk.record.header.thread == 0;
    if is_off_cpu && vm.locks.waits_for_gvl(&state, memory) {
        walk.record.header.flags |= flag::WAITS_FOR_GVL;
    }
    if copy_name(walk, vm, thread, memory).is_err() {
        walk.record.header.vm.ruby_mut().name_length = 0;
    }
    // A thread or fiber that is starting or ending has no stack.
    Ok(if stack == 0 || top < stack { Step::Emit } else { Step::Gather })
}

#[inline(always)]
fn note_collector<M: Memory>(walk: &mut Walk, vm: &Config, thread: &ThreadState, memory: &M) {
    walk.cursors.ruby.stamped = M::opaque(0);
    let (Ok(count), Ok(flags)) = (memory.read_word(vm.collector_count), memory.read_word(vm.collector_flags)) else {
        return walk.cursors.ruby.epochs.set::<M>(&walk.record.header, None, None, false, false);
    };
    let majors = if vm.collector_majors == 0 { None } else { memory.read_word(vm.collector_majors).ok() };
    let is_collecting = flags >> DURING_GC & 1 != 0;
    walk.cursors.ruby.epochs.set::<M>(&walk.record.header, Some(count), majors, flags & MODE == MARKING, is_collecting);
    if is_collecting && !walk.record.header.has(LEAVING_CPU) && vm.locks.may_collect(thread, memory) {
        walk.record.header.flags |= flag::COLLECTING;
    }
}

/// The thread may have another name, or be gone, before user space could look.
#[inline(always)]
fn copy_name<M: Memory>(walk: &mut Walk, vm: &Config, thread: u64, memory: &M) -> Result<(), Fault> {
    let name = field::<M>(walk, vm.thread_name);
    // A read that faults is slow, and `nil` is 4 or 8.
    if vm.thread_name == 0 || name <= 8 {
        return Err(Fault);
    }
    let scratch = walk.window.first_chunk_mut().ok_or(Fault)?;
    copy(scratch, name, vm.code.string_pointer, memory)?;
    let (start, length) = bytes::<M>(&vm.code, scratch)?;
    let head = &mut walk.record.header.vm.ruby_mut();
    head.name_length = length.min(size_of_val(&head.name) as u64);
    read_prefix(memory, start, &mut head.name, head.name_length.div_ceil(WORD))?;
    // If the thread was renamed meanwhile, the old string may have been freed, and these bytes be another's.
    if memory.read_word(thread.wrapping_add(vm.thread_name))? == name { Ok(()) } else { Err(Fault) }
}
