//! The options that name one VM, which runs or has left a core.

use crate::console::{Outcome, io_cause};
use beamsight_engine::registry::Registry;
use beamsight_process::Core;
use beamsight_process::user_rights::as_user;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("one").args(["pid", "node", "core"])))]
pub(crate) struct OneVm {
    /// The VM's process id [default: the only VM that is running]
    #[arg(short, long, value_parser = crate::pids::one)]
    pid: Option<u32>,
    /// The node name of an Erlang VM, with or without its host
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// A core file of the VM, from the kernel or from gcore
    #[arg(long, value_name = "FILE")]
    core: Option<PathBuf>,
    /// Where the core's program and libraries are: a copy of its root, or a folder that has them [default: /]
    #[arg(long, value_name = "FOLDER", requires = "core", conflicts_with_all = ["pid", "node"])]
    root: Option<PathBuf>,
    /// Use this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    offsets: Option<PathBuf>,
}

pub(crate) enum Source {
    Pid(u32),
    Core(Box<Core>),
}

impl OneVm {
    /// Also returns `registry` with the offset table that was given.
    pub fn open(&self, registry: &Registry) -> Outcome<(Source, Registry)> {
        let registry = registry.with_table_file(self.offsets.as_deref())?;
        let Some(path) = &self.core else {
            let pid = self.pid.map_or_else(|| crate::choice::choose(self.node.as_deref(), &registry), Ok)?;
            return Ok((Source::Pid(pid), registry));
        };
        let root = self.root.as_deref().unwrap_or(Path::new("/"));
        let cannot_read = |path: &Path, why: String| format!("cannot read {}: {why}", path.display());
        as_user(|| root.read_dir()).map_err(|error| cannot_read(root, io_cause(&error)))?;
        let open = || match path.metadata()?.is_file() {
            true => File::open(path),
            false => Err(io::Error::other("a core must be a regular file")),
        };
        let file = as_user(open).map_err(|error| cannot_read(path, io_cause(&error)))?;
        crate::open_files::raise_open_file_limit();
        let core = Core::open(file, root).map_err(|error| cannot_read(path, error.to_string()))?;
        Ok((Source::Core(core.into()), registry))
    }

    pub fn core(&self) -> Option<&Path> {
        self.core.as_deref()
    }
}
