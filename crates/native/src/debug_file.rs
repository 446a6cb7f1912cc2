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

/// Checking a link's CRC means reading the whole file.
const MAX_LINKED_BYTES: u64 = 1 << 30;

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

    let (name, expected) = elf.gnu_debuglink().ok()??;
    let (name, folder) = (Path::new(OsStr::from_bytes(name)).file_name()?, path.parent()?);
    let mirror = Path::new(DEBUG_ROOT).join(folder.strip_prefix("/").ok()?);
    for candidate in [folder.join(name), folder.join(".debug").join(name), mirror.join(name)] {
        match open(&candidate).map(|file| (crc(&file), file)) {
            Some((Some(crc), file)) if crc == expected => return Some(file),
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
    (file.metadata().ok()?.len() <= MAX_LINKED_BYTES).then_some(())?;
    let (mut reader, mut hasher) =
        (BufReader::with_capacity(1 << 16, file.take(MAX_LINKED_BYTES)), crc32fast::Hasher::new());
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
