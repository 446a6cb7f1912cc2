//! Has the kernel name its own addresses, one at a time. That spares reading `/proc/kallsyms`, and needs no `CAP_SYSLOG`.

use super::object::BpfObject;
use super::syscall;
use aya::maps::{Array, IterableMap, MapData};
use aya::programs::{ProgramFd, ProgramType};
use aya::sys::{BpfHelper, is_helper_supported};
use beamsight_process::{Failed, Result};
use beamsight_unwinder::interface::{KernelName, NameFormat};
use std::os::fd::AsFd;

/// The kernel's `printf` gives `NAME` for this, or `NAME [MODULE]`, or the address itself if no function has it.
const FORMAT: NameFormat = *b"%ps\0\0\0\0\0";

/// It outlives the sampler that loaded it.
pub(crate) struct KernelNames {
    program: ProgramFd,
    name: Array<MapData, KernelName>,
}

impl KernelNames {
    /// Whether this kernel has `bpf_snprintf`, which came in Linux 5.13.
    pub fn are_offered() -> bool {
        is_helper_supported(ProgramType::TracePoint, BpfHelper::BPF_FUNC_snprintf).unwrap_or(false)
    }

    pub(super) fn load(object: &mut BpfObject) -> Result<Self> {
        const PREPARE: &str = "prepare the naming of kernel frames";
        let mut format: Array<MapData, NameFormat> = object.take_map("NAME_FORMAT")?;
        format.set(0, FORMAT, 0).or_cannot(PREPARE)?;
        syscall::freeze(format.map().fd().as_fd()).or_cannot(PREPARE)?;
        let program = object.load("name_address")?.try_clone().or_cannot(PREPARE)?;
        syscall::run(program.as_fd(), 0).or_cannot(PREPARE)?;
        Ok(Self { program, name: object.take_map("KERNEL_NAME")? })
    }

    /// The name of the function that holds `address`.
    pub fn name(&mut self, address: u64) -> Option<String> {
        syscall::run(self.program.as_fd(), address).ok()?;
        let text = self.name.get(&0, 0).ok()?;
        let name = text.split(|byte| matches!(byte, 0 | b' ')).next()?;
        (!name.is_empty() && !name.starts_with(b"0x")).then(|| String::from_utf8_lossy(name).into())
    }
}
