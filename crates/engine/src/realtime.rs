//! Real-time priority for the ticks of `--wall` and of the ptrace sampler, on a machine whose CPUs are all busy.
//!
//! There an ordinary thread that wakes up gets a CPU only when another thread blocks, or has used up its slice. Ticks would
//! then miss their beats, and would mostly find the VM just after it has gone idle.

/// While this lives, the calling thread goes before all ordinary ones.
pub(crate) struct RealTime(());

impl RealTime {
    /// `None` if the kernel refuses, as it does without `CAP_SYS_NICE`, or if the user has given beamsight another policy or
    /// a lower priority.
    pub fn enter() -> Option<Self> {
        // SAFETY: the call takes no pointer.
        let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) };
        let is_ordinary =
            policy == libc::c_long::from(libc::SCHED_OTHER) && rustix::process::getpriority_process(None).ok()? <= 0;
        (is_ordinary && set_policy(libc::SCHED_FIFO, 1)).then(|| Self(()))
    }
}

impl Drop for RealTime {
    fn drop(&mut self) {
        set_policy(libc::SCHED_OTHER, 0);
    }
}

/// Returns whether the kernel has accepted it.
fn set_policy(policy: libc::c_int, priority: libc::c_int) -> bool {
    // SAFETY: the kernel only reads its `sched_param`, which is this one integer.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) == 0 }
}
