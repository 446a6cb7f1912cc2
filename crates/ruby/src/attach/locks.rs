//! Where a Ruby has its GVLs and the VM's lock.
//!
//! They lie behind mutexes, whose size depends on the architecture and the libc, so no table can have them.
//! Each is at a fixed distance from a field that a table does have. offsets/src/ruby/probe.c asserts the distances.

use crate::objects::Heap;
use beamsight_offsets::Arch;
use beamsight_offsets::ruby::{Field, Minor};
use beamsight_unwinder::ruby::Locks;

const WORD: u64 = 8;
/// A list's head or node: two pointers.
const NODE: u64 = 2 * WORD;
/// In a Ractor, from its list of threads to its GVL: the list's head, and three counts.
const LIST_TO_GVL: u64 = NODE + 2 * WORD;

/// `None` if the main thread contradicts it.
pub(super) fn find(heap: Heap, main: u64, minor: Minor) -> Option<Locks> {
    let offset = |field| heap.layout.offset(field);
    let (vm, mutex) = (heap.word(main, Field::ThreadVm)?, mutex_bytes(heap, main)?);
    // From 3.3 a GVL starts with its mutex, and its queue has a node of its own in each thread.
    let has_new_scheduler = minor >= Minor(3, 3);
    let mut locks = Locks { thread_ractor: offset(Field::ThreadObject) + WORD, ..Locks::default() };
    locks.thread_queue = match heap.layout.get(Field::ThreadNative) {
        Some(_) => offset(Field::ThreadContext) + WORD + if has_new_scheduler { NODE } else { 0 },
        // It follows the priority's byte and a 32-bit time.
        None => ((offset(Field::ThreadPriority) + 1).next_multiple_of(4) + 4).next_multiple_of(WORD),
    };
    if !has_new_scheduler {
        // It follows the two arrays of interrupts and their mutex.
        locks.thread_unblock = offset(Field::ThreadInterrupts) + 2 * WORD + mutex;
    }

    let ractor = heap.memory.word(main.checked_add(locks.thread_ractor)?, 0)?;
    if heap.layout.get(Field::VmRactors).is_some() {
        let list = heap.ring(main).into_iter().find(|&node| !heap.is_thread(node, vm))?;
        let gvl = list.checked_sub(ractor)?.checked_add(LIST_TO_GVL)?;
        locks.gvl_holder = gvl.checked_add(if has_new_scheduler { mutex } else { 0 })?;
        locks.ractor_count = vm.checked_add(offset(Field::VmRactors) + NODE)?;
        locks.vm_lock_holder = vm.checked_add(offset(Field::VmMainThread) + WORD + mutex)?;
    } else {
        // The GVL follows the VM's own object.
        locks.gvl_holder = WORD;
    }

    let holder = heap.memory.word(ractor.checked_add(locks.gvl_holder)?, 0)?;
    let next_in_queue = heap.memory.word(main.checked_add(locks.thread_queue)?, 0)?;
    let is_node = next_in_queue == 0 || heap.memory.word(next_in_queue, 0).is_some();
    ((holder == 0 || heap.is_thread(holder, vm)) && is_node).then_some(locks)
}

/// The size of a `pthread_mutex_t`. musl's `struct pthread` starts with its own address, and on aarch64 glibc's does not.
fn mutex_bytes(heap: Heap, main: u64) -> Option<u64> {
    let pthread = heap.native_thread(main)?;
    Some(if Arch::HOST == Arch::Aarch64 && heap.memory.word(pthread, 0)? != pthread { 48 } else { 40 })
}
