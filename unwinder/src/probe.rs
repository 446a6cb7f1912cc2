//! The types that the probes of `trace` share with their loader: where probes are, what they do, and what they report.

use crate::Memory;
use crate::messages::{Details, Site};

/// How many [`Point`]s all targets together can have.
pub const MAX_POINTS: u32 = 4096;
/// How many calls can have begun and not yet ended. Beyond this, the oldest are evicted.
pub const MAX_PENDING: u32 = 65_536;
/// How many functions one trace can measure. Each has a [`Tally`].
pub const MAX_FUNCTIONS: u32 = 64;

/// A probe can be preempted, so each CPU has room for this many walks at once.
pub const WALKS_PER_CPU: u32 = 4;

/// What a probe does when it is hit: the values of [`Point::action`] and [`Event::action`].
pub mod action {
    /// Reports an event, whose value is the product of the point's two arguments and its scale.
    pub const EVENT: u64 = 0;
    /// A probe of `trace sends` or `trace copies`, whose [`super::Point::site`] gives its role. It relies on the
    /// [`MESSAGE_STEP`] probes, so the loader sets it after them.
    pub const MESSAGE_START: u64 = 1;
    /// Any other probe of those two traces. The program treats both actions alike.
    pub const MESSAGE_STEP: u64 = 2;
    /// The entry of a C function.
    pub const ENTER: u64 = 3;
    /// An exit of a C function. It is paired with its [`ENTER`] by thread, stack pointer and return address.
    pub const LEAVE: u64 = 4;
    /// The entry of an Erlang function.
    pub const CALL: u64 = 5;
    /// An address to which an Erlang function returns. It is paired with its [`CALL`] by process and stack depth.
    pub const RETURN: u64 = 6;
    /// An instruction with which an Erlang function returns.
    pub const EXIT: u64 = 7;
    /// The entry of a BIF.
    pub const CALL_BIF: u64 = 8;
    /// An address to which a BIF returns. It is paired with its [`CALL_BIF`] in the same way as for a C function.
    pub const RETURN_BIF: u64 = 9;
    /// A normal scheduler starts to run a process.
    pub const RUN: u64 = 10;
    /// The scheduler stops running the process that is the point's first argument. This ends a [`RUN`].
    pub const YIELD: u64 = 11;
    /// A call instruction that may lead to any function. A call that is still pending at the same depth of the same
    /// process must have ended unseen, and is dropped.
    pub const CALL_ANY: u64 = 12;
    /// Ends a [`RUN`] in which the scheduler did some work for a process without running its code.
    pub const END_RUN: u64 = 13;
    /// Only in records: a BIF reached its [`RETURN_BIF`] without a result, in order to raise or to continue later.
    pub const LEAVE_BIF: u64 = 14;
}

/// Stands in for an argument's number in a [`Point`], and reads as the constant 1.
pub const NO_ARGUMENT: u64 = 4;

/// One probed address or system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Point {
    /// An [`action`].
    pub action: u64,
    /// The index of the traced function, below [`MAX_FUNCTIONS`].
    pub function: u64,
    /// Which two C arguments the action uses. Each is a number from 0 to 3, or [`NO_ARGUMENT`].
    pub arguments: [u64; 2],
    /// The number of an argument that must not be 0 for an [`action::EVENT`] to be reported.
    pub required: u64,
    /// What the value of an [`action::EVENT`] is multiplied by.
    pub scale: u64,
    /// The initial [`crate::record::Header::flags`] of this point's records.
    pub flags: u64,
    /// The point ends no call that began before this time. Such a call may already have ended while nothing watched.
    pub since_ns: u64,
    /// For the probes of `trace sends` and `trace copies`, the role of this address.
    pub site: Site,
    /// For a breakpoint in Erlang code, the function that must still be at this address.
    pub owner: Owner,
    /// What a hit costs its thread, not counting any walk.
    pub cost_ns: u64,
    /// How often the point was hit. CPUs may overwrite each other's increments, which is harmless: the count only has
    /// to tell busy points from quiet ones.
    pub hits: u64,
}

