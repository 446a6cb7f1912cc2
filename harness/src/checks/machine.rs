//! What only a guest may try, since it changes the whole machine: CPU hotplug, and kernel lockdown.

use super::recording::{discard, fold, progress, start};
use super::{Check, Job, Outcome};
use crate::folded::Folded;
use crate::ruby::Ruby;
use anyhow::{Context, Result, ensure};
use beamsight_engine::recorder::{Method, Mode, Recorder};
use beamsight_engine::sampler::{DEFAULT_MAX_OVERHEAD, Transport};
use beamsight_profile::View;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};
use std::process::Command;
use std::time::{Duration, Instant};

/// The guest boots with this CPU offline.
const SECOND_CPU: usize = 1;
const SECOND_CPU_ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";

const FREQUENCY: u32 = 299;

/// A recorder that has no events on the second CPU gets none, or one for a block that had already begun.
const WANTED_SAMPLES: u64 = 100;
const PATIENCE: Duration = Duration::from_secs(20);

/// One way of recording.
struct Way {
    name: &'static str,
    transport: Transport,
    off_cpu: bool,
}

const WAYS: [Way; 3] = [
    Way { name: "the kernel's best buffer", transport: Transport::Best, off_cpu: false },
    Way { name: "perf buffers", transport: Transport::PerfBuffers, off_cpu: false },
    Way { name: "off CPU", transport: Transport::Best, off_cpu: true },
];

pub(super) fn run(job: &Job<Ruby>, outcome: &mut Outcome) -> Result<()> {
    ensure!(std::process::id() == 1, "these checks change the machine, so they run only in a guest");
    progress("starting the VM");
    let mut node = job.vm.start(&job.workloads, &job.flags)?;
    node.run("napping")?;
    hotplug(node.pid(), outcome)?;
    // Last, since it cannot be undone.
    outcome.checks.push(lockdown(job, node.pid())?);
    Ok(())
}

fn hotplug(pid: u32, outcome: &mut Outcome) -> Result<()> {
    if !std::fs::read_to_string(SECOND_CPU_ONLINE).is_ok_and(|state| state.trim() == "0") {
        outcome.checks.push(Check::not_run("CPU hotplug", "this kernel has no CPU that can be brought online"));
        return Ok(());
    }
    let mut recorders = WAYS.iter().map(|way| attach(pid, way)).collect::<Result<Vec<_>>>()?;
    outcome.identify(&recorders[0]);

    // The recorders are not polled between the steps, so they never see the CPU offline again.
    for (event, states) in [("comes online", &["1"][..]), ("goes offline and comes back", &["0", "1"])] {
        progress(&format!("a CPU {event}"));
        for state in states {
            std::fs::write(SECOND_CPU_ONLINE, state).context("cannot change the second CPU's state")?;
        }
        let mut second_only = CpuSet::new();
        second_only.set(SECOND_CPU);
        sched_setaffinity(Pid::from_raw(pid as i32), &second_only)?;
        recorders.iter_mut().for_each(discard);

        let start = Instant::now();
        while recorders.iter().any(|it| it.profile.samples < WANTED_SAMPLES) && start.elapsed() < PATIENCE {
            for recorder in &mut recorders {
                ensure!(recorder.poll(Duration::from_millis(10))?, "the VM died");
            }
        }
        for (way, recorder) in WAYS.iter().zip(&mut recorders) {
            let profile = recorder.profile.take();
            let (samples, stacks) = (profile.samples, fold(&profile, View::default())?);
            outcome.samples += samples;
            outcome.checks.push(Check::of(
                &format!("a CPU that {event} is sampled: {}", way.name),
                samples >= WANTED_SAMPLES && is_mostly_right(way, &stacks),
                [vec![format!("{samples} samples")], stacks.examples()].concat(),
            ));
        }
    }
    Ok(())
}

fn attach(pid: u32, way: &Way) -> Result<Recorder> {
    progress(&format!("attaching: {}", way.name));
    start(
        pid,
        Mode::sampling(FREQUENCY, way.off_cpu, Some(DEFAULT_MAX_OVERHEAD)),
        beamsight::runtimes(),
        Method::Ebpf(way.transport),
    )
}

/// Whether most of the workload's time is in the method that works, or off CPU in the one that sleeps.
fn is_mostly_right(way: &Way, stacks: &Folded) -> bool {
    let method = if way.off_cpu { "Napping.nap" } else { "Napping.work" };
    2 * stacks.count(|stack| stack.has(method)) > stacks.count(|stack| stack.has("Napping.run"))
}

fn lockdown(job: &Job<Ruby>, pid: u32) -> Result<Check> {
    const NAME: &str = "lockdown is named as the cause";
    const SECURITYFS: &str = "/sys/kernel/security";
    progress("locking the kernel down");
    let mounted = mount("securityfs", SECURITYFS, "securityfs", MountFlags::empty(), None);
    if mounted.is_err() || std::fs::write(format!("{SECURITYFS}/lockdown"), "confidentiality").is_err() {
        return Ok(Check::not_run(NAME, "this kernel cannot be locked down"));
    }
    // Lockdown must be detected without securityfs, which a container lacks too.
    unmount(SECURITYFS, UnmountFlags::empty())?;
    let output = Command::new(&job.beamsight).args(["record", "-d1s", "-o-", &format!("--pid={pid}")]).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let is_named = output.status.code() == Some(1) && errors.contains("locked down in confidentiality mode");
    Ok(Check::of(NAME, is_named, vec![errors.into()]))
}
