//! `beamsight info`: what this kernel and a VM support, and all that a bug report needs.

mod process;

use crate::console::{Outcome, say};
use beamsight_engine::ptrace::PTRACE_OFFER;
use beamsight_engine::recorder::DEFAULT_FREQUENCY;
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::{Capacity, Sampler, Support, Transport, Trigger};
use beamsight_native::Kallsyms;
use beamsight_offsets::Arch;
use beamsight_process::{Error, LiveProcess};
use beamsight_profile::{Kind, printable};
use beamsight_runtime::{RuntimeInfo, VmDetails};
use process::ProcessFacts;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("one").args(["pid", "node"])))]
pub(crate) struct Arguments {
    /// A VM to examine as well
    #[arg(short, long, value_parser = crate::pids::one)]
    pid: Option<u32>,
    /// The same, by the node name of an Erlang VM
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Check this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE", requires = "one")]
    offsets: Option<PathBuf>,
}

/// The whole report. Its fields are those of `--json`, and [`Info::lines`] gives it as text.
#[derive(Serialize)]
struct Info {
    version: &'static str,
    kernel: Kernel,
    /// The built-in offset tables.
    tables: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<ProcessFacts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vm: Option<VmFacts>,
    /// Why the process could not be attached to.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Kernel {
    release: String,
    arch: Arch,
    /// Whether the eBPF programs load and their timers open, and if not, why.
    supported: bool,
    error: Option<String>,
    /// How samples reach user space. This and the next two fields have no values if sampling is not supported.
    buffer: Option<&'static str>,
    user_stacks_in_kernel: Option<bool>,
    /// For each runtime whose walk needs thread-local storage: whether eBPF can find that. The key is
    /// `LANGUAGE_stacks`.
    #[serde(flatten)]
    stacks: BTreeMap<String, Option<bool>>,
    /// Why `user_stacks_in_kernel` or an entry of `stacks` is false.
    limited_by: Option<String>,
    /// Whether kernel frames can be symbolized.
    kernel_symbols: bool,
}

