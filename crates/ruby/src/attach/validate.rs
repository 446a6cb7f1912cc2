//! Finds a Ruby's structures by what they look like, which also validates the offset table: with wrong offsets,
//! nothing looks right.

use super::attached::{Attached, Instructions};
use crate::code::{Code, iseq_type};
use crate::objects::{Heap, Layout, T_ARRAY, T_DATA};
use beamsight_offsets::ruby::Field;
use beamsight_process::{Globals, Mappings, Memory};
use beamsight_runtime::{WalkMemory, Walker};
use beamsight_unwinder::ruby::{self, Frame, Scratch, examine};
use beamsight_unwinder::{Stop, VmConfig, WalkConfig, WalkKind};

/// How many bytes a field may be from its offset in the table, if it comes after fields whose size depends on the patch
/// release, the architecture or the libc.
const MAX_SHIFT: u32 = 256;
/// How many of the main thread's oldest frames are examined.
const ROOT_FRAMES: u64 = 16;
/// The stack changes while it is read, so it is walked up to this many times.
const MAX_WALKS: usize = 64;

/// A global variable of the VM that points to the heap.
#[derive(Clone, Copy)]
pub(super) struct GlobalPointer {
    address: u64,
    value: u64,
}

pub(super) struct MainThread {
    pub address: u64,
    /// The address of a word that holds an execution context of the main Ractor. See [`ruby::Config::first_context`].
    pub first_context: u64,
}

/// The oldest iseq on the main thread's stack. It stays there, so it does not change while it is read.
pub(super) struct OldestIseq {
    pub body: u64,
    pub instructions: Instructions,
}

/// The candidates for the searches below: each word of the VM's globals that points to other readable memory.
pub(super) fn global_pointers(globals: &Globals, mappings: &Mappings) -> Vec<GlobalPointer> {
    let is_pointer = |value: u64| value.is_multiple_of(8) && !globals.contains(value) && mappings.is_readable(value);
    let words = globals.iter().map(|(address, value)| GlobalPointer { address, value });
    words.filter(|word| is_pointer(word.value)).collect()
}

/// Whether the table has a string's pointer just after its length, and an array's pointer just after its length and
/// capacity. Nothing more can be checked, since all the strings and arrays of a young VM may be embedded.
pub(super) fn has_plausible_strings_and_arrays(layout: &Layout) -> bool {
    let follows = |pointer, length, distance| layout.offset(pointer) == layout.offset(length) + distance;
    follows(Field::StringPointer, Field::StringLength, 8) && follows(Field::ArrayPointer, Field::ArrayLength, 16)
}

pub(super) fn find_main_thread(heap: Heap, pointers: &[GlobalPointer]) -> Option<MainThread> {
    let main = if heap.layout.get(Field::VmMainThread).is_some() {
        // From 3.0 a global points to the VM, which points to the main thread.
        let main_of = |vm| heap.word(vm, Field::VmMainThread).filter(|&main| heap.is_thread(main, vm));
        let address = pointers.iter().find_map(|global| main_of(global.value))?;
        MainThread { address, first_context: address + heap.layout.offset(Field::ThreadContext) }
    } else {
        // Before 3.0 a global points to the context that last held the GVL. Its thread may have ended and lost its
        // stack, but still leads into the VM's list of threads, in which the main thread is the first.
        let (global, thread) = pointers.iter().find_map(|global| Some((global, heap.thread_of(global.value)?)))?;
        let vm = heap.word(thread, Field::ThreadVm)?;
        let head = heap.list_head(thread, vm)?;
        let address = heap.memory.word(head, 0).filter(|&first| heap.is_thread(first, vm))?;
        MainThread { address, first_context: global.address }
    };
    let context = heap.word(main.address, Field::ThreadContext)?;
    heap.thread_of_live(context).is_some().then_some(main)
}

