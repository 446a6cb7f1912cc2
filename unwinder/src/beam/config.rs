//! What user space tells the walk about one Erlang VM.

use crate::memory::WINDOW_WORDS;
use crate::search::last_at_most;
use crate::{Memory, Span};

/// The most schedulers of one VM: normal, dirty CPU and dirty I/O together.
pub const MAX_SCHEDULERS: usize = 1024;

/// The fields of a `Process` that the walk needs lie within this many bytes.
pub const MAX_PROCESS_BYTES: u64 = WINDOW_WORDS as u64 * 8;

/// A scheduler's thread. It is recognised by its C stack, since thread ids differ between PID namespaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Scheduler {
    pub stack: Span,
    /// The address of its `current_process` field, or 0 if that is not known.
    pub current_process: u64,
    /// The address of its `ErtsSchedulerRegisters`, just below which JIT code keeps the C stack. 0 for a dirty
    /// scheduler.
    pub registers: u64,
    /// The address of `ssi->flags`, or 0 if that is not known.
    pub sleep_flags: u64,
    /// The [`super::record::flag`]s that say which kind of scheduler it is.
    pub kind: u64,
}

/// A key to look up in process dictionaries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Key {
    /// The key as a term, or 0 if the VM has no such atom.
    pub atom: u64,
    /// The hash by which a dictionary finds the key's slot.
    pub hash: u64,
}

/// Matches up to four bytes of machine code, where `code & mask == bits`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Pattern {
    pub bits: u32,
    pub mask: u32,
}

/// Where the VM's structures are. Offsets are in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Structures {
    /// The address of `the_active_code_index`.
    pub active_code_index: u64,
    /// The address of `r[0].modules`. The array `r` (beam_ranges.c) has a table of module ranges for each code index.
    pub ranges: u64,
    /// The offset from `modules` to `n`, the number of modules.
    pub ranges_count: u64,
    /// The size of one element of `r`.
    pub ranges_size: u64,
    /// The address of the purge epoch ([`super::record::Head::epoch`]), or 0 if that is not known.
    pub epoch: u64,
    /// The offset in a module's code header of the pointer to its MD5.
    pub header_md5: u64,

    // Offsets in a `Process`.
    pub process_stop: u64,
    pub process_heap: u64,
    pub process_hend: u64,
    pub process_i: u64,
    pub process_current: u64,
    pub process_state: u64,
    pub process_initial: u64,
    /// This offset and the next two are 0 if they are not known.
    pub process_reductions: u64,
    pub process_registration: u64,
    pub process_dictionary: u64,
    /// How many bytes of a `Process` must be copied to get all of those fields.
    pub process_bytes: u64,
    /// `ERTS_PSFLG_GC`, as a mask for the process's state.
    pub collecting_bit: u64,
    /// The offset of `RegProc.name`.
    pub registered_name: u64,
    /// `$initial_call`
    pub initial_call_key: Key,
    /// `$process_label`
    pub label_key: Key,
    /// 1 from OTP 27, which changed the layout of binaries.
    pub has_bitstrings: u64,
    /// The offset from a scheduler's `current_process` to its `current_port`, or 0 if that is not known.
    pub port_distance: u64,

    /// The JIT's global fragments: code that all modules share. The module ranges do not include it.
    pub fragments: Span,
    /// The stubs, such as `normal_exit`, which are not in the ranges either.
    pub stubs: Span,
    /// The fragment that is the scheduler's loop.
    pub process_main: Span,
    /// The fragments that call BIFs and NIFs. In them, the process's `current` names what is running.
    pub uses_current: [Span; 2],
    /// The fragment that a function calls when the VM traces it.
    pub breakpoint: Span,
    /// The address that is the last word of every Erlang stack.
    pub normal_exit: u64,

    /// 1 if Erlang code runs with rsp as its stack pointer.
    pub native_stack: u64,
    /// The tracked register that holds the Erlang stack pointer during some calls to C.
    pub stack_register: u64,
    /// Instructions which, if they come first after a call to C, show that `stop` is the true Erlang stack pointer.
    pub stop_patterns: [Pattern; 2],
    /// Instructions which, if they come first, show that `stack_register` is.
    pub register_patterns: [Pattern; 2],
}

/// One Erlang VM's structures and schedulers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    pub structures: Structures,
    /// How many of `schedulers` are in use.
    pub scheduler_count: u64,
    /// Sorted by the address of their stacks.
    pub schedulers: [Scheduler; MAX_SCHEDULERS],
}

impl Config {
    /// Whether `sp` is on the C stack of a scheduler that is not a dirty one.
    #[inline(always)]
    pub fn is_normal_scheduler<M: Memory>(&self, sp: u64) -> bool {
        self.scheduler::<M>(sp).is_some_and(|scheduler| scheduler.registers != 0)
    }

    /// The scheduler whose C stack holds `address`.
    #[inline(always)]
    pub(crate) fn scheduler<M: Memory>(&self, address: u64) -> Option<&Scheduler> {
        let item = |index: usize| &self.schedulers[M::opaque(index as u64) as usize % MAX_SCHEDULERS];
        let scheduler = item(last_at_most::<M, 3>(self.scheduler_count, address, |index| item(index).stack.start));
        scheduler.stack.contains(address).then_some(scheduler)
    }
}
