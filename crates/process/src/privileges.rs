//! Explains why the kernel denied an action, by comparing the privileges that beamsight has with those that the action
//! takes.
//!
//! Nothing is checked beforehand: the kernel decides, and this only explains a denial.

use procfs::KernelVersion;
use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::os::unix::fs::MetadataExt;

/// The inode of the initial user namespace: the kernel's `PROC_USER_INIT_INO`.
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;

/// The number of `CAP_BPF`, which came with `CAP_PERFMON` in Linux 5.8.
const CAP_BPF: i32 = 39;

/// The kinds of action that the kernel may deny, each of which takes its own capabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    /// Making maps, and loading programs that read memory.
    Bpf,
    /// Timers, perf buffers and hardware breakpoints.
    PerfEvents,
    Uprobes,
    /// The system call `ptrace` as such, whatever the process.
    Ptrace,
    /// Reading the memory and the files of the process with this pid.
    Process(u32),
    /// The addresses in `/proc/kallsyms`.
    KernelAddresses,
}

/// The likeliest reason why an action that takes `privilege` was denied. It completes "no permission to ...: ".
pub fn why_denied(privilege: Privilege) -> String {
    Circumstances::of_this_process(privilege).explain(privilege)
}

/// Whether beamsight runs under a seccomp filter, as it does in most containers.
pub fn has_seccomp_filter() -> bool {
    procfs::process::Process::myself()
        .and_then(|own| own.status())
        .is_ok_and(|status| status.seccomp == Some(libc::SECCOMP_MODE_FILTER))
}

/// All that the kernel's decision may have rested on.
#[derive(Clone, Debug)]
struct Circumstances {
    effective: CapabilitySet,
    is_root: bool,
    /// In any user namespace but the initial one, capabilities count only for what that namespace owns.
    in_user_namespace: bool,
    kernel_has_cap_bpf: bool,
    /// Whether the target's files in `/proc` are this user's.
    owns_target: bool,
    /// `kernel.perf_event_paranoid`
    paranoid: i32,
    /// `kernel.yama.ptrace_scope`
    ptrace_scope: i32,
    /// `kernel.kptr_restrict`
    kptr_restrict: i32,
    /// The limit on locked memory in bytes, if there is one and this kernel charges eBPF maps to it.
    memlock_limit: Option<u64>,
    seccomp_filter: bool,
    locked_down: bool,
    /// The AppArmor profile or SELinux context that confines this process.
    security_label: Option<String>,
}

