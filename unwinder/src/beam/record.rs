//! The Erlang VM's part of a record: its [`Head`], two words for each [`Pointer`], and the copy of a label.

use crate::memory::ADDRESS_BITS;

/// The most [`Pointer`]s in a record.
pub const MAX_POINTERS: usize = 1280;
/// How many of them are reserved for the root end of a stack that is too deep. A scan works in blocks, so it may stop
/// up to one block short of its limit.
pub const ROOT_POINTERS: u64 = 112;
/// How many are left for the leaf end.
pub const LEAF_POINTERS: u64 = MAX_POINTERS as u64 - ROOT_POINTERS;

/// User space is woken for an instance of a module at most once in each window of 2 to this power of nanoseconds, which is
/// 8.6 s. So it must keep its copy for that long, even after a purge.
pub const WAKE_WINDOW_BITS: u32 = 33;

/// The bits of [`crate::record::Header::flags`].
pub mod flag {
    /// The thread is a normal scheduler.
    pub const SCHEDULER: u32 = 1 << 0;
    pub const DIRTY_SCHEDULER: u32 = 1 << 1;
    /// The native walk ended in JIT code, at [`super::role::JIT_PC`].
    pub const REACHED_JIT: u32 = 1 << 2;
    /// The thread was running an Erlang process, and the record has pointers.
    pub const PROCESS: u32 = 1 << 3;
    /// The process's garbage was being collected.
    pub const COLLECTING: u32 = 1 << 4;
    /// The stack was scanned from the process's saved `stop`, or from a register that equals it.
    pub const FROM_STOP: u32 = 1 << 5;
    /// The stack was scanned from the register in which the JIT keeps it during calls to C.
    pub const FROM_REGISTER: u32 = 1 << 6;
    /// The stack was scanned from rsp.
    pub const FROM_NATIVE_STACK: u32 = 1 << 7;
    /// A collection was moving the stack, so its end was not known.
    pub const OPEN_ENDED: u32 = 1 << 8;
    /// The dirty scheduler is one for I/O.
    pub const DIRTY_IO: u32 = 1 << 9;
    /// The scheduler has no work, and has not yet gone to sleep.
    pub const WAITING_AWAKE: u32 = 1 << 10;
    /// The scheduler is running a port.
    pub const PORT: u32 = 1 << 11;
    /// The process's name or dictionary could not be read.
    pub const PARTLY_IDENTIFIED: u32 = 1 << 12;
    /// The register in which the JIT keeps the stack pointer is not known.
    pub const REGISTER_LOST: u32 = 1 << 13;
    /// The scheduler was only handling the process's signals and system tasks, so all of the process's state is saved.
    pub const SIGNALS: u32 = 1 << 14;
    /// The stack was not where the process says, and was found where a collection has put it.
    pub const RELOCATED: u32 = 1 << 15;
    /// A collection was moving a part of the label, so the copy may have words that never belonged to the label.
    pub const LABEL_IN_FLIGHT: u32 = 1 << 16;
    /// The same for an entry of the dictionary, which puts both the label and `$initial_call` in doubt.
    pub const ENTRY_IN_FLIGHT: u32 = 1 << 17;
}

/// The indices of a record's first pointers, which come from registers and other fixed places. The pointers after these
/// come from the Erlang stack.
pub mod role {
    /// The program counter in JIT code, or the address to which C will return there.
    pub const JIT_PC: usize = 0;
    /// The oldest word that JIT code put on the C stack.
    pub const OUTERMOST_RETURN: usize = 1;
    /// The process's saved instruction pointer, `i`.
    pub const SAVED_PC: usize = 2;
    /// The registers `LINK`, `SPARE_A` and `SPARE_B`.
    pub const LINK: usize = 3;
    pub const SPARE_A: usize = 4;
    pub const SPARE_B: usize = 5;
    /// Only with the native stack, which needs none of those three registers. While the sample is in the fragment for
    /// the VM's own breakpoints, this is the return address that the fragment has popped.
    pub const TRACED: usize = SPARE_A;
    /// How many pointers have a role.
    pub const COUNT: usize = 6;
}

