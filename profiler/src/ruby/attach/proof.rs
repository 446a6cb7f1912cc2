//! Finds a Ruby's structures by their shapes, which also proves its table.

use super::Attached;
use crate::ruby::code::{Code, method_name};
use crate::ruby::objects::{ARRAY, Heap, Layout, OBJECT, STRING, is_nil};
use crate::sample::{Outside, Walker};
use crate::target::{Globals, Mappings, Source};
use beamsight_offsets::ruby::Field;
use beamsight_unwinder::ruby::{Frame, MAX_THREAD_BYTES, examine};
use beamsight_unwinder::{Runtime, Subject};
use std::ops::Range;

/// How far a patch release, an architecture or a libc may move a field that follows its own.
const MAX_SHIFT: u32 = 256;
/// How many of the oldest frames are searched for one with code.
const ROOT_FRAMES: u64 = 8;
/// The stack changes while it is read, so it is walked up to this often.
const WALKS: usize = 64;

/// The words of the VM's globals that point to the heap, each after its address.
pub(super) fn pointers(globals: &Globals, mappings: &Mappings) -> Vec<(u64, u64)> {
    globals.iter().filter(|&(_, word)| word % 8 == 0 && !globals.contains(word) && mappings.is_readable(word)).collect()
}

/// The main thread, and the address of a word that holds a context of its Ractor.
pub(super) fn main_thread(heap: Heap, pointers: &[(u64, u64)]) -> Option<(u64, u64)> {
    if heap.layout.get(Field::VmMainThread).is_some() {
        let own = |vm| heap.word(vm, Field::VmMainThread).filter(|&main| heap.is_thread(main, vm));
        let main = pointers.iter().find_map(|&(_, vm)| own(vm))?;
        heap.thread_of(heap.word(main, Field::ThreadContext)?)?;
        return Some((main, main + heap.layout.offset(Field::ThreadContext)));
    }
    // Before 3.0 a global has the context that holds the GVL, and the main thread is the first in the VM's list.
    let (global, thread) = pointers.iter().find_map(|&(address, context)| Some((address, heap.thread_of(context)?)))?;
    let vm = heap.word(thread, Field::ThreadVm)?;
    let head = heap.ring(thread).into_iter().find(|&node| !heap.is_thread(node, vm))?;
    Some((heap.memory.word(head, 0).filter(|&main| heap.is_thread(main, vm))?, global))
}

/// The address of the symbols' table. The `ID` of an operator of one character is that character.
pub(super) fn symbols(heap: Heap, pointers: &[(u64, u64)]) -> Option<u64> {
    let is_it = |chunks| {
        ["!", "+"].into_iter().all(|name| heap.symbol_in(chunks, name.as_bytes()[0].into()).as_deref() == Some(name))
    };
    pointers.iter().find(|&&(_, word)| is_it(word)).map(|&(address, _)| address)
}

/// Offsets near `expected`, the nearest first.
fn near(expected: u32) -> impl Iterator<Item = u32> {
    (0..=MAX_SHIFT)
        .step_by(8)
        .flat_map(move |shift| [expected.checked_add(shift), expected.checked_sub(shift)])
        .flatten()
}

/// How far the later fields of a thread have moved. Its interrupts are two arrays in a row.
pub(super) fn thread_shift(heap: Heap, main: u64) -> Option<i32> {
    let is_array = |offset| heap.memory.word(main, offset).and_then(|value| heap.flags(value, &[ARRAY])).is_some();
    let expected = heap.layout.get(Field::ThreadInterrupts)?;
    near(expected).find(|&offset| is_array(offset) && is_array(offset + 8)).map(|found| found as i32 - expected as i32)
}

/// A thread's name follows a mutex and a `jmp_buf`, whose sizes differ. It is the first field after
/// them that is `nil` or a string, but from 3.0 comes after a scheduler and a small count.
pub(super) fn thread_name(heap: Heap, main: u64) -> Option<u32> {
    let holds =
        |offset, kind| heap.memory.word(main, offset).is_some_and(|it| is_nil(it) || heap.flags(it, &[kind]).is_some());
    let follows_scheduler = |offset: u32| {
        holds(offset - 16, OBJECT) && heap.memory.number(main, offset - 8, 4).is_some_and(|count| count <= 1)
    };
    let has_scheduler = heap.layout.get(Field::VmRactors).is_some();
    let mut offsets = (heap.layout.get(Field::ThreadInterrupts)? + 16..MAX_THREAD_BYTES as u32).step_by(8);
    offsets.find(|&offset| holds(offset, STRING) && (!has_scheduler || follows_scheduler(offset)))
}

