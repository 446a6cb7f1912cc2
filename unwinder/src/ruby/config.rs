//! What user space tells the walk about one Ruby. Offsets are in bytes.

use super::Locks;
use crate::Span;
use crate::memory::WINDOW_WORDS;

/// The fields of a thread that the walk needs lie within this many bytes.
pub const MAX_THREAD_BYTES: u64 = WINDOW_WORDS as u64 * 8;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Config {
    /// From the thread pointer to `ruby_current_ec`. 0 if that is not the same in every thread, or there is none.
    pub context_slot: u64,
    /// Then this word holds the context from whose thread the list of threads is searched.
    pub first_context: u64,
    pub main_thread: u64,
    /// `vm_exec_core`
    pub interpreter: Span,
    /// The addresses of the collector's flags, and of its counts of all and of major collections. 0 if not known.
    pub collector_flags: u64,
    pub collector_count: u64,
    pub collector_majors: u64,

    pub context_stack: u64,
    pub context_stack_size: u64,
    pub context_frame: u64,
    pub context_thread: u64,

    pub thread_object: u64,
    pub thread_context: u64,
    /// Where its native thread is, which then has the id. 0 if the thread has that itself.
    pub thread_native: u64,
    pub thread_id: u64,
    pub thread_status: u64,
    /// 0 if it is not known.
    pub thread_name: u64,
    /// How much of a thread holds all of those.
    pub thread_bytes: u64,

    pub frame_size: u64,
    pub frame_pc: u64,
    pub frame_iseq: u64,
    pub frame_environment: u64,

    pub locks: Locks,
    pub code: Code,
}

/// What a fingerprint is made from.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Code {
    /// The flags of an object that only a major collection frees.
    pub old_flags: u64,
    /// Where the file that holds the VM is mapped.
    pub constants: Span,
    pub iseq_body: u64,
    pub body_type: u64,
    pub body_code: u64,
    pub body_path: u64,
    pub body_label: u64,
    pub body_lines: u64,
    pub body_line_count: u64,
    pub body_parent: u64,
    pub line_entry_size: u64,
    pub entry_definition: u64,
    pub entry_owner: u64,
    pub definition_iseq: u64,
    pub definition_name: u64,
    /// 0 before 2.7, and then the owner's extension has a serial number.
    pub definition_serial: u64,
    pub class_extension: u64,
    pub class_serial: u64,
    pub string_length: u64,
    pub string_pointer: u64,
    pub string_embedded: u64,
    pub array_embedded: u64,
}
