//! What the probes of `trace` and their loader agree on.

use crate::Memory;
use crate::messages::{Details, Site};

/// Of all targets together.
pub const MAX_POINTS: u32 = 4096;
/// Calls that have begun and not ended. The oldest give way.
pub const MAX_PENDING: u32 = 65_536;
pub const MAX_FUNCTIONS: u32 = 64;

/// A probe can be preempted, so each CPU has room for this many walks at once.
pub const WALKS_PER_CPU: u32 = 4;

/// What a probe does where it is hit.
pub mod action {
    /// An event, whose value is the product of the two arguments.
    pub const EVENT: u64 = 0;
    /// A probe of `sends` or `copies`, whose [`super::Point::site`] says which. It relies on those of
    /// [`MESSAGE_STEP`], so it is set after them.
    pub const MESSAGE_START: u64 = 1;
    pub const MESSAGE_STEP: u64 = 2;
    /// The entry and an exit of a C function. They pair by thread, stack pointer and return address.
    pub const ENTER: u64 = 3;
    pub const LEAVE: u64 = 4;
    /// The entry of an Erlang function, and where it returns to. They pair by process and depth.
    pub const CALL: u64 = 5;
    pub const RETURN: u64 = 6;
    /// An instruction with which an Erlang function returns.
    pub const EXIT: u64 = 7;
    /// The entry of a BIF, and where it returns to. They pair as those of C functions do.
    pub const CALL_BIF: u64 = 8;
    pub const RETURN_BIF: u64 = 9;
    /// A normal scheduler starts to run a process, and gives up the one that is its first argument.
    pub const RUN: u64 = 10;
    pub const YIELD: u64 = 11;
    /// A call instruction that may lead to any function. Whatever was called from there before is over.
    pub const CALL_ANY: u64 = 12;
    /// A scheduler has done some work for a process without running it, which began at a [`RUN`].
    pub const END_RUN: u64 = 13;
    /// Only in records: a BIF came to its [`RETURN_BIF`] in order to raise, or to go on later.
    pub const LEAVE_BIF: u64 = 14;
}

/// In place of an argument's number: the value 1.
pub const NO_ARGUMENT: u64 = 4;

/// One probed address or system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Point {
    pub action: u64,
    /// Below [`MAX_FUNCTIONS`].
    pub function: u64,
    /// The numbers of C arguments, from 0 to 3.
    pub arguments: [u64; 2],
    /// The point is passed over when this argument is 0.
    pub required: u64,
    /// What the value is multiplied by.
    pub scale: u64,
    /// What its records start with in [`crate::record::Header::flags`].
    pub flags: u64,
    /// It ends nothing that began before this time, when that could have ended unseen.
    pub since_ns: u64,
    pub site: Site,
    pub owner: Owner,
    /// What a hit costs its thread, up to where a walk starts.
    pub cost_ns: u64,
    /// The kernel counts them. CPUs may overwrite each other's count, which only has to tell busy points from quiet ones.
    pub hits: u64,
}

/// The Erlang function whose code a breakpoint was set in. When its module is purged, the next one that is loaded
/// often takes its address, and hits the breakpoint before user space can remove it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Owner {
    /// Where the function's module, name and arity are. 0 for a point that needs no check.
    pub mfa_address: u64,
    pub mfa: [u64; 3],
    /// Where the module's header points to its MD5, where that is, and its first word.
    pub md5_pointer_address: u64,
    pub md5_address: u64,
    pub md5: u64,
}

impl Owner {
    pub const ANY: Self = Self { mfa_address: 0, mfa: [0; 3], md5_pointer_address: 0, md5_address: 0, md5: 0 };

    /// Whether other code has taken the function's place. A page that is not in memory shows nothing either way.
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

/// Something that has begun, and has not been seen to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Pending {
    pub began_ns: u64,
    /// Its end must have the same.
    pub return_address: u64,
    /// These three are those of the point and the VM at which it began.
    pub function: u64,
    pub action: u64,
    pub serial: u64,
    /// The address of the Erlang process, for [`action::CALL`].
    pub process: u64,
    pub thread: u64,
}

impl Point {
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

/// The key of a [`Point`].
#[inline(always)]
pub fn key(serial: u64, address: u64) -> u64 {
    address | serial << crate::ADDRESS_BITS
}

/// A record's part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Event {
    pub action: u64,
    pub function: u64,
    /// Bytes, nanoseconds or 1.
    pub value: u64,
    /// The receiver of a message. For [`action::CALL`], where the call will return to.
    pub other: u64,
    pub message: Details,
}

/// What the kernel sums for each function.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tally {
    pub began: u64,
    /// Bucket `n` counts the durations of `n` significant bits.
    pub buckets: [u64; 64],
}

/// See [`Tally::buckets`]. eBPF has no instruction for it.
#[inline(always)]
pub fn bucket<M: Memory>(mut value: u64) -> usize {
    let mut bits = 0;
    for shift in [32, 16, 8, 4, 2, 1] {
        let step = (M::opaque((value >> shift).wrapping_neg()) >> 63) * shift;
        (bits, value) = (bits + step, value >> step);
    }
    M::opaque(bits + value) as usize % 64
}
