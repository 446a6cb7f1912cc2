//! Reads many ranges of a live process in one system call.

use super::LiveProcess;
use crate::gathered::length;
use crate::memory::Memory;
use std::ops::Range;

/// `UIO_MAXIOV`: the most ranges that one call takes.
const MAX_RANGES: usize = 1024;

/// See [`Memory::read_ranges`].
///
/// `process_vm_readv` names the process by its pid. So unlike a single read, this may be of a later process with that
/// pid, or of the program that `exec` has brought. Callers ask [`crate::Target::is_gone`] before they use the result.
pub(super) fn read(process: &LiveProcess, ranges: &[Range<u64>], mut into: &mut [u8]) -> Vec<bool> {
    let mut was_read = Vec::with_capacity(ranges.len());
    while was_read.len() < ranges.len() {
        let rest = &ranges[was_read.len()..];
        let batch = &rest[..rest.len().min(MAX_RANGES)];
        let mut copied = read_until_a_fault(process.pid, batch, into);
        for range in batch {
            let part = into.split_off_mut(..length(range)).expect("the buffer has room for all ranges");
            if let Some(left) = copied.checked_sub(part.len()) {
                copied = left;
                was_read.push(true);
            } else {
                // The range is unmapped, or a seccomp filter refuses the call. `/proc/PID/mem` tells which.
                was_read.push(process.read(range.start, part).is_ok());
                break;
            }
        }
    }
    was_read
}

/// Returns how many bytes were copied.
fn read_until_a_fault(pid: u32, ranges: &[Range<u64>], into: &mut [u8]) -> usize {
    let remote = |range: &Range<u64>| libc::iovec { iov_base: range.start as *mut _, iov_len: length(range) };
    let remote = Vec::from_iter(ranges.iter().map(remote));
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: the kernel writes only within `into`, and reads as many entries of `remote` as that has. The addresses in
    // those are the other process's, and are never dereferenced here.
    let copied = unsafe { libc::process_vm_readv(pid as _, &local, 1, remote.as_ptr(), remote.len() as _, 0) };
    copied.try_into().unwrap_or(0)
}
