//! The rights of the user who runs beamsight, apart from those that beamsight has for reading VMs.
//!
//! With `setcap`, beamsight can read every file on the machine, and its user cannot. So each file that the user names
//! is opened without those capabilities, and a command that the user names is started without them.

use rustix::process::{getegid, geteuid, getgid, getuid};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use std::io;

/// Every capability that the guide tells users to grant to beamsight.
const FOR_PROFILING: CapabilitySet = CapabilitySet::BPF
    .union(CapabilitySet::PERFMON)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::SYSLOG)
    .union(CapabilitySet::SYS_ADMIN)
    .union(CapabilitySet::SYS_RESOURCE)
    .union(CapabilitySet::CHECKPOINT_RESTORE);

/// Runs `action` with no capabilities in effect on this thread, unless the user is root.
pub fn as_user<T, E: From<io::Error>>(action: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let set = |sets| set_capabilities(None, sets).map_err(io::Error::from);
    let held = capabilities(None).map_err(io::Error::from)?;
    if geteuid().is_root() || held.effective.is_empty() {
        return action();
    }
    set(CapabilitySets { effective: CapabilitySet::empty(), ..held })?;
    let result = action();
    set(held)?;
    result
}

/// Drops the capabilities for profiling, in a child that is about to run `exec`. The child would otherwise look for its
/// program with our capabilities, and keep those that are ambient. A command that root starts stays root.
///
/// This makes only system calls, and neither allocates nor logs, so it is safe between `fork` and `exec`.
pub fn give_up_capabilities() -> io::Result<()> {
    let held = capabilities(None)?;
    if !geteuid().is_root() && !held.permitted.is_empty() {
        // A capability that leaves either of these two sets also leaves the ambient set.
        let permitted = held.permitted - FOR_PROFILING;
        let inheritable = held.inheritable - FOR_PROFILING;
        set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), permitted, inheritable })?;
    }
    Ok(())
}

/// Whether beamsight is running setuid or setgid. It would then open files and run commands as somebody else.
pub fn has_borrowed_identity() -> bool {
    getuid() != geteuid() || getgid() != getegid()
}

/// See [`sudo_user`].
#[derive(Clone, Copy)]
pub struct SudoUser {
    pub uid: u32,
    pub gid: u32,
}

/// The user who ran `sudo`, from its environment variables. Anyone can set those, so they count only when we are root.
pub fn sudo_user() -> Option<SudoUser> {
    // To `chown` and its like, the highest id means "no change".
    let id = |name| std::env::var(name).ok()?.parse().ok().filter(|&id| id != u32::MAX);
    getuid().is_root().then_some(SudoUser { uid: id("SUDO_UID")?, gid: id("SUDO_GID")? })
}
