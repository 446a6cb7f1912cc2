//! Lists the VMs that are running now, for `beamsight ps` and for finding one by its node name. This only reads.

use crate::registry::Registry;
use beamsight_process::{Error, ErrorKind, LiveProcess, ProcessError, Target};
use beamsight_profile::printable;
use beamsight_runtime::{Runtime, Vm};
use procfs::process::Process;
use std::time::{Duration, Instant};

/// A VM changes while it is read, so one attempt may fail. One that is still booting gets no more than these.
const ATTEMPTS: usize = 4;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub struct ListedVm {
    pub pid: u32,
    /// Such as `OTP 27`. Of a VM that cannot be attached to, only its kind, such as `Erlang VM`.
    pub runtime: String,
    pub node: Option<String>,
    /// The kernel's name for its process.
    pub name: String,
    /// Why it cannot be profiled.
    pub refusal: Option<Error>,
    /// `None` if we may not read it.
    pub process: Option<LiveProcess>,
    /// Its CPU time, and when that was read.
    cpu: Option<(Duration, Instant)>,
}

impl ListedVm {
    /// How many cores it has kept busy since it was listed.
    pub fn cores(&self) -> Option<f64> {
        let (before, at) = self.cpu?;
        let used = self.process.as_ref().filter(|process| !process.has_exited())?.cpu_time()?.checked_sub(before)?;
        Some(used.as_secs_f64() / at.elapsed().as_secs_f64())
    }
}

/// By ascending pid.
pub fn running_vms(registry: &Registry) -> Vec<ListedVm> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    let mut vms = Vec::from_iter(all.filter_map(|process| examine(&process, registry)));
    vms.sort_by_key(|vm| vm.pid);
    vms
}

/// `None` if `process` is no VM, or has just exited.
fn examine(process: &Process, registry: &Registry) -> Option<ListedVm> {
    let (pid, stat) = (process.pid as u32, process.stat().ok()?);
    let is_hidden = || matches!(process.exe(), Err(procfs::ProcError::PermissionDenied(_)));
    let by_name = || registry.runtimes().iter().find(|it| stat.comm.starts_with(it.info().program_prefix)).cloned();
    let runtime = registry.detect_process(pid).or_else(|| by_name().filter(|_| is_hidden()))?;
    // Between `fork` and `exec`, a VM's child has the VM's memory.
    if stat.state == 'Z' || runtime.info().is_multithreaded && stat.num_threads <= 1 {
        return None;
    }
    let (kind, name) = (runtime.info().name.into(), printable(&stat.comm));
    let unattached = ListedVm { pid, runtime: kind, node: None, name, refusal: None, process: None, cpu: None };
    let target = match LiveProcess::open(pid) {
        Ok(target) => target,
        Err(error) if error.kind() != ErrorKind::NoAccess => return None,
        Err(_) => return Some(ListedVm { refusal: Some(ProcessError::NoAccess(pid).into()), ..unattached }),
    };
    let listed = match attach(&*runtime, &target).transpose()? {
        _ if target.is_gone() => return None,
        Ok(vm) => ListedVm { runtime: vm.title(), node: vm.full_node(&target), ..unattached },
        Err(error) => ListedVm { refusal: Some(error), ..unattached },
    };
    Some(ListedVm { cpu: target.cpu_time().map(|time| (time, Instant::now())), process: Some(target), ..listed })
}

fn attach(runtime: &dyn Runtime, target: &LiveProcess) -> Result<Option<Box<dyn Vm>>, Error> {
    for _ in 1..ATTEMPTS {
        match runtime.attach(target) {
            Err(error) if error.kind() == ErrorKind::Mismatch => std::thread::sleep(RETRY_INTERVAL),
            outcome => return outcome,
        }
    }
    runtime.attach(target)
}
