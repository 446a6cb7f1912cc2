//! What attaching has found out about a Ruby, and the [`Config`] that passes it on to the walk.

use super::collector::Collector;
use crate::objects::Heap;
use crate::threads::Threads;
use beamsight_offsets::ruby::{Banner, Field};
use beamsight_process::Memory;
use beamsight_unwinder::Span;
use beamsight_unwinder::ruby::{Code, Config};
use std::ops::Range;

/// A Ruby whose structures have been found, and whose offset table has been validated.
pub struct Attached {
    pub(crate) banner: Banner,
    pub(crate) table_name: String,
    /// A message for the user about each feature that this Ruby must do without.
    pub(crate) notices: Vec<String>,
    pub(crate) threads: Threads,
    /// See [`Config::context_slot`].
    pub(crate) context_slot: Option<u64>,
    /// See [`Config::first_context`].
    pub(super) first_context: u64,
    /// The distance from a `pthread_t` to the thread pointer. It is 0 if there is no `context_slot`: the walk needs the
    /// exact thread pointer only to reach that slot.
    pub(crate) pthread_size: u64,
    /// See [`beamsight_unwinder::WalkConfig::thread_id_slot`].
    pub(crate) thread_id_slot: Option<u64>,
    pub(super) collector: Option<Collector>,
    /// The address of the collector's count of major collections, once [`Self::find_major_count`] has found it.
    pub(super) major_count: Option<u64>,
    pub(crate) instructions: Instructions,
    /// The code segments of the file that holds the VM.
    pub(crate) machine_code: Vec<Range<u64>>,
    /// See [`Code::constants`].
    pub(super) constants: Span,
}

/// Two instructions of an iseq. An instruction is the address of the machine code that carries it out, so both are
/// addresses in the interpreter's loop.
#[derive(Clone, Copy, Default)]
pub(crate) struct Instructions {
    /// Whichever instruction the iseq starts with.
    pub first: u64,
    /// The iseq's last instruction, which is `leave`: the return.
    pub leave: u64,
}

impl Attached {
    pub(crate) fn heap<'a>(&'a self, memory: &'a dyn Memory) -> Heap<'a> {
        Heap { layout: &self.threads.layout, memory }
    }

    /// Looks for the count of major collections, which can be recognised only once there have been some collections.
    /// Returns true if this call found it.
    pub(crate) fn find_major_count(&mut self, memory: &dyn Memory) -> bool {
        if self.major_count.is_some() {
            return false;
        }
        self.major_count = self.collector.and_then(|collector| collector.find_major_count(memory));
        self.major_count.is_some()
    }

    /// What the walk needs to know about this Ruby. The caller fills in [`Config::interpreter`], which takes the unwind
    /// tables to find.
    pub(crate) fn walk_config(&self) -> Config {
        let offset = |field| self.threads.layout.offset(field);
        let collector = self.collector.unwrap_or_default();
        let locks = self.threads.locks;
        let thread_name = self.threads.name_offset.map_or(0, u64::from);
        let thread_priority = offset(Field::ThreadPriority);
        let last_thread_field = thread_name.max(thread_priority).max(locks.thread_queue).max(locks.thread_unblock);
        Config {
            context_slot: self.context_slot.unwrap_or(0),
            first_context: self.first_context,
            main_thread: self.threads.main,
            interpreter: Span::default(),
            collector_flags: collector.flags,
            collector_count: collector.count,
            collector_majors: self.major_count.unwrap_or(0),
            context_stack: offset(Field::ContextStack),
            context_stack_size: offset(Field::ContextStackSize),
            context_frame: offset(Field::ContextFrame),
            context_thread: offset(Field::ContextThread),
            thread_object: offset(Field::ThreadObject),
            thread_context: offset(Field::ThreadContext),
            thread_native: offset(Field::ThreadNative),
            // A table has only one of these two fields, and the other counts as 0.
            thread_id: offset(Field::ThreadId) + offset(Field::NativeThreadId),
            thread_status: thread_priority.saturating_sub(1),
            thread_name,
            thread_bytes: last_thread_field / 8 * 8 + 8,
            frame_size: offset(Field::FrameSize),
            frame_pc: offset(Field::FramePc),
            frame_iseq: offset(Field::FrameIseq),
            frame_environment: offset(Field::FrameEnvironment),
            locks,
            code: Code {
                // In 2.6 a fingerprint has the serial number of the class, which changes with each new method. So no
                // object counts as old there, and no fingerprint is kept for long.
                old_flags: if offset(Field::DefinitionSerial) == 0 { u64::MAX } else { offset(Field::OldFlags) },
                constants: self.constants,
                iseq_body: offset(Field::IseqBody),
                body_type: offset(Field::BodyType),
                body_code: offset(Field::BodyCode),
                body_path: offset(Field::BodyPath),
                body_label: offset(Field::BodyLabel),
                body_lines: offset(Field::BodyLines),
                body_line_count: offset(Field::BodyLineCount),
                body_parent: offset(Field::BodyParent),
                line_entry_size: offset(Field::LineEntrySize),
                entry_definition: offset(Field::EntryDefinition),
                entry_owner: offset(Field::EntryOwner),
                // A Ruby method's iseq and a C method's function are both the first word of the same union.
                definition_iseq: offset(Field::DefinitionFunction),
                definition_name: offset(Field::DefinitionName),
                definition_serial: offset(Field::DefinitionSerial),
                class_extension: offset(Field::ClassExtension),
                class_serial: offset(Field::ClassSerial),
                string_length: offset(Field::StringLength),
                string_pointer: offset(Field::StringPointer),
                string_embedded: offset(Field::StringEmbedded),
                array_embedded: offset(Field::ArrayLength),
            },
        }
    }
}
