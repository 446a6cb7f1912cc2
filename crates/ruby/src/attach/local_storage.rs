//! Finds two things relative to a thread's thread pointer: the thread-local `ruby_current_ec`, and the thread's id.
//!
//! If a file is loaded when the program starts, its thread-local storage is at the same distance from the thread
//! pointer in every thread. The distance depends on the build and on the other libraries, so it is measured in the main
//! thread.

use crate::objects::Heap;
use beamsight_offsets::Arch;

/// How many bytes are searched. Allocators and other libraries can put this much storage of their own in between.
const MAX_DISTANCE: u64 = 256 << 10;
/// No libc has a larger `struct pthread`.
const MAX_PTHREAD_BYTES: u64 = 4096;
/// How many words of a dynamic thread vector are searched.
const MAX_VECTOR_WORDS: u64 = 32;

pub(super) struct LocalStorage {
    /// The distance from the thread pointer to `ruby_current_ec`. A negative distance has wrapped around.
    pub context_slot: u64,
    /// The distance from a `pthread_t` to the thread pointer. It is 0 on x86_64, where they are the same address.
    pub pthread_size: u64,
}

/// Searches for the word that holds the main thread's execution context. `None` if the VM was loaded by `dlopen`.
pub(super) fn find(arch: Arch, heap: Heap, main: u64) -> Option<LocalStorage> {
    let pthread = heap.pthread_of(main)?;
    // Thread-local storage is below the thread pointer on x86_64, and above it on aarch64.
    let step: i64 = if arch == Arch::X86_64 { -8 } else { 8 };
    let addresses = (1..MAX_DISTANCE as i64 / 8).map(|index| pthread.wrapping_add_signed(index * step));
    let mut words = addresses.map_while(|address| Some((address, heap.memory.word(address, 0)?)));
    let (slot, _) = words.find(|&(_, word)| word != 0 && heap.thread_of_live(word) == Some(main))?;
    let thread_pointer = if arch == Arch::X86_64 { pthread } else { aarch64_thread_pointer(heap, pthread, slot)? };
    Some(LocalStorage { context_slot: slot.wrapping_sub(thread_pointer), pthread_size: thread_pointer - pthread })
}

/// The distance from the thread pointer to the thread's id. A libc keeps the id in its `struct pthread`, and updates it
/// in a fork.
///
/// `pid` is the main thread's id in its own PID namespace. That is often 1, as many other words are, so a search could
/// go wrong. Only the offsets that glibc and musl are known to use are tried.
pub(super) fn thread_id_slot(arch: Arch, heap: Heap, main: u64, pid: u32, pthread_size: u64) -> Option<u64> {
    let (in_glibc, in_musl) = match arch {
        Arch::X86_64 => (720, 48),
        Arch::Aarch64 => (208, 32),
    };
    let pthread = heap.pthread_of(main)?;
    let is_thread_pointer_known = arch == Arch::X86_64 || pthread_size != 0;
    if !is_thread_pointer_known {
        return None;
    }
    let holds_pid = |&offset: &u32| heap.memory.number(pthread, offset, 4) == Some(pid.into());
    let offset = [in_glibc, in_musl].into_iter().find(holds_pid)?;
    Some(u64::from(offset).wrapping_sub(pthread_size))
}

/// On aarch64 the thread pointer is at the end of `struct pthread`, whose size is not known. It is found by the pointer
/// to the dynamic thread vector, which lists each file's storage. glibc keeps that pointer at the thread pointer, and
/// musl in the word below. `slot` is the address of `ruby_current_ec`.
fn aarch64_thread_pointer(heap: Heap, pthread: u64, slot: u64) -> Option<u64> {
    // The vector is elsewhere in memory, and has an entry that points between `address` and `slot`.
    let points_to_vector = |&address: &u64| {
        let vector = heap.memory.word(address, 0).filter(|vector| !(pthread..=slot).contains(vector));
        let mut entries = (0..MAX_VECTOR_WORDS).map_while(|index| heap.nth_word(vector?, index));
        entries.any(|entry| address < entry && entry <= slot)
    };
    let end = slot.min(pthread.saturating_add(MAX_PTHREAD_BYTES));
    let address = (pthread..end).step_by(8).find(points_to_vector)?;
    // musl's `struct pthread` starts with its own address.
    let is_musl = heap.memory.word(pthread, 0)? == pthread;
    Some(if is_musl { address + 8 } else { address })
}
