//! What user space tells the walk about one Ruby. Offsets are in bytes.

use super::Locks;
use crate::Span;
use crate::memory::WINDOW_WORDS;

/// The fields of a thread that the walk needs lie within this many bytes.
pub const MAX_THREAD_BYTES: u64 = WINDOW_WORDS as u64 * 8;

/// Where one Ruby's structures are. A *context* is an `rb_execution_context_t`, which holds the stack of a thread or a
/// fiber.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Config {
    /// The offset from the thread pointer to the thread-local `ruby_current_ec`. 0 if there is no such variable, or its
    /// offset differs between threads.
    pub context_slot: u64,
    /// Used if `context_slot` is 0: the address of a pointer to some context. The walk searches the VM's list of
    /// threads, starting from that context's thread.
    pub first_context: u64,
    /// The address of the main thread's `rb_thread_t`.
    pub main_thread: u64,
    /// The code of `vm_exec_core`, the interpreter's loop.
    pub interpreter: Span,
    /// The addresses of the collector's flags, and of its counts of all and of major collections. 0 if not known.
    pub collector_flags: u64,
    pub collector_count: u64,
    pub collector_majors: u64,

    // Offsets in a context.
    pub context_stack: u64,
    pub context_stack_size: u64,
    pub context_frame: u64,
    pub context_thread: u64,

    // Offsets in an `rb_thread_t`.
    pub thread_object: u64,
    pub thread_context: u64,
    /// The offset of the pointer to the native thread. 0 if the `rb_thread_t` holds the id itself.
    pub thread_native: u64,
    /// The offset of the `pthread_t`: in the native thread if there is one, and otherwise in the `rb_thread_t`.
    pub thread_id: u64,
    pub thread_status: u64,
    /// 0 if the offset is not known.
    pub thread_name: u64,
    /// How many bytes of an `rb_thread_t` must be copied to get all of those fields.
    pub thread_bytes: u64,

    // The size of a control frame (`rb_control_frame_t`), and offsets in one.
    pub frame_size: u64,
    pub frame_pc: u64,
    pub frame_iseq: u64,
    pub frame_environment: u64,

    pub locks: Locks,
    pub code: Code,
}

/// The layout of the objects from which a fingerprint is computed.
///
/// Most fields are offsets, named after their structure: an iseq (an instruction sequence), its body, a method entry, a
/// method definition, a class, a string or an array.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Code {
    /// The flag bits that mark an object as old, so that only a major collection frees it.
    pub old_flags: u64,
    /// Where the file that holds the VM is mapped. Text in this range is a constant of the VM.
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
    /// 0 before Ruby 2.7, whose methods have no serial number. That of the owner class is used instead, which the next
    /// two offsets lead to.
    pub definition_serial: u64,
    pub class_extension: u64,
    pub class_serial: u64,
    pub string_length: u64,
    pub string_pointer: u64,
    pub string_embedded: u64,
    pub array_embedded: u64,
}
