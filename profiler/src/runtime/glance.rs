//! Telling from a program's file which VM it may be, which costs far less than reading its memory.

use crate::target::RationedFile;
use crate::{beam, ruby};
use beamsight_unwinder::Runtime;
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian, elf};
use std::fs::File;
use std::path::Path;

const MAX_NAMES_BYTES: u64 = 4 << 20;

/// How a runtime's programs are known.
pub(crate) struct Looks {
    /// How its program's name starts, for a build that has none of the symbols.
    pub name: &'static str,
    /// One of these is among the names of its dynamic symbols.
    pub symbols: &'static [&'static [u8]],
}

const ALL: [(Runtime, Looks); 2] = [(Runtime::Beam, beam::LOOKS), (Runtime::Ruby, ruby::LOOKS)];

pub(crate) fn glance(file: File, path: &Path) -> Option<Runtime> {
    let data = RationedFile::new(file);
    let names = || {
        let sections = elf::FileHeader64::<LittleEndian>::parse(&data).ok()?.sections(LittleEndian, &data).ok()?;
        let (_, names) = sections.section_by_name(LittleEndian, b".dynstr")?;
        (names.sh_size(LittleEndian) <= MAX_NAMES_BYTES).then(|| names.data(LittleEndian, &data).ok())?
    };
    let (names, name) = (names().unwrap_or_default(), path.file_name().unwrap_or_default().to_string_lossy());
    let by_symbol = |looks: &Looks| looks.symbols.iter().any(|symbol| memchr::memmem::find(names, symbol).is_some());
    let found = ALL.iter().find(|(_, looks)| by_symbol(looks));
    found.or_else(|| ALL.iter().find(|(_, looks)| name.starts_with(looks.name))).map(|&(runtime, _)| runtime)
}

pub(crate) fn glance_at_process(pid: u32) -> Option<Runtime> {
    let path = format!("/proc/{pid}/exe");
    glance(File::open(&path).ok()?, &std::fs::read_link(&path).ok()?)
}

/// A process's name can be seen without leave to read it.
pub(crate) fn has_vm_name(name: &str) -> bool {
    ALL.iter().any(|(_, looks)| name.starts_with(looks.name))
}
