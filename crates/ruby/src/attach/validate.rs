//! Finds a Ruby's structures by their shapes, which also proves its table.

use super::Attached;
use crate::code::Code;
use crate::objects::{ARRAY, DATA, Heap, Layout};
use beamsight_offsets::ruby::Field;
use beamsight_process::{Globals, Mappings, Memory};
use beamsight_runtime::{WalkMemory, Walker};
use beamsight_unwinder::ruby::{Frame, examine};
use beamsight_unwinder::{Stop, VmConfig, WalkConfig, WalkKind};

/// How far a patch release, an architecture or a libc may move a field that follows its own.
const MAX_SHIFT: u32 = 256;
/// How many of the oldest frames are searched for one with code.
const ROOT_FRAMES: u64 = 16;
/// `ISEQ_TYPE_PLAIN`
const LAST_TYPE: u64 = 8;
/// The stack changes while it is read, so it is walked up to this often.
const WALKS: usize = 64;

/// The words of the VM's globals that point to the heap, each after its address.
pub(super) fn pointers(globals: &Globals, mappings: &Mappings) -> Vec<(u64, u64)> {
    globals.iter().filter(|&(_, word)| word % 8 == 0 && !globals.contains(word) && mappings.is_readable(word)).collect()
}

/// Whether a string's pointer follows its length, and an array's its length and capacity. A young VM may
/// have none that is not embedded, so this is all that can be checked.
pub(super) fn has_whole_containers(layout: &Layout) -> bool {
    let follows = |pointer, length, distance| layout.offset(pointer) == layout.offset(length) + distance;
    follows(Field::StringPointer, Field::StringLength, 8) && follows(Field::ArrayPointer, Field::ArrayLength, 16)
}

