//! `beamsight info`

use super::{Outcome, say};
use crate::error::Cause;
use crate::native::KernelSymbols;
use crate::runtime::{self, Details, Tables};
use crate::sample::{Capacity, Sampler, Trigger};
use crate::target::Target;
use crate::{Error, Options};
use beamsight_offsets::{AnyTable, Arch};
use beamsight_unwinder::Runtime;
use serde::Serialize;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A VM to examine as well
    #[arg(short, long, value_parser = super::pids::one)]
    pid: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Check this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE", requires = "pid")]
    offsets: Option<PathBuf>,
}

#[derive(Serialize)]
struct Info {
    version: &'static str,
    kernel: Kernel,
    /// The built-in offset tables.
    tables: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vm: Option<Vm>,
}

#[derive(Serialize)]
struct Kernel {
    release: String,
    arch: Arch,
    /// Whether the eBPF programs load and their timers open, and if not, why.
    supported: bool,
    error: Option<String>,
    buffer: Option<&'static str>,
    user_stacks_in_kernel: Option<bool>,
    ruby_stacks: Option<bool>,
    /// Why either of the two is false.
    limited_by: Option<String>,
    kernel_symbols: bool,
}

#[derive(Serialize)]
struct Vm {
    pid: u32,
    #[serde(flatten)]
    json: serde_json::Value,
    #[serde(skip)]
    rows: Vec<(&'static str, String)>,
    #[serde(skip)]
    runtime: Runtime,
    notices: Vec<String>,
}

pub(super) fn run(arguments: Arguments) -> Outcome {
    let vm = arguments.pid.map(|pid| examine(pid, arguments.offsets.as_deref())).transpose()?;
    let sampler = Sampler::load(
        Trigger::Timer(Options::default().frequency),
        Capacity { targets: 1, table_chunks: 0 },
        Runtime::ALL.into(),
    )
    // Perf events take privileges that loading does not. With no target, nothing is sampled.
    .and_then(|mut sampler| sampler.start().map(|()| sampler.support));
    let support = sampler.as_ref().ok();
    let kernel = Kernel {
        release: rustix::system::uname().release().to_string_lossy().into(),
        arch: Arch::HOST,
        supported: sampler.is_ok(),
        error: sampler.as_ref().err().map(Error::to_string),
        buffer: support.map(|support| if support.ring_buffer { "ring buffer" } else { "perf buffers" }),
        user_stacks_in_kernel: support.map(|support| support.saved_registers.is_ok()),
        ruby_stacks: support.map(|support| support.thread_pointer.is_ok()),
        limited_by: support.and_then(|support| support.thread_pointer.err()).map(|why| why.to_string()),
        kernel_symbols: !KernelSymbols::load().is_empty(),
    };
    let info = Info {
        version: env!("CARGO_PKG_VERSION"),
        kernel,
        tables: AnyTable::built_in().iter().map(AnyTable::name).collect(),
        vm,
    };

    let text = if arguments.json { serde_json::to_string_pretty(&info)? } else { info.lines().join("\n") };
    writeln!(std::io::stdout(), "{text}")?;
    if !arguments.json {
        info.vm.iter().flat_map(|vm| &vm.notices).for_each(|notice| say(format!("note: {notice}")));
    }
    let support = sampler?;
    if let Some(Vm { pid, runtime: Runtime::Ruby, .. }) = info.vm {
        support.thread_pointer.map_err(|why| Error::from(Cause::NoRubyStacks { pid, why }))?;
    }
    Ok(())
}

fn examine(pid: u32, offsets: Option<&Path>) -> Result<Vm, Error> {
    let tables = Tables::from_file(offsets)?;
    let mut target = Target::open(pid)?;
    let mut vm = runtime::attach(&mut target, &tables)?;
    let Details { json, rows } = vm.details(&target);
    Ok(Vm { pid: target.pid, json, rows, runtime: vm.kind(), notices: vm.take_notices() })
}

impl Info {
    fn lines(&self) -> Vec<String> {
        let kernel = &self.kernel;
        let answer = |yes| if yes { "yes" } else { "no" }.to_string();
        let mut rows = vec![
            ("beamsight", self.version.into()),
            ("Kernel", format!("Linux {} on {}", kernel.release, kernel.arch)),
        ];
        rows.push(("Can sample", answer(kernel.supported)));
        rows.extend(kernel.buffer.map(|buffer| ("Samples arrive by", buffer.into())));
        rows.extend(kernel.user_stacks_in_kernel.map(|yes| ("User stacks in system calls", answer(yes))));
        rows.extend(kernel.ruby_stacks.map(|yes| ("Ruby stacks", answer(yes))));
        rows.extend(kernel.limited_by.clone().map(|why| ("Why not", why)));
        rows.push(("Kernel frames have names", answer(kernel.kernel_symbols)));
        rows.push(("Offset tables", self.tables.join(", ")));
        rows.extend(self.vm.iter().flat_map(|vm| vm.rows.clone()));
        rows.into_iter().map(|(name, value)| format!("{name:<29}{value}")).collect()
    }
}