/// The Erlang function in whose code a breakpoint was set. After its module is purged, the next module to be loaded
/// often takes the same address, and hits the breakpoint before user space can remove it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Owner {
    /// Where the function's module, name and arity are. 0 for a point that needs no check.
    pub mfa_address: u64,
    /// The three words that were there when the breakpoint was set.
    pub mfa: [u64; 3],
    /// The address of the module header's pointer to its MD5.
    pub md5_pointer_address: u64,
    /// The value of that pointer.
    pub md5_address: u64,
    /// The first word of the MD5.
    pub md5: u64,
}

impl Owner {
    /// For a point that needs no check.
    pub const ANY: Self = Self { mfa_address: 0, mfa: [0; 3], md5_pointer_address: 0, md5_address: 0, md5: 0 };

    /// Whether other code has taken the function's place. An unreadable page shows nothing either way, and counts as
    /// not replaced.
    #[inline(always)]
    pub fn is_replaced<M: Memory>(&self, memory: &M) -> bool {
        let mut mfa = [M::opaque(0); 3];
        if self.mfa_address == 0 || memory.read_words(self.mfa_address, &mut mfa).is_err() {
            return false;
        }
        if (mfa[0] ^ self.mfa[0]) | (mfa[1] ^ self.mfa[1]) | (mfa[2] ^ self.mfa[2]) != 0 {
            return true;
        }
        let Ok(md5_address) = memory.read_word(self.md5_pointer_address) else { return false };
        md5_address != self.md5_address || memory.read_word(md5_address).is_ok_and(|md5| md5 != self.md5)
    }
}

/// A call, or a scheduler's run of a process, that has begun and has not been seen to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Pending {
    pub began_ns: u64,
    /// A probe ends the call only if it sees the same return address.
    pub return_address: u64,
    /// The [`Point::function`] of the point at which it began.
    pub function: u64,
    /// The [`Point::action`] of that point.
    pub action: u64,
    /// The [`crate::WalkConfig::serial`] of the target.
    pub serial: u64,
    /// The address of the Erlang process, for [`action::CALL`].
    pub process: u64,
    pub thread: u64,
}

impl Point {
    /// A point that uses no arguments, and has no site or owner.
    pub const fn new(action: u64, function: u64) -> Self {
        Self {
            action,
            function,
            arguments: [NO_ARGUMENT; 2],
            required: NO_ARGUMENT,
            scale: 1,
            flags: 0,
            since_ns: 0,
            site: Site::NONE,
            owner: Owner::ANY,
            cost_ns: 0,
            hits: 0,
        }
    }
}

/// The key of a [`Point`] in its map, from the target's serial number and an address or a system call's number.
#[inline(always)]
pub fn key(serial: u64, address: u64) -> u64 {
    address | serial << crate::ADDRESS_BITS
}

/// The part of a record's header that says what a probe saw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Event {
    /// An [`action`].
    pub action: u64,
    /// See [`Point::function`].
    pub function: u64,
    /// A size in bytes, a duration in nanoseconds, or 1 for an event that is only counted. `u64::MAX` marks the first
    /// call from a new caller.
    pub value: u64,
    /// The receiver of a message. For [`action::CALL`], where the call will return to.
    pub other: u64,
    /// The other facts about a message.
    pub message: Details,
}

/// What the kernel sums for each function.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tally {
    /// How many calls began.
    pub began: u64,
    /// A histogram of the calls that ended. Bucket `n` counts the durations, in nanoseconds, of `n` significant bits.
    pub buckets: [u64; 64],
}

/// The index in [`Tally::buckets`] for a duration: its number of significant bits. eBPF has no instruction that counts
/// leading zeros, so this is a binary search without branches.
#[inline(always)]
pub fn bucket<M: Memory>(mut value: u64) -> usize {
    let mut bits = 0;
    for shift in [32, 16, 8, 4, 2, 1] {
        // `shift` if the value has bits above that many, and otherwise 0.
        let step = (M::opaque((value >> shift).wrapping_neg()) >> 63) * shift;
        (bits, value) = (bits + step, value >> step);
    }
    M::opaque(bits + value) as usize % 64
}
