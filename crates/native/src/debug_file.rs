//! Finds a binary's separate debug file under the target's root, where GDB would look.

use crate::elf::Elf;
use beamsight_process::{Backing, BoundedFile, Region, Target};
use beamsight_profile::printable;
use object::{Object, ReadRef};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const DEBUG_ROOT: &str = "/usr/lib/debug";

/// The largest file that is accepted through `.gnu_debuglink`, since checking its CRC means reading all of it.
const MAX_LINKED_BYTES: u64 = 1 << 30;

/// Opens the debug file of `elf`, which is mapped at `region`: first by build id, and then by `.gnu_debuglink`. A file
/// that is in the right place but belongs to another build is not used, and adds a notice for the user.
pub(crate) fn find<'a>(
    target: &dyn Target,
    region: &Region,
    elf: &Elf<'a, impl ReadRef<'a>>,
    notices: &mut Vec<String>,
) -> Option<File> {
    let Backing::File { path, inode, .. } = &region.backing else { return None };
    let open = |candidate: &Path| {
        let file = target.open_in_root(candidate)?;
        // A link may name the binary itself.
        (file.metadata().ok()?.ino() != *inode).then_some(file)
    };
    let mut reject = |candidate: &Path, why| {
        notices.push(printable(&format!("{} is not used for {}: {why}", candidate.display(), path.display())));
    };

    if let Some(id @ [first, rest @ ..]) = elf.build_id().ok().flatten() {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        let candidate = PathBuf::from(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{rest}.debug"));
        match open(&candidate) {
            Some(file) if has_build_id(&file, id) => return Some(file),
            Some(_) => reject(&candidate, "its build id differs"),
            None => {}
        }
    }

    let (name, expected_crc) = elf.gnu_debuglink().ok()??;
    let name = Path::new(OsStr::from_bytes(name)).file_name()?;
    let folder = path.parent()?;
    let mirror = Path::new(DEBUG_ROOT).join(folder.strip_prefix("/").ok()?);
    for candidate in [folder.join(name), folder.join(".debug").join(name), mirror.join(name)] {
        match open(&candidate).map(|file| (crc(&file), file)) {
            Some((Some(crc), file)) if crc == expected_crc => return Some(file),
            Some((Some(_), _)) => reject(&candidate, "its CRC is wrong"),
            Some((None, _)) => reject(&candidate, "it is unreadable, or over 1 GiB"),
            None => {}
        }
    }
    None
}

fn has_build_id(file: &File, id: &[u8]) -> bool {
    let Ok(data) = file.try_clone().map(BoundedFile::new) else { return false };
    Elf::parse(&data).is_ok_and(|elf| elf.build_id().is_ok_and(|found| found == Some(id)))
}

fn crc(file: &File) -> Option<u32> {
    if file.metadata().ok()?.len() > MAX_LINKED_BYTES {
        return None;
    }
    let mut reader = BufReader::with_capacity(1 << 16, file.take(MAX_LINKED_BYTES));
    let mut hasher = crc32fast::Hasher::new();
    loop {
        let bytes = reader.fill_buf().ok()?;
        if bytes.is_empty() {
            return Some(hasher.finalize());
        }
        hasher.update(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
}
