//! Opening the target's files. Its paths are not trusted: they stay inside its root, and only
//! regular files are ever opened, since opening a device or a pipe can hang or have effects.

use super::LiveProcess;
use crate::mappings::{Backing, Region};
use rustix::fs::{FileType, Mode, OFlags, fstat, fstatfs, openat, readlinkat};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// File systems whose files pass for regular, but are made up as they are read, as `/proc/kmsg` is: proc, sysfs,
/// debugfs, tracefs, securityfs, cgroup, cgroup2, configfs, efivarfs and bpf.
const MADE_UP: [u32; 10] = [
    0x9fa0,
    0x6265_6572,
    0x6462_6720,
    0x7472_6163,
    0x7363_6673,
    0x27_e0eb,
    0x6367_7270,
    0x6265_6570,
    0xde5e_81e4,
    0xcafe_4a11,
];

/// Names a file without opening it.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub(super) fn open_mapped(process: &LiveProcess, region: &Region) -> Option<File> {
    let Backing::File { path, inode, .. } = &region.backing else { return None };
    let is_it = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == *inode);
    // `map_files` has even a deleted file, but needs CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
    (handle(process, &format!("map_files/{:x}-{:x}", region.start, region.end)).and_then(regular))
        .or_else(|| handle(process, "exe").and_then(regular).filter(is_it))
        .or_else(|| open_in_root(process, path).filter(is_it))
}

pub(super) fn open_in_root(process: &LiveProcess, path: &Path) -> Option<File> {
    regular(resolve(handle(process, "root")?, path)?)
}

fn handle(process: &LiveProcess, name: &str) -> Option<OwnedFd> {
    let handle = process.folder.open_relative_flags(name, HANDLE);
    handle.inspect_err(|error| tracing::trace!(%error, "cannot open a file in /proc")).ok().map(OwnedFd::from)
}

fn regular(handle: OwnedFd) -> Option<File> {
    FileType::from_raw_mode(fstat(&handle).ok()?.st_mode).is_file().then_some(())?;
    (!MADE_UP.contains(&(fstatfs(&handle).ok()?.f_type as u32))).then_some(())?;
    // Opening would wait for whoever has a lease on the file.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()
}

/// What `openat2` does with `RESOLVE_IN_ROOT`, which Linux 5.4 lacks.
fn resolve(root: OwnedFd, path: &Path) -> Option<OwnedFd> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let (mut trail, mut rest, mut links) = (vec![root], reversed(path), 0);
    while let Some(name) = rest.pop() {
        match name.as_bytes() {
            b"/" => trail.truncate(1),
            b"." => {}
            b".." => trail.truncate((trail.len() - 1).max(1)),
            _ => {
                let handle = openat(trail.last()?, &name, HANDLE | OFlags::NOFOLLOW, Mode::empty()).ok()?;
                match readlinkat(&handle, "", []) {
                    Ok(_) if links == MAX_LINKS => return None,
                    Ok(link) => {
                        links += 1;
                        rest.extend(reversed(Path::new(OsStr::from_bytes(link.as_bytes()))));
                    }
                    Err(_) => trail.push(handle),
                }
            }
        }
    }
    trail.pop()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn no_path_leaves_the_root_or_opens_a_special_file() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        std::fs::create_dir_all(root.join("lib")).unwrap();
        std::fs::write(outside.path().join("file"), "outside").unwrap();
        std::fs::write(root.join("file"), "inside").unwrap();
        for (name, link) in [("absolute", "/file"), ("up", "../../../file"), ("loop", "loop")] {
            symlink(link, root.join("lib").join(name)).unwrap();
        }
        symlink(outside.path().join("file"), root.join("escape")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, root.join("pipe"), Mode::RWXU).unwrap();

        let read = |path| {
            let file = regular(resolve(File::open(&root).unwrap().into(), Path::new(path))?)?;
            std::io::read_to_string(file).ok()
        };
        for path in ["/file", "/../file", "/lib/absolute", "/lib/up", "lib/./../file"] {
            assert_eq!(read(path).as_deref(), Some("inside"), "{path}");
        }
        for path in ["/escape", "/lib/loop", "/pipe", "/lib", "/file/more"] {
            assert_eq!(read(path), None, "{path}");
        }
    }

    #[test]
    fn no_file_that_the_kernel_makes_up_is_opened() {
        let own = LiveProcess::open(std::process::id()).unwrap();
        let paths = [std::env::current_exe().unwrap(), "/proc/self/status".into()];
        assert_eq!(paths.map(|path| open_in_root(&own, &path).is_some()), [true, false]);
    }
}
