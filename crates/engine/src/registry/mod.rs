//! The runtimes that beamsight knows, and which of them a process is.
//!
//! There are two ways to ask. `detect` guesses from the program's file, which is cheap enough for every process on a
//! machine. `attach` reads the process's memory, and makes sure.

mod attach;
mod detect;

pub(crate) use attach::Retries;

use beamsight_offsets::MAX_TABLE_BYTES;
use beamsight_process::user_rights::as_user;
use beamsight_process::{Error, ErrorKind, Result};
use beamsight_profile::Profile;
use beamsight_runtime::{Runtime, RuntimeInfo};
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
enum RegistryError {
    #[error("process {pid} ({name}) is not {kinds}: {hint}")]
    NotAVm { pid: u32, name: String, kinds: String, hint: String },
    #[error("the given offset table is for another runtime: process {pid} runs {runs}")]
    OtherRuntime { pid: u32, runs: String },
    #[error("cannot use the offset table {path}: {source}")]
    BadTable { path: String, source: BoxedError },
}

impl From<RegistryError> for Error {
    fn from(error: RegistryError) -> Self {
        Self::new(ErrorKind::Other, error)
    }
}

/// A list of runtimes. The engine knows no runtime but through this.
#[derive(Clone)]
pub struct Registry {
    /// In the order in which they are tried.
    runtimes: Vec<Rc<dyn Runtime>>,
    /// The index of the runtime for which the user gave an offset table.
    given_table_runtime: Option<usize>,
}

impl Registry {
    /// `runtimes` are tried in this order.
    pub fn new(runtimes: Vec<Rc<dyn Runtime>>) -> Self {
        Self { runtimes, given_table_runtime: None }
    }

    pub fn runtimes(&self) -> &[Rc<dyn Runtime>] {
        &self.runtimes
    }

    pub fn infos(&self) -> impl Iterator<Item = &'static RuntimeInfo> {
        self.runtimes.iter().map(|runtime| runtime.info())
    }

    /// Gives each function of `profile` that has no package the one that its name and its file suggest.
    pub fn guess_packages(&self, profile: &mut Profile) {
        profile.assign_packages(|frame| {
            (self.infos().find(|info| info.function_kind == frame.kind)?.guess_package)(frame)
        });
    }

    /// Like [`Self::with_table`], for the file that the user named. With no `path` it returns a copy of this registry.
    pub fn with_table_file(&self, path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(self.clone()) };
        let registry = read_table(path).and_then(|json| self.with_table(&json));
        registry.map_err(|source| RegistryError::BadTable { path: path.display().to_string(), source }.into())
    }

    /// A copy of this registry in which the offset table `json` replaces the built-in tables of its runtime.
    pub fn with_table(&self, json: &str) -> Result<Self, BoxedError> {
        let mut runtimes = self.runtimes.clone();
        for (index, runtime) in self.runtimes.iter().enumerate() {
            if let Some(with_table) = runtime.with_table(json)? {
                tracing::info!(runtime = runtime.info().name, "using the given offset table");
                runtimes[index] = with_table;
                return Ok(Self { runtimes, given_table_runtime: Some(index) });
            }
        }
        let runtime = beamsight_offsets::runtime_of(json)?;
        Err(format!("it is for the runtime {runtime:?}, which this beamsight does not know").into())
    }
}

fn read_table(path: &Path) -> Result<String, BoxedError> {
    let mut bytes = Vec::new();
    as_user(|| std::fs::File::open(path)?.take(MAX_TABLE_BYTES + 1).read_to_end(&mut bytes))?;
    if bytes.len() as u64 > MAX_TABLE_BYTES {
        return Err("it is over 1 MiB, and a table is about 2 KiB".into());
    }
    Ok(String::from_utf8(bytes)?)
}