impl Circumstances {
    fn of_this_process(privilege: Privilege) -> Self {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let sysctl = |name| read(&format!("/proc/sys/kernel/{name}")).trim().parse().ok();
        let owns = |pid| std::fs::metadata(format!("/proc/{pid}/mem")).is_ok_and(|it| it.uid() == geteuid().as_raw());
        let charges_maps = KernelVersion::current().is_ok_and(|own| own < KernelVersion::new(5, 11, 0));
        let label = read("/proc/self/attr/current").trim_end_matches(['\n', '\0']).to_owned();
        Self {
            effective: capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective),
            is_root: geteuid().is_root(),
            in_user_namespace: std::fs::metadata("/proc/self/ns/user")
                .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE),
            kernel_has_cap_bpf: sysctl("cap_last_cap").is_none_or(|last| last >= CAP_BPF),
            owns_target: matches!(privilege, Privilege::Process(pid) if owns(pid)),
            paranoid: sysctl("perf_event_paranoid").unwrap_or(0),
            ptrace_scope: sysctl("yama/ptrace_scope").unwrap_or(0),
            kptr_restrict: sysctl("kptr_restrict").unwrap_or(0),
            memlock_limit: getrlimit(Resource::Memlock).current.filter(|_| charges_maps),
            seccomp_filter: has_seccomp_filter(),
            locked_down: read("/sys/kernel/security/lockdown").contains("[confidentiality]"),
            // With no policy loaded, SELinux calls every process `kernel`.
            security_label: Some(label).filter(|it| !it.is_empty() && it != "kernel" && !it.contains("unconfined")),
        }
    }

    fn explain(&self, privilege: Privilege) -> String {
        if let Some(obstacle) = self.beyond_capabilities(privilege) {
            return obstacle.into();
        }
        let lacking = self.lacking(privilege);
        if !lacking.is_empty() {
            let remedy = match (self.is_root, lacking.len()) {
                (true, 1) => "add it to the capabilities of its container or service",
                (true, _) => "add them to the capabilities of its container or service",
                (false, 1) => "run beamsight with sudo, or give it that capability",
                (false, _) => "run beamsight with sudo, or give it those capabilities",
            };
            return format!("beamsight lacks {}; {remedy}", lacking.join(" and "));
        }
        let suspects = self.other_restrictions(privilege);
        let suspects = if suspects.is_empty() { "a security module".into() } else { suspects.join(" or ") };
        format!("beamsight has the capabilities that this takes, so what refuses is {suspects}")
    }

    /// A setting that denies the action whichever capabilities are added.
    fn beyond_capabilities(&self, privilege: Privilege) -> Option<&'static str> {
        match privilege {
            Privilege::Process(_) if self.ptrace_scope >= 3 => {
                Some("kernel.yama.ptrace_scope is 3, which lets no process read another until the next boot")
            }
            Privilege::Process(_) | Privilege::Ptrace => None,
            Privilege::KernelAddresses if self.kptr_restrict >= 2 => Some("kernel.kptr_restrict is 2"),
            _ => self.in_user_namespace.then_some(
                "beamsight runs in a user namespace, as in a rootless container, where capabilities do not count for this; run it on the host, or in a container that shares the host's users",
            ),
        }
    }

    /// The capabilities that the action takes and this process lacks.
    fn lacking(&self, privilege: Privilege) -> Vec<String> {
        use CapabilitySet as Set;
        // Gives `name` unless we have at least one capability of the set `any`.
        let need = |any: Set, name: &str| (!self.effective.intersects(any)).then(|| name.to_owned());
        let admin = Set::SYS_ADMIN;
        let perfmon = need(Set::PERFMON | admin, "CAP_PERFMON");
        let lacking = match privilege {
            Privilege::Process(_) => [
                need(Set::SYS_PTRACE, "CAP_SYS_PTRACE"),
                need(Set::DAC_READ_SEARCH | Set::DAC_OVERRIDE, "CAP_DAC_READ_SEARCH").filter(|_| !self.owns_target),
            ],
            Privilege::Ptrace => [None, None],
            Privilege::KernelAddresses => [need(Set::SYSLOG, "CAP_SYSLOG"), None],
            _ if !self.kernel_has_cap_bpf => [need(admin, "CAP_SYS_ADMIN, which this takes before Linux 5.8"), None],
            Privilege::Bpf => [need(Set::BPF | admin, "CAP_BPF"), perfmon],
            // Levels above 2 exist only in the kernels of Debian and Ubuntu.
            Privilege::PerfEvents if self.paranoid > 2 => {
                let name =
                    format!("CAP_SYS_ADMIN, which this takes while kernel.perf_event_paranoid is {}", self.paranoid);
                [need(admin, &name), None]
            }
            Privilege::PerfEvents => [perfmon, None],
            // `CAP_PERFMON` was enough from Linux 5.8 until the fix of CVE-2025-38466.
            Privilege::Uprobes => [need(admin, "CAP_SYS_ADMIN"), None],
        };
        lacking.into_iter().flatten().collect()
    }

    /// The restrictions in force that can deny the action even though we have its capabilities.
    fn other_restrictions(&self, privilege: Privilege) -> Vec<String> {
        let is_system_call = !matches!(privilege, Privilege::Process(_) | Privilege::KernelAddresses);
        let memlock = self.memlock_limit.filter(|_| matches!(privilege, Privilege::Bpf | Privilege::PerfEvents));
        let restrictions = [
            memlock.map(|bytes| {
                format!("its limit of {} KiB of locked memory, which only CAP_SYS_RESOURCE lets it raise", bytes >> 10)
            }),
            (self.seccomp_filter && is_system_call).then(|| "its seccomp filter".into()),
            (self.locked_down && is_system_call).then(|| "the kernel's lockdown".into()),
            self.in_user_namespace.then(|| "its user namespace, outside which they do not count".into()),
            self.security_label.as_ref().map(|label| format!("its AppArmor or SELinux profile `{label}`")),
        ];
        restrictions.into_iter().flatten().collect()
    }
}

/// These tests cover settings of the whole machine, which the end-to-end tests must not change.
#[cfg(test)]
mod tests {
    use super::*;

    /// An ordinary user with the capabilities of the guide's `setcap` line, and then `change`.
    fn explanation(privilege: Privilege, change: impl FnOnce(&mut Circumstances)) -> String {
        use CapabilitySet as Set;
        let mut circumstances = Circumstances {
            effective: Set::BPF | Set::PERFMON | Set::SYS_PTRACE | Set::DAC_READ_SEARCH | Set::SYSLOG,
            is_root: false,
            in_user_namespace: false,
            kernel_has_cap_bpf: true,
            owns_target: false,
            paranoid: 2,
            ptrace_scope: 1,
            kptr_restrict: 1,
            memlock_limit: None,
            seccomp_filter: false,
            locked_down: false,
            security_label: None,
        };
        change(&mut circumstances);
        circumstances.explain(privilege)
    }

    #[test]
    fn the_setting_that_refuses_is_named_and_no_capability_that_is_held() {
        use Privilege::*;
        for (text, cause) in [
            (explanation(PerfEvents, |it| it.paranoid = 3), "lacks CAP_SYS_ADMIN, which this takes while kernel.perf"),
            (explanation(Bpf, |it| it.kernel_has_cap_bpf = false), "lacks CAP_SYS_ADMIN, which this takes before"),
            (explanation(Uprobes, |_| ()), "lacks CAP_SYS_ADMIN; run beamsight with sudo"),
            (explanation(Bpf, |it| it.memlock_limit = Some(65536)), "is its limit of 64 KiB of locked memory"),
            (explanation(Bpf, |it| it.locked_down = true), "is the kernel's lockdown"),
            (explanation(Process(1), |it| it.ptrace_scope = 3), "ptrace_scope is 3"),
            (explanation(Process(1), |it| it.security_label = Some("docker-default".into())), "`docker-default`"),
            (explanation(KernelAddresses, |it| it.kptr_restrict = 2), "kptr_restrict is 2"),
        ] {
            let held = ["CAP_BPF", "CAP_PERFMON", "CAP_SYS_PTRACE", "CAP_SYSLOG"];
            assert!(text.contains(cause) && !held.iter().any(|name| text.contains(name)), "{text}");
        }
    }
}