/// The body of the oldest code on the main thread's stack, which no longer changes, and the addresses
/// of its first and last instructions, which are in the interpreter.
pub(super) fn oldest_code(vm: &Attached, memory: &dyn Source, code: &[Range<u64>]) -> Option<(u64, [u64; 2])> {
    let heap = vm.heap(memory);
    let (context, size) = (heap.word(vm.threads.main, Field::ThreadContext)?, heap.layout.offset(Field::FrameSize));
    let end = heap
        .word(context, Field::ContextStack)?
        .checked_add(heap.word(context, Field::ContextStackSize)?.checked_mul(8)?)?;
    let bytes =
        end.checked_sub(heap.word(context, Field::ContextFrame)?).filter(|bytes| bytes.checked_rem(size) == Some(0))?;
    let frame = (1..=ROOT_FRAMES.min(bytes / size))
        .map(|index| end - index * size)
        .find(|&frame| heap.word(frame, Field::FrameIseq) != Some(0))?;

    let iseq = heap.word(frame, Field::FrameIseq)?;
    examine(&vm.description().code, iseq, 0, &mut Default::default(), &Outside::new(memory)).ok()?;
    let lines = Code::read(heap, Frame { iseq, ..Frame::default() })?.lines;
    let has_flags = memory.word(heap.word(frame, Field::FrameEnvironment)?, 0)? & 1 == 1;
    (lines.is_whole() && lines.holds(heap.word(frame, Field::FramePc)?) && has_flags).then_some(())?;

    let body = heap.word(iseq, Field::IseqBody)?;
    let (start, length) = (heap.word(body, Field::BodyCode)?, heap.half(body, Field::BodyLength)?);
    let instructions = [heap.nth(start, 0)?, heap.nth(start, length.checked_sub(1)?)?];
    code.iter().any(|segment| segment.contains(&instructions[0])).then_some((body, instructions))
}

/// The layout with what it takes to name classes. A label is a `String`, which shows that they are named rightly.
pub(super) fn with_classes(heap: Heap, main: u64, body: u64) -> Option<Layout> {
    let (vm, string) = (heap.word(main, Field::ThreadVm)?, heap.class_of(heap.word(body, Field::BodyLabel)?)?);
    let fitting = |shapes| {
        let mut layout = Layout { shapes, ..heap.layout.clone() };
        layout.hidden_names = Heap { layout: &layout, ..heap }.hidden_names(string).unwrap_or_default();
        let heap = Heap { layout: &layout, ..heap };
        ([heap.qualifier(string)?, heap.qualifier(heap.class_of(string)?)?] == ["String#", "String."]).then_some(layout)
    };
    match heap.layout.get(Field::VmShapes) {
        Some(expected) => near(expected).find_map(|offset| fitting(heap.memory.word(vm, offset)?)),
        None => fitting(0),
    }
}

/// Whether the walk names a method of the main thread as its definition does. One with no method running proves nothing, and passes.
pub(super) fn names_methods(vm: &Attached, memory: &dyn Source) -> bool {
    let (heap, ruby) = (vm.heap(memory), vm.description());
    let mut walker = Walker::new(Box::new(Subject { runtime: Runtime::Ruby, ruby, ..Subject::default() }));
    let is_right = |frame: Frame| {
        let (code, name) = Code::read_proved(heap, &ruby.code, frame).zip(method_name(heap, frame.method))?;
        // A method that `define_method` made is named as its block.
        (code.lines.is_whole() || frame.iseq == 0)
            .then_some(code.name.ends_with(&crate::profile::printable(&name)) || code.name.starts_with("block "))
    };
    (0..WALKS).any(|_| {
        let raw = walker.process(memory, vm.threads.main);
        let frames = raw.vm.as_chunks().0.iter().rev().map(|&words| Frame::unpack(words));
        let mut methods = frames.filter(|frame| frame.method != 0 || frame.iseq == 0).peekable();
        raw.header.vm_stop != beamsight_unwinder::Stop::RubyThreadUnreadable.code()
            && (methods.peek().is_none()
                || methods.take(ROOT_FRAMES as usize).any(|frame| is_right(frame) == Some(true)))
    })
}
