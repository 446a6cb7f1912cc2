//! Telling from a program's file which VM it may be, which costs far less than reading its memory.

use super::Registry;
use beamsight_process::BoundedFile;
use beamsight_runtime::Runtime;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian, elf};
use std::fs::File;
use std::path::Path;
use std::rc::Rc;

/// A larger table of the names of dynamic symbols is not read.
const MAX_NAMES_BYTES: u64 = 4 << 20;

impl Registry {
    /// The runtime whose program `file` seems to be. Only attaching makes sure.
    pub fn detect(&self, file: File, path: &Path) -> Option<Rc<dyn Runtime>> {
        let data = BoundedFile::new(file);
        let symbols = symbol_names(&data).unwrap_or_default();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let has_symbol = |runtime: &&Rc<dyn Runtime>| {
            runtime.info().symbols.iter().any(|symbol| memchr::memmem::find(symbols, symbol).is_some())
        };
        let has_name = |runtime: &&Rc<dyn Runtime>| name.starts_with(runtime.info().program_prefix);
        self.runtimes.iter().find(has_symbol).or_else(|| self.runtimes.iter().find(has_name)).cloned()
    }

    pub fn detect_process(&self, pid: u32) -> Option<Rc<dyn Runtime>> {
        let path = format!("/proc/{pid}/exe");
        self.detect(File::open(&path).ok()?, &std::fs::read_link(&path).ok()?)
    }

    /// Whether a process with this name may be a VM. The name can be seen without permission to read the process.
    pub fn has_vm_name(&self, name: &str) -> bool {
        self.infos().any(|info| name.starts_with(info.program_prefix))
    }
}

fn symbol_names(data: &BoundedFile) -> Option<&[u8]> {
    let sections = elf::FileHeader64::<LittleEndian>::parse(data).ok()?.sections(LittleEndian, data).ok()?;
    let (_, names) = sections.section_by_name(LittleEndian, b".dynstr")?;
    (names.sh_size(LittleEndian) <= MAX_NAMES_BYTES).then(|| names.data(LittleEndian, data).ok())?
}
