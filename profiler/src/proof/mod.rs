//! What the accuracy harness needs beyond the public API. None of it is stable, or in a release build.

pub mod fuzz;
pub mod parts;
mod snapshot;

pub use crate::ruby::Defect;
pub use crate::sample::FORCE_PERF_BUFFERS;
pub use snapshot::Snapshot;

use crate::native::Libraries;
use crate::profile::Frames;
use crate::resolve::Resolver;
use crate::runtime::{self, Context, Runtime, Tables};
use crate::sample::Walker;
use crate::target::Target;
use crate::{Error, Profile, Recorder, beam, ruby};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::Pointer;
use beamsight_unwinder::record::Header;
use beamsight_unwinder::registers::Registers;
use std::collections::BTreeMap;

fn as_kind<R: Runtime>(runtime: &mut dyn Runtime) -> &mut R {
    (runtime as &mut dyn std::any::Any).downcast_mut().expect("the harness knows which runtime it started")
}

impl Resolver {
    fn beam(&mut self) -> &mut beam::Resolver {
        as_kind(&mut *self.runtime)
    }
}

/// Each of these is for a recording of one VM.
impl Recorder {
    /// Returns what has been recorded since the last call, and goes on recording.
    pub fn take_profile(&mut self) -> Profile {
        self.profile.take()
    }

    /// What `serve` does once a minute.
    pub fn renew_frames(&mut self) {
        self.forget_frames();
    }

    /// Throws away what has been recorded, and what is waiting.
    pub fn discard(&mut self) {
        self.sampler.discard();
        self.take_profile();
    }

    /// Has the timers run a program that only copies 1 KiB of stack. Its records are to be discarded.
    pub fn run_floor(&mut self) -> Result<(), Error> {
        self.sampler.start_with(if cfg!(target_arch = "aarch64") { "floor_aarch64" } else { "floor_x86_64" })
    }

    /// How many samples the next [`Self::take_profile`] will have.
    pub fn samples_so_far(&self) -> u64 {
        self.profile.samples
    }

    /// What `beamsight info --json` says of the VM.
    pub fn details(&self) -> serde_json::Value {
        self.vms[0].resolver.runtime.details(&self.vms[0].target).json
    }

    /// Starts keeping raw records, or stops. Returns those kept so far: each one's header, and its pointers.
    pub fn keep_records(&mut self, keep: bool) -> Vec<(Header, Vec<Pointer>)> {
        let kept = std::mem::replace(&mut self.kept, keep.then(Vec::new)).unwrap_or_default();
        kept.iter()
            .map(beam::Record::new)
            .map(|it| (it.header, [&it.roles[..], &it.stack, &it.root].concat()))
            .collect()
    }

    /// Breaks the walk: stale pointers in the top frame are kept.
    pub fn ignore_frame_sizes(&mut self) {
        self.vms[0].resolver.beam().use_frame_sizes = false;
    }

    /// Breaks naming: a module is taken for whichever was first seen at its address.
    pub fn ignore_fingerprints(&mut self) {
        self.vms[0].resolver.beam().ignore_fingerprints();
    }

    /// Breaks the table after it has been checked.
    pub fn shift_offset(&mut self, field: beamsight_offsets::Field, bytes: u32) -> Result<(), Error> {
        let vm = &mut self.vms[0];
        vm.resolver.beam().vm.shift_offset(field, bytes);
        self.sampler.describe(&vm.target, &vm.describe())
    }

    /// Breaks a Ruby's walk or naming, after its table has been checked.
    pub fn break_ruby(&mut self, defect: ruby::Defect) -> Result<(), Error> {
        let vm = &mut self.vms[0];
        as_kind::<ruby::Resolver>(&mut *vm.resolver.runtime).introduce(defect);
        self.sampler.describe(&vm.target, &vm.describe())
    }
}

/// What the kernel said, if the error is that it refused a program.
pub fn verifier_log(error: &Error) -> &str {
    error.verifier_log().unwrap_or_default()
}

impl Profile {
    /// How many samples were cut short for each reason.
    pub fn stop_reasons(&self) -> BTreeMap<Stop, u64> {
        self.cut_short.clone()
    }
}

/// The walk that ships, run in user space on a thread that the caller has stopped.
pub struct Inspector {
    target: Target,
    resolver: Resolver,
    libraries: Libraries,
    frames: Frames,
}

/// One stack.
#[derive(Debug)]
pub struct Walked {
    /// Root first.
    pub names: Vec<String>,
    /// The addresses behind its Erlang functions, leaf first.
    pub addresses: Vec<u64>,
    /// Why it is less than whole.
    pub stop: Option<Stop>,
}

impl Inspector {
    /// Needs no eBPF.
    pub fn attach(pid: u32, offsets: Option<&std::path::Path>) -> Result<Self, Error> {
        let mut target = Target::open(pid)?;
        let vm = runtime::attach(&mut target, &Tables::from_file(offsets)?)?;
        let resolver = Resolver::new(vm, target.mappings()?);
        Ok(Self { target, resolver, libraries: Libraries::default(), frames: Frames::default() })
    }

    /// See [`Recorder::ignore_frame_sizes`].
    pub fn ignore_frame_sizes(&mut self) {
        self.resolver.beam().use_frame_sizes = false;
    }

    /// See [`Recorder::shift_offset`].
    pub fn shift_offset(&mut self, field: beamsight_offsets::Field, bytes: u32) {
        self.resolver.beam().vm.shift_offset(field, bytes);
    }

    /// The name of the function that holds `address`.
    pub fn function_at(&mut self, address: u64) -> Option<String> {
        let Resolver { runtime, native, mappings } = &mut self.resolver;
        let frame = as_kind::<beam::Resolver>(&mut **runtime)
            .frame_at(address, &mut Context { memory: &self.target, mappings, native, frames: &mut self.frames })?;
        Some(self.frames.get(frame).name.to_string())
    }

    /// The stack of the thread that has these registers.
    pub fn walk(&mut self, registers: Registers) -> Walked {
        self.resolver.native.update(&self.target, &self.resolver.mappings, &mut self.libraries);
        let raw = Walker::new(self.resolver.describe()).thread(&self.target, &self.libraries, registers, 0);
        let stack = self.resolver.resolve(&raw, &self.target, &mut self.frames);
        let names = stack.frames.iter().map(|&frame| self.frames.get(frame).name.to_string()).collect();
        Walked { names, addresses: stack.addresses, stop: stack.stop }
    }
}
