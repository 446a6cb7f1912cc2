//! Runs a command under a seccomp filter, as a container runtime does.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter, sock_fprog};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// No architecture has a system call with this number or a higher one.
const FIRST_UNKNOWN: u32 = 512;

/// Has every unknown system call of `command` fail with `errno`, as Docker's default profile does, and those in
/// `refused` too.
pub fn filtered<'a>(command: &'a mut Command, refused: &[c_long], errno: i32) -> &'a mut Command {
    let statement = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let refuse_if = |comparison: u32, number| {
        let skip_unless = sock_filter { jf: 1, ..statement(BPF_JMP | comparison | BPF_K, number) };
        [skip_unless, statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32)]
    };
    // The call's number is the first field of `struct seccomp_data`.
    let mut filter = vec![statement(BPF_LD | BPF_W | BPF_ABS, 0)];
    filter.extend(refuse_if(BPF_JGE, FIRST_UNKNOWN));
    filter.extend(refused.iter().flat_map(|&number| refuse_if(BPF_JEQ, number as u32)));
    filter.push(statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW));
    // SAFETY: the closure makes one system call, which is safe between fork and exec, and the program that it
    // passes lives until that returns.
    unsafe {
        command.pre_exec(move || {
            let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            match libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        })
    }
}
