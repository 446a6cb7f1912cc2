//! Finds a Ruby's GVLs and the VM's lock.
//!
//! Their fields come after mutexes, whose size depends on the architecture and the libc, so no table can have their
//! offsets. Given that size, each is at a fixed distance from a field that the table does have.
//! offsets/src/ruby/probe.c asserts the distances.

use crate::objects::Heap;
use beamsight_offsets::Arch;
use beamsight_offsets::ruby::{Field, Minor};
use beamsight_unwinder::ruby::Locks;

const WORD: u64 = 8;
/// The size of a list's head or node, which is two pointers.
const NODE: u64 = 2 * WORD;
/// The distance in a Ractor from its list of threads to its GVL: the list's head, and three counts in two words.
const LIST_TO_GVL: u64 = NODE + 2 * WORD;

/// The size of a `pthread_mutex_t` with glibc on aarch64, and everywhere else.
const AARCH64_GLIBC_MUTEX_BYTES: u64 = 48;
const USUAL_MUTEX_BYTES: u64 = 40;

/// Computes the offsets, and validates them against the main thread. `None` if they do not fit.
pub(super) fn find(heap: Heap, main: u64, minor: Minor) -> Option<Locks> {
    let offset = |field| heap.layout.offset(field);
    let vm = heap.word(main, Field::ThreadVm)?;
    let mutex = mutex_bytes(heap, main)?;
    // From 3.3 a GVL starts with its mutex, and its queue has a node of its own in each thread.
    let has_new_scheduler = minor >= Minor(3, 3);
    let mut locks = Locks { thread_ractor: offset(Field::ThreadObject) + WORD, ..Locks::default() };
    locks.thread_queue = match heap.layout.get(Field::ThreadNative) {
        Some(_) => offset(Field::ThreadContext) + WORD + if has_new_scheduler { NODE } else { 0 },
        // Up to 3.1, the queue's node follows the priority's byte and a 32-bit time.
        None => ((offset(Field::ThreadPriority) + 1).next_multiple_of(4) + 4).next_multiple_of(WORD),
    };
    if !has_new_scheduler {
        // The unblocking function follows the two arrays of interrupts and their mutex.
        locks.thread_unblock = offset(Field::ThreadInterrupts) + 2 * WORD + mutex;
    }

    let ractor = heap.memory.word(main.checked_add(locks.thread_ractor)?, 0)?;
    if heap.layout.has_ractors() {
        let list = heap.list_head(main, vm)?;
        let gvl = list.checked_sub(ractor)?.checked_add(LIST_TO_GVL)?;
        locks.gvl_holder = gvl.checked_add(if has_new_scheduler { mutex } else { 0 })?;
        locks.ractor_count = vm.checked_add(offset(Field::VmRactors) + NODE)?;
        locks.vm_lock_holder = vm.checked_add(offset(Field::VmMainThread) + WORD + mutex)?;
    } else {
        // Before 3.0 `ractor` is the VM. Its first word is its Ruby object, and the GVL comes next.
        locks.gvl_holder = WORD;
    }

    let holder = heap.memory.word(ractor.checked_add(locks.gvl_holder)?, 0)?;
    let next_in_queue = heap.memory.word(main.checked_add(locks.thread_queue)?, 0)?;
    let is_node = next_in_queue == 0 || heap.memory.word(next_in_queue, 0).is_some();
    ((holder == 0 || heap.is_thread(holder, vm)) && is_node).then_some(locks)
}

/// The size of a `pthread_mutex_t`. On aarch64 the libc is told by the thread's `struct pthread`: musl's starts with
/// its own address, and glibc's does not.
fn mutex_bytes(heap: Heap, main: u64) -> Option<u64> {
    let pthread = heap.pthread_of(main)?;
    let is_aarch64_glibc = Arch::HOST == Arch::Aarch64 && heap.memory.word(pthread, 0)? != pthread;
    Some(if is_aarch64_glibc { AARCH64_GLIBC_MUTEX_BYTES } else { USUAL_MUTEX_BYTES })
}
