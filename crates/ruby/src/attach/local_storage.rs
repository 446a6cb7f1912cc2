//! Where each thread has its `ruby_current_ec`.
//!
//! A file that is loaded at the start has its thread-local storage at one distance from every thread's
//! pointer. That depends on the build and on the other libraries, so it is found in the main thread.

use crate::objects::Heap;
use beamsight_offsets::Arch;

/// Allocators and other libraries can put this much in between.
const MAX_DISTANCE: u64 = 256 << 10;
/// No libc has a larger `struct pthread`.
const MAX_PTHREAD_BYTES: u64 = 4096;
/// How much of a dynamic thread vector is searched.
const VECTOR_WORDS: u64 = 32;

pub(super) struct LocalStorage {
    /// From the thread pointer.
    pub slot: u64,
    /// From a `pthread_t` to the thread pointer.
    pub pthread_size: u64,
}

/// `None` if the VM was loaded by `dlopen`.
pub(super) fn find(arch: Arch, heap: Heap, main: u64) -> Option<LocalStorage> {
    let pthread = heap.native_thread(main)?;
    // It is below the thread pointer on x86_64, and above it on aarch64.
    let step: i64 = if arch == Arch::X86_64 { -8 } else { 8 };
    let places = (1..MAX_DISTANCE as i64 / 8).map(|index| pthread.wrapping_add_signed(index * step));
    let mut words = places.map_while(|place| Some((place, heap.memory.word(place, 0)?)));
    let (slot, _) = words.find(|&(_, word)| word != 0 && heap.thread_of(word) == Some(main))?;
    let pointer = if arch == Arch::X86_64 { pthread } else { end_of_pthread(heap, pthread, slot)? };
    Some(LocalStorage { slot: slot.wrapping_sub(pointer), pthread_size: pointer - pthread })
}

/// From the thread pointer to the thread's id, which a libc keeps in its `struct pthread`, also across `fork`.
/// `pid` is the main thread's id in its own namespace. That is often 1, as other words are, so it is not searched for.
pub(super) fn thread_id_slot(arch: Arch, heap: Heap, main: u64, pid: u32, pthread_size: u64) -> Option<u64> {
    // glibc's, and musl's.
    let places: [u32; 2] = if arch == Arch::X86_64 { [720, 48] } else { [208, 32] };
    let pthread = heap.native_thread(main).filter(|_| arch == Arch::X86_64 || pthread_size != 0)?;
    let place = places.into_iter().find(|&place| heap.memory.number(pthread, place, 4) == Some(pid.into()))?;
    Some(u64::from(place).wrapping_sub(pthread_size))
}

/// The dynamic thread vector lists each file's storage. glibc has its address at the thread pointer, and musl,
/// whose `struct pthread` starts with its own address, just below.
fn end_of_pthread(heap: Heap, pthread: u64, slot: u64) -> Option<u64> {
    let holds_vector = |&place: &u64| {
        let vector = heap.memory.word(place, 0).filter(|vector| !(pthread..=slot).contains(vector));
        let mut entries = (0..VECTOR_WORDS).map_while(|index| heap.nth(vector?, index));
        entries.any(|entry| place < entry && entry <= slot)
    };
    let place = (pthread..slot.min(pthread.saturating_add(MAX_PTHREAD_BYTES))).step_by(8).find(holds_vector)?;
    Some(if heap.memory.word(pthread, 0)? == pthread { place + 8 } else { place })
}
