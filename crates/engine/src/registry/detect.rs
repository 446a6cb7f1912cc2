//! Guesses from a program's file which runtime it is. That costs far less than reading a process's memory.

use super::Registry;
use beamsight_process::{BoundedFile, LiveProcess};
use beamsight_runtime::Runtime;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian, elf};
use std::fs::File;
use std::path::Path;
use std::rc::Rc;

/// A larger `.dynstr` section is not read.
const MAX_NAMES_BYTES: u64 = 4 << 20;

impl Registry {
    /// The runtime whose program `file` seems to be, by its dynamic symbols or else by the name in `path`. Only
    /// attaching makes sure.
    pub fn detect(&self, file: File, path: &Path) -> Option<Rc<dyn Runtime>> {
        let data = BoundedFile::new(file);
        let symbols = symbol_names(&data).unwrap_or_else(|error| {
            tracing::trace!(%error, "cannot read the dynamic symbols of a program");
            &[]
        });
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let has_symbol = |runtime: &&Rc<dyn Runtime>| {
            runtime.info().symbols.iter().any(|symbol| memchr::memmem::find(symbols, symbol).is_some())
        };
        let has_name = |runtime: &&Rc<dyn Runtime>| name.starts_with(runtime.info().program_prefix);
        self.runtimes.iter().find(has_symbol).or_else(|| self.runtimes.iter().find(has_name)).cloned()
    }

    /// Like [`Self::detect`], for the program that the process `pid` runs. `None` too if that cannot be opened.
    pub fn detect_process(&self, pid: u32) -> Option<Rc<dyn Runtime>> {
        let link = format!("/proc/{pid}/exe");
        let opened = File::open(&link).and_then(|file| Ok((file, std::fs::read_link(&link)?)));
        let (file, path) =
            opened.inspect_err(|error| tracing::trace!(pid, %error, "cannot open the program of a process")).ok()?;
        self.detect(file, &path)
    }

    /// If `vm` is of a runtime that forks workers: the pids of the VMs of that runtime below it.
    pub fn workers(&self, vm: &LiveProcess) -> Vec<u32> {
        let forking =
            |pid| self.detect_process(pid).map(|it| it.info()).filter(|it| it.forks_workers).map(|it| it.name);
        let Some(name) = forking(vm.pid) else { return Vec::new() };
        vm.descendants().into_iter().filter(|&pid| forking(pid) == Some(name)).collect()
    }

    /// Whether a process with this name may be a VM. The name can be seen without permission to read the process.
    pub(crate) fn has_vm_name(&self, name: &str) -> bool {
        self.infos().any(|info| name.starts_with(info.program_prefix))
    }
}

/// The names of a program's dynamic symbols, as one run of bytes. Empty if it has none, or too many.
fn symbol_names(data: &BoundedFile) -> object::Result<&[u8]> {
    let sections = elf::FileHeader64::<LittleEndian>::parse(data)?.sections(LittleEndian, data)?;
    match sections.section_by_name(LittleEndian, b".dynstr") {
        Some((_, names)) if names.sh_size(LittleEndian) <= MAX_NAMES_BYTES => names.data(LittleEndian, data),
        _ => Ok(&[]),
    }
}
