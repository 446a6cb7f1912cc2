//! The system call `bpf`, for the commands that aya 0.14 does not offer.

use aya_obj::generated::{bpf_attr, bpf_cmd};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

pub(super) fn no_attributes() -> bpf_attr {
    // SAFETY: `bpf_attr` is a union of structures of integers, for which zeros are valid.
    unsafe { std::mem::zeroed() }
}

/// # Safety
///
/// What `attributes` points to must be valid for `command`.
unsafe fn call(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<libc::c_long> {
    // SAFETY: the caller promises that, and the kernel writes at most the attributes themselves beside it.
    match unsafe { libc::syscall(libc::SYS_bpf, command as libc::c_int, attributes, size_of::<bpf_attr>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// # Safety
///
/// `command` must return a new descriptor, and what `attributes` points to must be valid for it.
pub(super) unsafe fn new_descriptor(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller promises both, and a new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, attributes)? as i32)) }
}

/// Forbids any further write to `map` from user space.
pub(super) fn freeze(map: BorrowedFd) -> io::Result<()> {
    let mut attributes = no_attributes();
    attributes.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    // SAFETY: this command takes no pointer.
    unsafe { call(bpf_cmd::BPF_MAP_FREEZE, &mut attributes) }.map(drop)
}

/// Runs a program for raw tracepoints once, with one argument.
pub(super) fn run(program: BorrowedFd, argument: u64) -> io::Result<()> {
    let mut attributes = no_attributes();
    attributes.test.prog_fd = program.as_raw_fd() as u32;
    attributes.test.ctx_in = &raw const argument as u64;
    attributes.test.ctx_size_in = size_of_val(&argument) as u32;
    // SAFETY: the command only reads the argument, which outlives it.
    unsafe { call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }.map(drop)
}
