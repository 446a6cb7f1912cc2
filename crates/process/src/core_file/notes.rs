//! The notes of a core file, as the kernel (fs/binfmt_elf.c) and `gcore` write them for 64-bit Linux.

use crate::target::{BlockedThread, Crash};
use beamsight_unwinder::registers::Registers;
use object::elf;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

// In a `struct elf_prstatus`.
const THREAD_ID: usize = 32;
const REGISTERS: usize = 112;
/// The index of `fs_base` among the registers of x86_64.
const FS_BASE: usize = 21;
const REGISTER_WORDS: usize = if cfg!(target_arch = "x86_64") { 27 } else { 34 };
// In a `struct elf_prpsinfo`.
const PID: usize = 24;
const NAME: Range<usize> = 40..56;
// In a `siginfo_t`. The word after its code is the address of a fault, or starts with the pid of the sender.
const SIGNAL_CODE: usize = 8;
const SIGNAL_DETAIL: usize = 16;

/// The signals that end a process with a core. `gcore` notes the signal by which it stopped the process.
const FATAL: [i32; 10] = {
    use libc::*;
    [SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGXCPU, SIGXFSZ, SIGSYS]
};

/// Each thread takes a walk of its stack.
const MAX_THREADS: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Notes {
    pub pid: u32,
    pub name: String,
    /// The first is the one that got the signal.
    pub threads: Vec<BlockedThread>,
    /// The signal, its code and its detail.
    signal: Option<(i32, i32, u64)>,
    auxiliary: Vec<[u64; 2]>,
    pub files: Vec<FileMapping>,
    /// Then SIGTRAP is a breakpoint, and no crash.
    pub is_by_debugger: bool,
}

pub(super) struct FileMapping {
    pub range: Range<u64>,
    /// In bytes.
    pub offset: u64,
    pub path: PathBuf,
}

fn int(bytes: &[u8], at: usize) -> Option<i32> {
    Some(i32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
}

impl Notes {
    /// `None` if the note is too short for its kind.
    pub fn add(&mut self, kind: u32, content: &[u8]) -> Option<()> {
        match kind {
            elf::NT_PRSTATUS if self.threads.len() < MAX_THREADS => self.threads.push(thread(content)?),
            elf::NT_ARM_TLS => self.threads.last_mut()?.thread_pointer = *words(content).first()?,
            elf::NT_PRPSINFO => {
                self.pid = int(content, PID)? as u32;
                self.name = String::from_utf8_lossy(content.get(NAME)?.split(|&byte| byte == 0).next()?).into();
            }
            elf::NT_SIGINFO if self.signal.is_none() => {
                let detail = *words(content.get(SIGNAL_DETAIL..)?).first()?;
                self.signal = Some((int(content, 0)?, int(content, SIGNAL_CODE)?, detail));
            }
            elf::NT_AUXV => self.auxiliary = words(content).as_chunks().0.into(),
            elf::NT_FILE => self.files = file_mappings(content)?,
            _ => {}
        }
        Some(())
    }

    /// A value of the auxiliary vector.
    pub fn auxiliary(&self, key: u64) -> Option<u64> {
        self.auxiliary.iter().find(|[own, _]| *own == key).map(|[_, value]| *value)
    }

    pub fn crash(&self) -> Option<Crash> {
        let (signal, code, detail) = self
            .signal
            .filter(|(signal, ..)| FATAL.contains(signal) && !(self.is_by_debugger && *signal == libc::SIGTRAP))?;
        // A code above 0 is the kernel's. Otherwise a process sent it, and `abort` sends it to its own thread.
        let is_own =
            if code > 0 { signal != libc::SIGQUIT } else { code == libc::SI_TKILL && detail as u32 == self.pid };
        let is_fault = (1..libc::SI_KERNEL).contains(&code) && matches!(signal, libc::SIGSEGV | libc::SIGBUS);
        let thread = self.threads.first().filter(|_| is_own).map(|thread| thread.id);
        Some(Crash { signal, thread, address: is_fault.then_some(detail) })
    }
}

fn thread(status: &[u8]) -> Option<BlockedThread> {
    let words = words(status.get(REGISTERS..)?.get(..8 * REGISTER_WORDS)?);
    let (registers, thread_pointer) = match cfg!(target_arch = "x86_64") {
        true => (Registers::from_x86_64(|index| words[index]), words[FS_BASE]),
        false => (Registers::from_aarch64(|index| words[index]), 0),
    };
    let id = int(status, THREAD_ID)? as u32;
    Some(BlockedThread { id, name: String::new(), registers, thread_pointer, awake: Duration::ZERO })
}

/// A count and a unit of offsets, then each mapping's start, end and offset, and then each one's path.
fn file_mappings(content: &[u8]) -> Option<Vec<FileMapping>> {
    let (head, rest) = content.split_at_checked(16)?;
    let [count, unit] = words(head)[..] else { return None };
    let (numbers, paths) = rest.split_at_checked(usize::try_from(count.checked_mul(24)?).ok()?)?;
    let mapping = |(&[start, end, offset], path): (&[u64; 3], &[u8])| {
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Some(FileMapping { range: start..end, offset: offset.checked_mul(unit)?, path })
    };
    words(numbers).as_chunks().0.iter().zip(paths.split(|&byte| byte == 0)).map(mapping).collect()
}