/// The address of the global that points to the symbol table. The table is recognised by two operators, since the `ID`
/// of an operator of one character is that character's code.
pub(super) fn find_symbols(heap: Heap, pointers: &[GlobalPointer]) -> Option<u64> {
    let is_symbol_table = |chunks| {
        ["!", "+"].into_iter().all(|name| heap.symbol_in(chunks, name.as_bytes()[0].into()).as_deref() == Some(name))
    };
    pointers.iter().find(|global| is_symbol_table(global.value)).map(|global| global.address)
}

/// The offsets within [`MAX_SHIFT`] of `expected`, the nearest first.
fn offsets_near(expected: u32) -> impl Iterator<Item = u32> {
    (0..=MAX_SHIFT)
        .step_by(8)
        .flat_map(move |shift| [expected.checked_add(shift), expected.checked_sub(shift)])
        .flatten()
}

/// How many bytes the later fields of a thread are from their offsets in the table. It is measured by the two fields
/// for pending interrupts, which are two arrays in a row.
pub(super) fn find_thread_shift(heap: Heap, main: u64) -> Option<i32> {
    let is_array = |offset| heap.memory.word(main, offset).is_some_and(|value| heap.has_type(value, T_ARRAY));
    let expected = heap.layout.get(Field::ThreadInterrupts)?;
    let found = offsets_near(expected).find(|&offset| is_array(offset) && is_array(offset + 8))?;
    Some(found as i32 - expected as i32)
}

/// Whether the main thread has a `Thread` object, a native thread and a status where the layout says. The word with the
/// status also has flags that are set from the start, so it is neither 0 nor a pointer.
pub(super) fn has_plausible_thread(heap: Heap, main: u64, mappings: &Mappings) -> bool {
    let status_word = heap.memory.word(main, heap.layout.offset(Field::ThreadPriority) as u32 / 8 * 8);
    heap.word(main, Field::ThreadObject).is_some_and(|object| heap.has_type(object, T_DATA))
        && heap.pthread_of(main).is_some_and(|pthread| mappings.is_readable(pthread))
        && status_word.is_some_and(|word| word != 0 && !mappings.is_readable(word))
}

/// Finds the oldest frame of the main thread that has an iseq, and validates the offsets of frames and iseqs on it.
pub(super) fn find_oldest_iseq(vm: &Attached, memory: &dyn Memory) -> Option<OldestIseq> {
    let heap = vm.heap(memory);
    let frame_size = heap.layout.offset(Field::FrameSize);
    let context = heap.word(vm.threads.main, Field::ThreadContext)?;
    let stack = heap.word(context, Field::ContextStack)?;
    let stack_end = stack.checked_add(heap.word(context, Field::ContextStackSize)?.checked_mul(8)?)?;
    // Control frames grow down from the end of the VM stack.
    let used_bytes = stack_end.checked_sub(heap.word(context, Field::ContextFrame)?)?;
    if used_bytes.checked_rem(frame_size) != Some(0) {
        return None;
    }

    // A method in C has no iseq, and a block in C has something else in that field.
    let layout = vm.walk_config().code;
    let is_iseq =
        |iseq| iseq != 0 && examine(&layout, iseq, 0, 0, &mut Scratch::default(), &WalkMemory::new(memory)).is_ok();
    let frames = (1..=ROOT_FRAMES.min(used_bytes / frame_size)).map(|index| stack_end - index * frame_size);
    let (frame, iseq) = frames
        .filter_map(|frame| Some((frame, heap.word(frame, Field::FrameIseq)?)))
        .find(|&(_, iseq)| is_iseq(iseq))?;

    let lines = Code::read(heap, Frame { iseq, ..Frame::default() })?.lines;
    // An environment starts with its flags, which are tagged as an integer.
    let has_environment = memory.word(heap.word(frame, Field::FrameEnvironment)?, 0)? & 1 == 1;
    if !(lines.is_consistent() && lines.holds(heap.word(frame, Field::FramePc)?) && has_environment) {
        return None;
    }

    let body = heap.word(iseq, Field::IseqBody)?;
    if heap.half_word(body, Field::BodyType)? > iseq_type::PLAIN || heap.word(body, Field::BodyParent)? == iseq {
        return None;
    }
    let start = heap.word(body, Field::BodyCode)?;
    let length = heap.half_word(body, Field::BodyLength)?;
    let instructions =
        Instructions { first: heap.nth_word(start, 0)?, leave: heap.nth_word(start, length.checked_sub(1)?)? };
    let is_in_vm = vm.machine_code.iter().any(|segment| segment.contains(&instructions.first));
    is_in_vm.then_some(OldestIseq { body, instructions })
}