/// Which Erlang process was running, as raw terms of the VM. A field that the process lacks is 0. Valid only with
/// [`flag::PROCESS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Identity {
    /// The address of its `Process`.
    pub address: u64,
    /// Its pid.
    pub id: u64,
    /// Its registered name, an atom.
    pub name: u64,
    /// The module, function and arity that it was spawned with.
    pub initial: [u64; 3],
    /// The elements of `$initial_call`.
    pub dictionary_call: [u64; 3],
    /// `$process_label`. If it is a pointer, it must not be followed: see [`super::label`].
    pub label: u64,
}

/// The Erlang VM's part of a record's header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Head {
    pub identity: Identity,
    /// The purge epoch: the reduction count of `erts_code_purger`, the only process that frees code. While it stays the
    /// same, no code address passes from one module to another.
    pub epoch: u64,
    /// The sampled process's reduction count, as of when it was scheduled in. 0 if it is not known.
    pub reductions: u64,
    /// The module, function and arity of the BIF or NIF that the process last entered.
    pub current: [u64; 3],
    /// How many bytes the C stack pointer was below the scheduler's registers, in JIT code.
    pub machine_depth: u64,
    /// The same, as saved before a call to C by a JIT without the native stack.
    pub saved_machine_depth: u64,
    /// The length in words of the label's copy, which follows the pointers.
    pub label_words: u64,
    /// How many words the Erlang stack has, unless it is [`flag::OPEN_ENDED`].
    pub stack_words: u64,
    /// How many [`Pointer`]s the record has, including those with a [`role`].
    pub pointers: u32,
    /// How many of the last pointers come from the scan that starts at the root of a deep stack.
    pub root_pointers: u32,
}

impl Head {
    /// How many words the pointers take. The label's copy follows them.
    #[inline(always)]
    pub fn pointer_words(&self) -> u64 {
        2 * u64::from(self.pointers)
    }
}

/// Slot 0 is this many words below the Erlang stack pointer. The scan starts there because a return address that has
/// just been popped is still in memory.
pub const SLOTS_BELOW: u16 = 2;

/// A word that may be a code address, with the module that held that address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pointer {
    pub address: u64,
    /// Its position on the stack, in words, modulo 2^16. Root pointers are numbered from the other end, so that the
    /// stack's last word is 65535.
    pub slot: u16,
    /// The address of the code header of the module that held it, or 0.
    pub module: u64,
    /// Tells that module from others that have been or will be at the same address. See [`fingerprint`].
    pub fingerprint: u32,
}

impl Pointer {
    /// The two words in a record. The first has the slot above the address. The second has the address's offset in its
    /// module plus 1, or 0 for no module, above the fingerprint.
    #[inline(always)]
    pub fn pack(self) -> [u64; 2] {
        let offset = if self.module == 0 { 0 } else { self.address - self.module + 1 };
        [self.address | u64::from(self.slot) << ADDRESS_BITS, offset << 32 | u64::from(self.fingerprint)]
    }

    /// The inverse of [`Pointer::pack`].
    pub fn unpack([slot_and_address, offset_and_fingerprint]: [u64; 2]) -> Self {
        let address = slot_and_address & ((1 << ADDRESS_BITS) - 1);
        let module = (offset_and_fingerprint >> 32).checked_sub(1).map_or(0, |offset| address.wrapping_sub(offset));
        Self {
            address,
            slot: (slot_and_address >> ADDRESS_BITS) as u16,
            module,
            fingerprint: offset_and_fingerprint as u32,
        }
    }
}

/// A module's fingerprint, from the first word of its MD5 and the length of its range.
#[inline(always)]
pub fn fingerprint(md5: u64, length: u64) -> u32 {
    (md5 ^ md5 >> 32 ^ length) as u32
}