/// The main thread, and the address of a word that holds a context of its Ractor.
pub(super) fn main_thread(heap: Heap, pointers: &[(u64, u64)]) -> Option<(u64, u64)> {
    if heap.layout.get(Field::VmMainThread).is_some() {
        let own = |vm| heap.word(vm, Field::VmMainThread).filter(|&main| heap.is_thread(main, vm));
        let main = pointers.iter().find_map(|&(_, vm)| own(vm))?;
        heap.thread_of(heap.word(main, Field::ThreadContext)?)?;
        return Some((main, main + heap.layout.offset(Field::ThreadContext)));
    }
    // Before 3.0 a global has the context that last held the GVL. Its thread may have ended and lost its stack,
    // but still leads into the VM's list, where the main thread is the first.
    let (global, thread) = pointers.iter().find_map(|&(address, context)| Some((address, heap.owner_of(context)?)))?;
    let vm = heap.word(thread, Field::ThreadVm)?;
    let head = heap.ring(thread).into_iter().find(|&node| !heap.is_thread(node, vm))?;
    let main = heap.memory.word(head, 0).filter(|&main| heap.is_thread(main, vm))?;
    heap.thread_of(heap.word(main, Field::ThreadContext)?).and(Some((main, global)))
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

/// It has an object and a native thread. The word with its status has flags that are set from the start, and no pointer.
pub(super) fn is_whole_thread(heap: Heap, main: u64, mappings: &Mappings) -> bool {
    let status = heap.memory.word(main, heap.layout.offset(Field::ThreadPriority) as u32 / 8 * 8);
    heap.word(main, Field::ThreadObject).and_then(|object| heap.flags(object, &[DATA])).is_some()
        && heap.native_thread(main).is_some_and(|id| mappings.is_readable(id))
        && status.is_some_and(|word| word != 0 && !mappings.is_readable(word))
}

/// The body of the oldest code on the main thread's stack, which no longer changes, and the addresses
/// of its first and last instructions, which are in the interpreter.
pub(super) fn oldest_code(vm: &Attached, memory: &dyn Memory) -> Option<(u64, [u64; 2])> {
    let heap = vm.heap(memory);
    let (context, size) = (heap.word(vm.threads.main, Field::ThreadContext)?, heap.layout.offset(Field::FrameSize));
    let end = heap
        .word(context, Field::ContextStack)?
        .checked_add(heap.word(context, Field::ContextStackSize)?.checked_mul(8)?)?;
    let bytes =
        end.checked_sub(heap.word(context, Field::ContextFrame)?).filter(|bytes| bytes.checked_rem(size) == Some(0))?;
    // A method in C has no code, and a block in C has something else in its place.
    let is_code = |iseq| {
        iseq != 0
            && examine(&vm.description().code, iseq, 0, 0, &mut Default::default(), &WalkMemory::new(memory)).is_ok()
    };
    let frames = (1..=ROOT_FRAMES.min(bytes / size)).map(|index| end - index * size);
    let (frame, iseq) = frames
        .filter_map(|frame| Some((frame, heap.word(frame, Field::FrameIseq)?)))
        .find(|&(_, iseq)| is_code(iseq))?;
    let lines = Code::read(heap, Frame { iseq, ..Frame::default() })?.lines;
    let has_flags = memory.word(heap.word(frame, Field::FrameEnvironment)?, 0)? & 1 == 1;
    (lines.is_whole() && lines.holds(heap.word(frame, Field::FramePc)?) && has_flags).then_some(())?;

    let body = heap.word(iseq, Field::IseqBody)?;
    (heap.half(body, Field::BodyType)? <= LAST_TYPE && heap.word(body, Field::BodyParent)? != iseq).then_some(())?;
    let (start, length) = (heap.word(body, Field::BodyCode)?, heap.half(body, Field::BodyLength)?);
    let instructions = [heap.nth(start, 0)?, heap.nth(start, length.checked_sub(1)?)?];
    vm.code.iter().any(|segment| segment.contains(&instructions[0])).then_some((body, instructions))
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

/// Whether the walk gives the oldest frames of the main thread whole lines, and a method the name of its
/// definition. With no method running that proves less, and passes.
pub(super) fn names_methods(vm: &Attached, memory: &dyn Memory) -> bool {
    let (heap, ruby) = (vm.heap(memory), vm.description());
    let mut walker = Walker::new(Box::new(WalkConfig {
        kind: WalkKind::Ruby,
        vm: VmConfig { ruby, ..VmConfig::default() },
        ..WalkConfig::default()
    }));
    (0..WALKS).any(|_| {
        let raw = walker.process(memory, vm.threads.main);
        let frames = raw.vm.as_chunks().0.iter().rev().take(ROOT_FRAMES as usize).map(|&words| Frame::unpack(words));
        let all = Vec::from_iter(frames.map(|frame| (frame, Code::read_proved(heap, &ruby.code, frame, 0))));
        let has_methods = all.iter().any(|(frame, _)| frame.method != 0 || frame.iseq == 0);
        let named = Vec::from_iter(all.iter().filter_map(|(frame, code)| Some((frame, code.as_ref()?))));
        let in_ruby = || named.iter().map(|(_, code)| code).filter(|code| code.is_method);
        let is_right = |code: &&Code| {
            code.is_own_method
                && code.lines.has_call()
                && code.path.as_ref().is_some_and(|path| !code.name.ends_with(&**path))
        };
        raw.header.vm_stop != Stop::RubyThreadUnreadable.code()
            && named.iter().all(|(_, code)| code.path.is_none() || code.lines.is_whole())
            && (!has_methods || named.iter().any(|(frame, _)| frame.method != 0))
            && (in_ruby().any(is_right) || (in_ruby().count() == 0 && all.iter().all(|(_, code)| code.is_some())))
    })
}

/// The counts of minor and of major collections stand in a row, shortly before their sum and just after a time in seconds.
pub(super) fn major_count(memory: &dyn Memory, count: u64) -> Option<u64> {
    const BEFORE: usize = 32;
    let start = count.checked_sub(8 * BEFORE as u64)?;
    let words = memory.words(start, BEFORE + 1)?;
    let is_it = |&[time, minor, major]: &[u64; 3]| {
        (time == 0 || (1e-7..1e9).contains(&f64::from_bits(time)))
            && minor != 0
            && minor.checked_add(major) == Some(words[BEFORE])
    };
    let mut found = (0..).zip(words[..BEFORE].array_windows()).filter(|(_, three)| is_it(three));
    // With only major collections so far, their count would pass for that of the minor ones, but for the time before it.
    let (index, _) = found.next().filter(|(_, [time, _, major])| *time != 0 || *major != 0)?;
    found.next().is_none().then_some(start + 8 * (index + 2))
}
