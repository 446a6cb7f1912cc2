//! Opens a target's files safely.
//!
//! The target controls its paths, so they are not trusted. A path stays inside the target's root, and only regular
//! files are ever opened, since opening a device or a pipe can hang or have effects. So each file is first reached as a
//! *handle* (`O_PATH`), which names it without opening it, and is opened only once it has been checked.

use super::{LiveProcess, cause};
use crate::mappings::{Backing, Region};
use rustix::fs::{FileType, Mode, OFlags, fstat, fstatfs, openat, readlinkat};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// The most symbolic links that one path may pass, as in the kernel.
const MAX_LINKS: usize = 40;

/// The magic numbers of the file systems whose files look regular, but are made up as they are read. Reading one can
/// block or have effects, as with `/proc/kmsg`.
const VIRTUAL_FILE_SYSTEMS: [u32; 10] = [
    0x9fa0,      // proc
    0x6265_6572, // sysfs
    0x6462_6720, // debugfs
    0x7472_6163, // tracefs
    0x7363_6673, // securityfs
    CGROUP_FILE_SYSTEMS[0],
    CGROUP_FILE_SYSTEMS[1],
    0x6265_6570, // configfs
    0xde5e_81e4, // efivarfs
    0xcafe_4a11, // bpf
];

/// Versions 1 and 2.
const CGROUP_FILE_SYSTEMS: [u32; 2] = [0x27_e0eb, 0x6367_7270];

/// The flags that give a handle.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Tries three ways to the file. The last two may lead to another file by now, so they must find the mapped inode.
pub(super) fn open_mapped(process: &LiveProcess, region: &Region) -> Option<File> {
    let Backing::File { path, inode, .. } = &region.backing else { return None };
    let has_mapped_inode = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == *inode);
    // `map_files` has even a deleted file, but needs CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
    (handle(process, &format!("map_files/{:x}-{:x}", region.start, region.end)).and_then(open_if_regular))
        .or_else(|| handle(process, "exe").and_then(open_if_regular).filter(has_mapped_inode))
        .or_else(|| open_in_root(process, path).filter(has_mapped_inode))
}

pub(super) fn open_in_root(process: &LiveProcess, path: &Path) -> Option<File> {
    open_if_regular(handle_in_root(process, path)?)
}

pub(super) fn handle_in_root(process: &LiveProcess, path: &Path) -> Option<OwnedFd> {
    resolve(handle(process, "root")?, path)
}

/// Opens a regular file by a path that is not trusted, as if `root` were the root folder.
pub(crate) fn open_under(root: &Path, path: &Path) -> Option<File> {
    open_if_regular(handle_under(root, path)?)
}

pub(super) fn handle_under(root: &Path, path: &Path) -> Option<OwnedFd> {
    resolve(or_log(rustix::fs::open(root, HANDLE, Mode::empty()))?, path)
}

/// The start of a file in `folder` that must be on a cgroup file system, where reading is harmless.
pub(super) fn read_cgroup_file(folder: &OwnedFd, name: &str) -> Option<String> {
    let handle = openat(folder, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()).ok()?;
    CGROUP_FILE_SYSTEMS.contains(&(or_log(fstatfs(&handle))?.f_type as u32)).then_some(())?;
    or_log(std::io::read_to_string(std::io::Read::take(reopen(&handle)?, 8192)))
}

/// A handle for what the link `name`, in the process's folder of `/proc`, leads to.
fn handle(process: &LiveProcess, name: &str) -> Option<OwnedFd> {
    let log = |error| tracing::trace!(pid = process.pid, error = cause(error), "cannot open a file in /proc");
    process.folder.open_relative_flags(name, HANDLE).map_err(log).ok().map(OwnedFd::from)
}

/// Logs why a target's file could not be opened. The path is the target's data, and is left out.
fn or_log<T>(result: Result<T, impl Into<std::io::Error>>) -> Option<T> {
    result.map_err(Into::into).inspect_err(|error| tracing::trace!(%error, "cannot open a file of the target")).ok()
}

fn open_if_regular(handle: OwnedFd) -> Option<File> {
    let is_regular = FileType::from_raw_mode(or_log(fstat(&handle))?.st_mode).is_file()
        && !VIRTUAL_FILE_SYSTEMS.contains(&(or_log(fstatfs(&handle))?.f_type as u32));
    if !is_regular {
        tracing::trace!("a file of the target is not regular, and is not opened");
        return None;
    }
    reopen(&handle)
}

fn reopen(handle: &OwnedFd) -> Option<File> {
    // Without `O_NONBLOCK`, opening would wait for whoever has a lease on the file.
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    or_log(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path))
}

/// A handle for `path`, as if `root` were the root folder. `openat2` does this with `RESOLVE_IN_ROOT`, but Linux 5.4
/// lacks that call.
fn resolve(root: OwnedFd, path: &Path) -> Option<OwnedFd> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    // The handles from the root to where the walk is now. `..` pops one, and never the root.
    let mut trail = vec![root];
    // The components that are still to be followed, with the next one last.
    let mut rest = reversed(path);
    let mut links = 0;
    while let Some(name) = rest.pop() {
        match name.as_bytes() {
            b"/" => trail.truncate(1),
            b"." => {}
            b".." => trail.truncate((trail.len() - 1).max(1)),
            _ => {
                let handle = or_log(openat(trail.last()?, &name, HANDLE | OFlags::NOFOLLOW, Mode::empty()))?;
                match readlinkat(&handle, "", []) {
                    Ok(_) if links == MAX_LINKS => return None,
                    Ok(link) => {
                        links += 1;
                        rest.extend(reversed(Path::new(OsStr::from_bytes(link.as_bytes()))));
                    }
                    // It is no symbolic link.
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
            let file = open_if_regular(resolve(File::open(&root).unwrap().into(), Path::new(path))?)?;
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
