//! The cache, which keeps downloads and builds from one run to the next. Between runs it can be deleted.

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use std::env::var_os;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// How much of a SHA-256 hash goes into a folder's name.
const DIGEST_BYTES: usize = 8;

/// The cache's folder: `$BEAMSIGHT_CACHE`, or `beamsight` in the user's cache folder.
pub fn root() -> PathBuf {
    if let Some(chosen) = var_os("BEAMSIGHT_CACHE") {
        return chosen.into();
    }
    let in_home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    var_os("XDG_CACHE_HOME").map_or_else(in_home, PathBuf::from).join("beamsight")
}

/// The folder `name` of the cache. If no earlier call has filled it, `make` is given the empty folder to fill.
///
/// `name` must change whenever the contents would. Threads and processes that ask for one name take turns, by a lock
/// on the file `NAME.lock`. The folder is filled in place and not renamed afterwards, since some packages have their
/// own path built in. The file `NAME.complete` tells a finished folder from one whose `make` failed or was killed.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = root().join(name);
    let marker = root().join(format!("{name}.complete"));
    fs::create_dir_all(folder.parent().unwrap_or(&folder))?;

    // A test that ran as root may have made the file. Opening it for reading is enough to lock it.
    let lock_path = root().join(format!("{name}.lock"));
    let lock = File::create(&lock_path).or_else(|error| File::open(&lock_path).map_err(|_| error))?;
    lock.lock()?;

    if !marker.exists() || !folder.exists() {
        let _ = fs::remove_file(&marker);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder)?;
        eprintln!("Preparing {name}");
        make(&folder).with_context(|| format!("cannot prepare {name}"))?;
        File::create(marker)?;
    }
    Ok(folder)
}

/// A temporary folder on the cache's file system, so that cached files can be hard-linked into it.
pub fn scratch() -> Result<tempfile::TempDir> {
    fs::create_dir_all(root())?;
    Ok(tempfile::Builder::new().prefix("scratch-").tempdir_in(root())?)
}

/// A short hash of `parts`, in hexadecimal, for the name of a folder that is made from them.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        // Each part is hashed by itself first, so that the boundaries between parts count.
        hash.update(Sha256::digest(part));
    }
    hash.finalize()[..DIGEST_BYTES].iter().map(|byte| format!("{byte:02x}")).collect()
}
