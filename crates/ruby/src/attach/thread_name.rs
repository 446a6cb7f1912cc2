//! Finds the offset of the name in a thread's structure.
//!
//! After its root fiber a thread has these fields: up to 3.0 a `jmp_buf`, from 3.0 a fiber scheduler and a small count,
//! and then the name. The sizes of that buffer and of an earlier mutex depend on the build, so no table can have the
//! offset, and it is searched for in the main thread. The name is `nil` or a string. A register that is saved in the
//! `jmp_buf` may look the same, so the name is recognised by the fields that come before it.

use crate::objects::{Heap, T_OBJECT, T_STRING, is_nil};
use beamsight_offsets::ruby::Field;
use beamsight_unwinder::ruby::MAX_THREAD_BYTES;
use std::ops::Range;

/// The size of the smallest `jmp_buf`, which is the one that `__builtin_setjmp` fills.
const JMP_BUF_WORDS: u32 = 5;
/// How many bytes before the name the fiber scheduler is.
const SCHEDULER_TO_NAME: u32 = 16;
/// How many bytes before the name the 32-bit count is. It is 0 or 1.
const COUNT_TO_NAME: u32 = 8;

/// `machine_code` has the code segments of the file that holds the VM.
pub(super) fn find(heap: Heap, main: u64, machine_code: &[Range<u64>]) -> Option<u32> {
    // A wrong table must not make the subtractions below overflow.
    let root_fiber = heap.layout.get(Field::ThreadRootFiber)?.max(SCHEDULER_TO_NAME);
    let is_nil_or = |object_type, offset| {
        heap.memory.word(main, offset).is_some_and(|value| is_nil(value) || heap.has_type(value, object_type))
    };
    let follows_scheduler = |name: u32| {
        is_nil_or(T_OBJECT, name - SCHEDULER_TO_NAME)
            && heap.memory.number(main, name - COUNT_TO_NAME, 4).is_some_and(|count| count <= 1)
    };
    let follows_jmp_buf = |name: u32| {
        let start = name.checked_sub(8 * JMP_BUF_WORDS).filter(|&start| start >= root_fiber);
        let words = start.and_then(|start| heap.memory.words(main.checked_add(start.into())?, JMP_BUF_WORDS as usize));
        words.is_some_and(|words| is_end_of_jmp_buf(&words, machine_code))
    };
    // The fiber scheduler came in the same version as Ractors.
    let has_scheduler = heap.layout.has_ractors();
    (root_fiber..MAX_THREAD_BYTES as u32).step_by(8).find(|&name| {
        is_nil_or(T_STRING, name) && if has_scheduler { follows_scheduler(name) } else { follows_jmp_buf(name) }
    })
}

/// A libc's `jmp_buf` ends in a signal mask, which Ruby leaves zero. In the compiler's `jmp_buf`, the second word is
/// the address at which to resume.
fn is_end_of_jmp_buf(words: &[u64], machine_code: &[Range<u64>]) -> bool {
    words.iter().all(|&word| word == 0) || machine_code.iter().any(|segment| segment.contains(&words[1]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Layout;
    use beamsight_offsets::ruby::{Minor, Table};
    use beamsight_process::Image;

    const THREAD: u64 = 0x1000;
    const A_STRING: u64 = 0x1800;
    const CODE: Range<u64> = 0x9000..0xa000;
    const NIL: u64 = 8;

    /// Which of the words after the root fiber is taken for the name.
    fn found(version: Minor, words: &[u64]) -> Option<usize> {
        let offsets = Table::built_in().into_iter().find(|table| table.version == version).unwrap().offsets;
        let layout = Layout::new(offsets);
        let start = layout.offset(Field::ThreadRootFiber) as usize + 8;
        let mut image = Image { start: THREAD, bytes: vec![0; 0x1000] };
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        image.bytes[start..][..bytes.len()].copy_from_slice(&bytes);
        image.bytes[(A_STRING - THREAD) as usize] = T_STRING as u8;
        find(Heap { layout: &layout, memory: &image }, THREAD, &[CODE]).map(|name| (name as usize - start) / 8)
    }

    #[test]
    fn no_saved_register_is_taken_for_the_name() {
        for (register, name) in [(NIL, NIL), (A_STRING, NIL), (NIL, A_STRING)] {
            let compilers = vec![register, CODE.start, register, 0, 0];
            // Some builds reserve room for a libc's buffer, but fill it as the compiler does.
            let padded = [&compilers[..], &[0; 20]].concat();
            let libcs = |registers| [vec![register; registers], vec![0; 17]].concat();
            for buffer in [compilers, padded, libcs(8), libcs(22), vec![0; 5], vec![0; 25], vec![0; 39]] {
                // aarch64's mutex is a word longer.
                for before in [buffer.clone(), [&[0], &buffer[..]].concat()] {
                    assert_eq!(found(Minor(2, 6), &[&before[..], &[name]].concat()), Some(before.len()));
                    assert_eq!(found(Minor(3, 0), &[&before[..], &[NIL, 1, name]].concat()), Some(before.len() + 2));
                }
            }
        }
    }

    #[test]
    fn the_name_follows_the_scheduler_or_is_not_found() {
        assert_eq!(found(Minor(3, 1), &[NIL, 1, A_STRING]), Some(2));
        assert_eq!(found(Minor(3, 1), &[NIL, 1, 0, A_STRING]), None);
    }
}
