//! The program and the libraries of a core. A core has only the first page of each, by which the right file is known.

use crate::live::files::open_under;
use crate::memory::PAGE;
use crate::user_rights::as_user;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, elf};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// `strip` changes the file's own header. The program headers and the build id follow that.
const HEADER_BYTES: usize = size_of::<elf::FileHeader64<LittleEndian>>();

/// An ELF file that the process had mapped.
pub(super) struct Program {
    /// `Err` says why it cannot be used, in words that follow its path.
    pub file: Result<File, &'static str>,
    /// Whether the core has its first page.
    pub is_checked: bool,
    /// The offsets of its executable segments.
    code: Vec<Range<u64>>,
}

impl Program {
    /// Looks for it at its `path` under `root`, and then directly in `root`. `first_page` is what the core has of it.
    /// `None` if it is no ELF file.
    pub fn find(path: &Path, root: &Path, first_page: Option<Vec<u8>>) -> Option<Self> {
        if first_page.as_ref().is_some_and(|page| !page.starts_with(&elf::ELFMAG)) {
            return None;
        }
        let mut found = Err("is not there");
        for path in [path, Path::new(path.file_name()?)] {
            let Ok(Some(file)) = as_user(|| Ok::<_, std::io::Error>(open_under(root, path))) else { continue };
            let mut page = vec![0; PAGE as usize];
            let is_elf = file.read_at(&mut page, 0).is_ok() && page.starts_with(&elf::ELFMAG);
            if is_elf && first_page.as_ref().is_none_or(|own| own[HEADER_BYTES..] == page[HEADER_BYTES..]) {
                found = Ok((file, page));
                break;
            }
            found = Err("is another build than the one that the process ran");
        }
        // With neither the page nor the file, only the name tells a library from data.
        let code = match first_page.as_ref().or(found.as_ref().ok().map(|(_, page)| page)) {
            Some(page) => code_of(page).unwrap_or_default(),
            None => path.file_name()?.to_string_lossy().contains(".so").then(Vec::new)?,
        };
        Some(Self { file: found.map(|(file, _)| file), is_checked: first_page.is_some(), code })
    }

    /// Whether a mapping of these offsets is executable. `gcore` does not say that of what it leaves out.
    pub fn is_code(&self, offsets: Range<u64>) -> bool {
        self.code.iter().any(|code| offsets.start <= code.start && code.end <= offsets.end)
    }
}

fn code_of(page: &[u8]) -> Option<Vec<Range<u64>>> {
    let headers = elf::FileHeader64::<LittleEndian>::parse(page).ok()?.program_headers(LittleEndian, page).ok()?;
    let code = headers
        .iter()
        .filter(|it| it.p_type(LittleEndian) == elf::PT_LOAD && it.p_flags(LittleEndian) & elf::PF_X != 0);
    Some(code.map(|it| it.file_range(LittleEndian)).map(|(start, bytes)| start..start.saturating_add(bytes)).collect())
}