/// Completes the layout with what it takes to name classes. The label of the iseq with this `body` is a `String`, so
/// the layout is right if it gives that name to the label's class, and to the singleton class of that class.
pub(super) fn layout_with_classes(heap: Heap, main: u64, body: u64) -> Option<Layout> {
    let vm = heap.word(main, Field::ThreadVm)?;
    let string_class = heap.class_of(heap.word(body, Field::BodyLabel)?)?;
    let try_shapes = |shapes| {
        let mut layout = Layout { shapes, ..heap.layout.clone() };
        layout.hidden_variables =
            Heap { layout: &layout, ..heap }.find_hidden_variables(string_class).unwrap_or_default();
        let heap = Heap { layout: &layout, ..heap };
        let of_instances = heap.qualifier(string_class)?;
        let of_singleton = heap.qualifier(heap.class_of(string_class)?)?;
        (of_instances == "String#" && of_singleton == "String.").then_some(layout)
    };
    match heap.layout.get(Field::VmShapes) {
        Some(expected) => offsets_near(expected).find_map(|offset| try_shapes(heap.memory.word(vm, offset)?)),
        None => try_shapes(0),
    }
}

/// Runs the real walk on the main thread, and says whether its oldest frames can be named. This validates the offsets
/// of method entries and definitions. If no method is running, less is validated, and the table passes.
pub(super) fn can_name_methods(vm: &Attached, memory: &dyn Memory) -> bool {
    let ruby = vm.walk_config();
    let mut walker = Walker::new(Box::new(WalkConfig {
        kind: WalkKind::Ruby,
        vm: VmConfig { ruby, ..VmConfig::default() },
        ..WalkConfig::default()
    }));
    (0..MAX_WALKS).any(|_| {
        let raw = walker.process(memory, vm.threads.main);
        let oldest = raw.vm.as_chunks().0.iter().rev().take(ROOT_FRAMES as usize).map(|&words| Frame::unpack(words));
        let are_named = are_named_plausibly(vm.heap(memory), &ruby.code, &Vec::from_iter(oldest));
        are_named && raw.header.vm_stop != Stop::RubyThreadUnreadable.code()
    })
}

fn are_named_plausibly(heap: Heap, layout: &ruby::Code, frames: &[Frame]) -> bool {
    let read = |&frame: &Frame| Some((frame, Code::read_validated(heap, layout, frame, 0)?));
    let named: Vec<(Frame, Code)> = frames.iter().filter_map(read).collect();

    // Every iseq must have a consistent table of lines.
    if named.iter().any(|(_, code)| code.path.is_some() && !code.lines.is_consistent()) {
        return false;
    }
    // If methods are running, at least one method entry must have been read.
    let has_methods = frames.iter().any(|frame| frame.method != 0 || frame.iseq == 0);
    if has_methods && named.iter().all(|(frame, _)| frame.method == 0) {
        return false;
    }
    let ruby_methods = Vec::from_iter(named.iter().map(|(_, code)| code).filter(|code| code.is_method));
    if ruby_methods.is_empty() {
        return named.len() == frames.len();
    }
    // At least one method in Ruby must have the name of its definition, the `call` event, and a path that is not its
    // name.
    ruby_methods.iter().any(|code| {
        code.matches_method_entry
            && code.lines.has_call_event()
            && code.path.as_ref().is_some_and(|path| !code.name.ends_with(&**path))
    })
}