#[derive(Serialize)]
struct VmFacts {
    pid: u32,
    /// The runtime's own facts, for `--json`.
    #[serde(flatten)]
    json: serde_json::Value,
    /// The runtime's own facts as text: a name and a value for each row.
    #[serde(skip)]
    rows: Vec<(&'static str, String)>,
    #[serde(skip)]
    runtime: &'static RuntimeInfo,
    notices: Vec<String>,
}

/// If the VM cannot be attached to, the report is still printed before the error, since a bug report then needs it.
pub(crate) fn run(Arguments { pid, node, json, offsets }: Arguments, registry: &Registry) -> Outcome {
    let registry = &registry.with_table_file(offsets.as_deref())?;
    let pid = node.map(|node| crate::choice::choose(Some(&node), registry)).transpose()?.or(pid);
    let mut target = pid.map(LiveProcess::open).transpose()?;
    let (vm, refusal) = match target.as_mut().map(|target| examine(target, registry)).transpose() {
        Ok(vm) => (vm, None),
        Err(error) => (None, Some(error)),
    };
    let support = try_sampling(registry);
    let info = Info {
        version: env!("CARGO_PKG_VERSION"),
        kernel: Kernel::new(&support, registry),
        tables: registry.runtimes().iter().flat_map(|runtime| runtime.built_in_tables()).collect(),
        process: target.as_ref().map(ProcessFacts::of),
        vm,
        error: refusal.as_ref().map(Error::to_string),
    };

    let text = if json { serde_json::to_string_pretty(&info)? } else { info.lines(registry).join("\n") };
    writeln!(std::io::stdout(), "{text}")?;
    if !json && let Some(vm) = &info.vm {
        for notice in &vm.notices {
            say(format!("note: {notice}"));
        }
    }
    if let Some(error) = refusal {
        return Err(error.into());
    }
    let checked = support.and_then(|support| info.vm.map_or(Ok(()), |vm| support.check(vm.pid, vm.runtime)));
    Ok(checked.map_err(|error| format!("{error}{PTRACE_OFFER}"))?)
}

fn examine(target: &mut LiveProcess, registry: &Registry) -> Result<VmFacts, Error> {
    let mut vm = registry.attach(target)?;
    let VmDetails { json, rows } = vm.details(target);
    Ok(VmFacts { pid: target.pid, json, rows, runtime: vm.info(), notices: vm.take_notices() })
}

/// Finds out what the kernel supports by starting a sampler that has no target, and so samples nothing. Loading the
/// programs alone would not tell, since opening the timers takes further privileges.
fn try_sampling(registry: &Registry) -> Result<Support, Error> {
    let capacity = Capacity { targets: 1, table_chunks: 0 };
    let walks = registry.infos().map(|info| info.walk).collect();
    let mut sampler = Sampler::load(Trigger::Timer(DEFAULT_FREQUENCY), capacity, walks, Transport::Best)?;
    sampler.start().map(|()| sampler.support)
}

/// The runtimes whose stacks some kernels hide, each paired with its key in [`Kernel::stacks`].
fn limited_runtimes(registry: &Registry) -> impl Iterator<Item = (String, &'static RuntimeInfo)> {
    registry.infos().filter(|info| info.walk.needs_thread_pointer()).filter_map(|info| match info.function_kind {
        Kind::Function(language) => Some((format!("{}_stacks", language.name()), info)),
        _ => None,
    })
}

impl Kernel {
    fn new(outcome: &Result<Support, Error>, registry: &Registry) -> Self {
        let support = outcome.as_ref().ok();
        let has_thread_pointer = support.map(|support| support.thread_pointer.is_ok());
        Self {
            release: rustix::system::uname().release().to_string_lossy().into(),
            arch: Arch::HOST,
            supported: outcome.is_ok(),
            error: outcome.as_ref().err().map(Error::to_string),
            buffer: support.map(|support| if support.ring_buffer { "ring buffer" } else { "perf buffers" }),
            user_stacks_in_kernel: support.map(|support| support.saved_registers.is_ok()),
            stacks: limited_runtimes(registry).map(|(key, _)| (key, has_thread_pointer)).collect(),
            limited_by: support.and_then(|support| support.thread_pointer.err()).map(|why| why.to_string()),
            kernel_symbols: support.is_some_and(|support| support.names_on_demand) || !Kallsyms::load().is_empty(),
        }
    }
}

impl Info {
    fn lines(&self, registry: &Registry) -> Vec<String> {
        let kernel = &self.kernel;
        let answer = |yes| if yes { "yes" } else { "no" };
        let row = |name: &str, value: &str| format!("{name:<29}{}", printable(value));
        let mut rows = vec![
            row("beamsight", self.version),
            row("Kernel", &format!("Linux {} on {}", kernel.release, kernel.arch)),
            row("Can sample", answer(kernel.supported)),
        ];
        if let Some(buffer) = kernel.buffer {
            rows.push(row("Samples arrive by", buffer));
        }
        if let Some(yes) = kernel.user_stacks_in_kernel {
            rows.push(row("User stacks in system calls", answer(yes)));
        }
        for (key, runtime) in limited_runtimes(registry) {
            if let Some(yes) = kernel.stacks[&key] {
                rows.push(row(&format!("{} stacks", runtime.name), answer(yes)));
            }
        }
        rows.extend(kernel.error.iter().chain(&kernel.limited_by).map(|why| row("Why not", why)));
        rows.push(row("Kernel frames have names", answer(kernel.kernel_symbols)));
        rows.push(row("Offset tables", &self.tables.join(", ")));
        if let Some(process) = &self.process {
            rows.extend(process.rows().iter().map(|(name, value)| row(name, value)));
        }
        if let Some(vm) = &self.vm {
            rows.extend(vm.rows.iter().map(|(name, value)| row(name, value)));
        }
        if let Some(error) = &self.error {
            rows.push(row("Cannot attach", error));
        }
        rows
    }
}
