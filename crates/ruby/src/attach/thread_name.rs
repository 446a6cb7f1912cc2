//! Where a thread has its name.
//!
//! After its root fiber a thread has a `jmp_buf` up to 3.0, then a scheduler and a small count from 3.0, and
//! then the name. The sizes of that buffer and of an earlier mutex are the build's choice, so the name is
//! searched for. Saved registers may pass for `nil` or a string, so it is known by what stands before it.

use crate::objects::{Heap, OBJECT, STRING, is_nil};
use beamsight_offsets::ruby::Field;
use beamsight_unwinder::ruby::MAX_THREAD_BYTES;
use std::ops::Range;

/// The smallest `jmp_buf`, which `__builtin_setjmp` fills.
const BUFFER_WORDS: u32 = 5;

/// `code` is the VM's machine code.
pub(super) fn find(heap: Heap, main: u64, code: &[Range<u64>]) -> Option<u32> {
    let holds =
        |offset, kind| heap.memory.word(main, offset).is_some_and(|it| is_nil(it) || heap.flags(it, &[kind]).is_some());
    let root_fiber = heap.layout.get(Field::ThreadRootFiber)?.max(16);
    let follows_scheduler =
        |name: u32| holds(name - 16, OBJECT) && heap.memory.number(main, name - 8, 4).is_some_and(|count| count <= 1);
    let follows_buffer = |name: u32| {
        let start = name.checked_sub(8 * BUFFER_WORDS).filter(|&start| start >= root_fiber);
        let words = start.and_then(|start| heap.memory.words(main.checked_add(start.into())?, BUFFER_WORDS as usize));
        words.is_some_and(|words| ends_buffer(&words, code))
    };
    let has_scheduler = heap.layout.get(Field::VmRactors).is_some();
    let mut offsets = (root_fiber..MAX_THREAD_BYTES as u32).step_by(8);
    offsets
        .find(|&name| holds(name, STRING) && if has_scheduler { follows_scheduler(name) } else { follows_buffer(name) })
}

/// A libc's ends in a signal mask, which Ruby leaves zero. The compiler's has the address at which to resume second.
fn ends_buffer(words: &[u64], code: &[Range<u64>]) -> bool {
    words.iter().all(|&word| word == 0) || code.iter().any(|segment| segment.contains(&words[1]))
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
        let layout = Layout { offsets, symbols: None, shapes: 0, hidden_names: Default::default() };
        let start = layout.offset(Field::ThreadRootFiber) as usize + 8;
        let mut image = Image { start: THREAD, bytes: vec![0; 0x1000] };
        let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        image.bytes[start..][..bytes.len()].copy_from_slice(&bytes);
        image.bytes[(A_STRING - THREAD) as usize] = STRING as u8;
        find(Heap { layout: &layout, memory: &image }, THREAD, &[CODE]).map(|name| (name as usize - start) / 8)
    }

    #[test]
    fn no_saved_register_is_taken_for_the_name() {
        for (register, name) in [(NIL, NIL), (A_STRING, NIL), (NIL, A_STRING)] {
            let compilers = vec![register, CODE.start, register, 0, 0];
            // Some builds reserve a libc's, and fill it as the compiler does.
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
