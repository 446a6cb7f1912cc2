//! [`Step::Enter`]: from the sampled native thread to the Ruby thread that it runs, whether or not that holds the GVL.

use crate::memory::{WORD, read_prefix};
use crate::record::LEAVING_CPU;
use crate::ruby::examine::{copy, string_bytes};
use crate::ruby::{Config, ThreadState, flag};
use crate::steps::native::push_frame;
use crate::walk::field;
use crate::{Fault, Memory, Step, Stop, Walk};

/// Without thread-local storage, only this many threads are searched.
const SEARCHED_THREADS: usize = 128;

/// How far below the thread pointer a thread's `pthread_t` can be. On x86_64 the two are equal. On aarch64 the
/// `pthread_t` is the start of a structure that ends at the thread pointer.
const MAX_PTHREAD_BYTES: u64 = 4096;

// The first bits of `rb_objspace.flags`, in gc.c.
const MODE: u64 = 3;
const MARKING: u64 = 1;
const DURING_GC: u32 = 5;

/// Finds the sampled thread's execution context, describes the thread in the record, and prepares to read its stack.
#[inline(always)]
pub(crate) fn enter<M: Memory>(walk: &mut Walk, vm: &Config, memory: &M) -> Step {
    if walk.native.left_native_code != 0 {
        if vm.interpreter.contains(walk.registers.pc) {
            walk.record.header.flags |= flag::INTERPRETING;
        } else {
            // This is either a JIT's code or a library that has just been loaded. User space decides which.
            push_frame::<M>(&mut walk.record, walk.registers.pc);
            walk.record.header.native_stop = Stop::UnknownMapping.code();
        }
    }
    let result = match own_context(walk, vm, memory) {
        Ok(0) => Ok(Step::Emit),
        context => context.and_then(|context| enter_context(walk, vm, context, memory)),
    };
    next_step(walk, result)
}

/// Like [`enter`], for the `rb_thread_t` at the address `thread`. Only user space calls this.
pub(crate) fn enter_suspended<M: Memory>(walk: &mut Walk, vm: &Config, thread: u64, memory: &M) -> Step {
    let context = memory.read_word(thread.wrapping_add(vm.thread_context));
    let result = context.and_then(|context| enter_context(walk, vm, context, memory));
    next_step(walk, result)
}

/// The next step. After an error, the record is sent as far as it got, with the reason.
#[inline(always)]
fn next_step(walk: &mut Walk, result: Result<Step, Fault>) -> Step {
    match result {
        Ok(step) => step,
        Err(Fault) => {
            walk.record.header.vm_stop = Stop::RubyThreadUnreadable.code();
            Step::Emit
        }
    }
}

/// The address of the sampled thread's execution context, or 0 if the thread runs no Ruby.
#[inline(always)]
fn own_context<M: Memory>(walk: &mut Walk, vm: &Config, memory: &M) -> Result<u64, Fault> {
    let pointer = memory.thread_pointer()?;
    if pointer == 0 {
        return Ok(0);
    }
    if vm.context_slot != 0 {
        return memory.read_word(pointer.wrapping_add(vm.context_slot));
    }
    // Without thread-local storage, search the VM's threads for this one's `pthread_t`. Their list is a ring, linked
    // through each thread's first word. Its head is not a thread, and matches no thread pointer.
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

/// Points the cursor at the context's stack, and puts its thread's identity and state in the record.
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

/// Reads the collector's state, which gives the sample's epochs and says whether this thread is collecting.
#[inline(always)]
fn note_collector<M: Memory>(walk: &mut Walk, vm: &Config, thread: &ThreadState, memory: &M) {
    walk.cursors.ruby.fingerprinted = M::opaque(0);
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

/// Copies the name of the thread that is in the window into the record. By the time that user space could look, the
/// thread may have another name, or be gone.
#[inline(always)]
fn copy_name<M: Memory>(walk: &mut Walk, vm: &Config, thread: u64, memory: &M) -> Result<(), Fault> {
    let name = field::<M>(walk, vm.thread_name);
    // A thread without a name has `nil`, which is 4 or 8. Reading there would fail anyway, but a read that faults is
    // slow.
    if vm.thread_name == 0 || name <= 8 {
        return Err(Fault);
    }
    let scratch = walk.window.first_chunk_mut().ok_or(Fault)?;
    copy(scratch, name, vm.code.string_pointer, memory)?;
    let (start, length) = string_bytes::<M>(&vm.code, scratch)?;
    let head = &mut walk.record.header.vm.ruby_mut();
    head.name_length = length.min(size_of_val(&head.name) as u64);
    read_prefix(memory, start, &mut head.name, head.name_length.div_ceil(WORD))?;
    // If the thread was renamed meanwhile, the old string may have been freed, and these bytes may be another object's.
    if memory.read_word(thread.wrapping_add(vm.thread_name))? == name { Ok(()) } else { Err(Fault) }
}
