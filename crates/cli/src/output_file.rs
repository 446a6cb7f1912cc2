//! Creates or replaces a regular file. A failure leaves the old content, and a replacement keeps the old permissions.
//!
//! The content goes to a draft, a temporary file in the same folder, which is then renamed to its final name.

use beamsight_process::user_rights::sudo_user;
use rustix::fs::{FallocateFlags, XattrFlags, fallocate, fremovexattr, fsetxattr, getxattr};
use rustix::io::Errno;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// A function that writes a file's bytes. It is called again if the first attempt to save them fails.
pub(crate) type Content<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

/// The modes of new files, before the umask.
pub(crate) const PRIVATE_MODE: u32 = 0o600;
pub(crate) const ORDINARY_MODE: u32 = 0o666;

/// The extended attribute that holds a file's ACL.
const ACL_ATTRIBUTE: &str = "system.posix_acl_access";
/// Linux's limit on the value of any extended attribute.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// Finds out whether [`create`] can be expected to work, and changes nothing.
pub(crate) fn check(path: &Path) -> io::Result<()> {
    if path.exists() { File::options().write(true).open(path).map(drop) } else { check_new(path) }
}

/// The same for [`create_new`].
pub(crate) fn check_new(path: &Path) -> io::Result<()> {
    temporary_in(folder_of(path), PRIVATE_MODE)?.write_all(b"\n")
}

/// Puts `content` at `path`, and returns the file, open at its end. `mode` is for a file that is not there yet.
pub(crate) fn create(path: &Path, mode: u32, content: Content) -> io::Result<File> {
    let Ok(old) = path.metadata() else { return install(users_temporary_in(folder_of(path), mode)?, path, content) };
    let replaced = temporary_in(folder_of(path), PRIVATE_MODE)
        .and_then(|draft| copy_permissions(path, &old, draft.as_file()).map(|()| draft))
        .and_then(|draft| install(draft, path, content));
    // A file can be writable and yet not replaceable: it is another user's, its folder is, or it is a mount point.
    let irreplaceable = [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem, ErrorKind::ResourceBusy];
    match replaced {
        Err(error) if irreplaceable.contains(&error.kind()) => overwrite(path, content),
        other => other,
    }
}

/// As [`create`], but it replaces nothing. If `path` is taken, a number goes before its `ending`, and `path` is changed.
pub(crate) fn create_new(path: &mut PathBuf, ending: &str, mode: u32, content: Content) -> io::Result<File> {
    let mut draft = users_temporary_in(folder_of(path), mode)?;
    write_buffered(draft.as_file(), content)?;
    draft.as_file().sync_all()?;
    let (stem, mut number) = (path.to_string_lossy().trim_end_matches(ending).to_owned(), 1);
    loop {
        match draft.persist_noclobber(&*path) {
            Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => (draft, number) = (taken.file, number + 1),
            other => return Ok(other?),
        }
        *path = format!("{stem}-{number}{ending}").into();
    }
}

/// Saves `content` under a new name in the temporary folder, where only its owner can read it.
pub(crate) fn rescue(content: Content) -> io::Result<PathBuf> {
    let file = users_temporary_in(&std::env::temp_dir(), PRIVATE_MODE)?;
    write_buffered(file.as_file(), content)?;
    file.as_file().sync_all()?;
    Ok(file.keep()?.1)
}

pub(crate) fn write_buffered(out: impl Write, content: Content) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    content(&mut out)?;
    out.flush()
}

/// Writes `content` to `draft`, and renames the draft to `path`.
fn install(draft: NamedTempFile, path: &Path, content: Content) -> io::Result<File> {
    write_buffered(draft.as_file(), content)?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path)?)
}

/// Writes over a file that cannot be replaced by a rename. The space is reserved first, so that a full disk is found
/// before any of the old content is gone.
fn overwrite(path: &Path, content: Content) -> io::Result<File> {
    let mut bytes = Vec::new();
    content(&mut bytes)?;
    let mut file = File::options().write(true).open(path)?;
    match fallocate(&file, FallocateFlags::KEEP_SIZE, 0, bytes.len().max(1) as u64) {
        Ok(()) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    file.write_all(&bytes)?;
    file.set_len(bytes.len() as u64)?;
    file.sync_all().map(|()| file)
}

/// Gives `draft` the owner, group, ACL and mode of the file at `path`.
fn copy_permissions(path: &Path, old: &Metadata, draft: &File) -> io::Result<()> {
    let mut acl = vec![0; MAX_ATTRIBUTE_BYTES];
    match getxattr(path, ACL_ATTRIBUTE, &mut acl[..]) {
        Ok(length) => fsetxattr(draft, ACL_ATTRIBUTE, &acl[..length], XattrFlags::empty())?,
        // The draft may have inherited one from its folder.
        Err(_) => _ = fremovexattr(draft, ACL_ATTRIBUTE),
    }
    draft.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
    fchown(draft, Some(old.uid()), Some(old.gid()))
}

/// A temporary file that belongs to whoever ran `sudo`.
fn users_temporary_in(folder: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let file = temporary_in(folder, mode)?;
    if let Some(user) = sudo_user() {
        // This fails on a file system that has no owners, which is no reason to lose the profile.
        let _ = fchown(file.as_file(), Some(user.uid), Some(user.gid));
    }
    Ok(file)
}

fn temporary_in(folder: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let permissions = Permissions::from_mode(mode);
    tempfile::Builder::new().prefix("beamsight-").suffix(".part").permissions(permissions).tempfile_in(folder)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
