//! Where a thread has its name.
//!
//! After its root fiber a thread has a `jmp_buf` up to 3.0, then a scheduler and a small count from 3.0, and
//! then the name. The kind of `jmp_buf` is the build's choice. It holds registers, which may pass for `nil` or
//! a string, so only the places that can follow one are tried.

use crate::ruby::objects::{Heap, OBJECT, STRING, is_nil};
use beamsight_offsets::ruby::Field;
use beamsight_unwinder::ruby::MAX_THREAD_BYTES;
use std::ops::Range;

/// The size of what `__builtin_setjmp` fills. Its second word is the address at which to resume.
const COMPILER_BUFFER: u32 = 40;
/// Those of glibc and musl, on x86_64 and on aarch64. Each ends in a long signal mask, which Ruby leaves zero.
const LIBC_BUFFERS: [u32; 2] = [200, 312];
const SCHEDULER_BYTES: u32 = 16;

/// `code` is the VM's machine code.
pub(super) fn find(heap: Heap, main: u64, code: &[Range<u64>]) -> Option<u32> {
    let word = |offset| heap.memory.word(main, offset);
    let holds = |offset, kind| word(offset).is_some_and(|it| is_nil(it) || heap.flags(it, &[kind]).is_some());
    let buffer = heap.layout.get(Field::ThreadRootFiber).filter(|&it| it < MAX_THREAD_BYTES as u32)? + 8;
    let resume = word(buffer + 8)?;
    let is_compilers = resume == 0 || code.iter().any(|segment| segment.contains(&resume));
    let has_scheduler = heap.layout.get(Field::VmRactors).is_some();

    let sizes = [has_scheduler.then_some(0), is_compilers.then_some(COMPILER_BUFFER)].into_iter().flatten();
    let mut places = sizes.chain(LIBC_BUFFERS).map(|size| buffer + size).filter_map(|after| match has_scheduler {
        true => {
            (holds(after, OBJECT) && heap.memory.number(main, after + 8, 4)? <= 1).then_some(after + SCHEDULER_BYTES)
        }
        false => Some(after),
    });
    places.find(|&name| holds(name, STRING)).filter(|&name| name < MAX_THREAD_BYTES as u32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ruby::objects::Layout;
    use crate::target::Image;
    use beamsight_offsets::ruby::{Minor, Table};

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
            let compilers = vec![register, CODE.start, register, register, register];
            let libcs = |registers| [vec![register; registers], vec![0; 17]].concat();
            for buffer in [compilers, libcs(8), libcs(22), vec![0; 5], vec![0; 25], vec![0; 39]] {
                assert_eq!(found(Minor(2, 6), &[&buffer[..], &[name]].concat()), Some(buffer.len()));
                assert_eq!(found(Minor(3, 0), &[&buffer[..], &[NIL, 1, name]].concat()), Some(buffer.len() + 2));
            }
        }
    }

    #[test]
    fn the_name_follows_the_scheduler_or_is_not_found() {
        assert_eq!(found(Minor(3, 1), &[NIL, 1, A_STRING]), Some(2));
        assert_eq!(found(Minor(3, 1), &[NIL, 1, 0, A_STRING]), None);
    }
}
