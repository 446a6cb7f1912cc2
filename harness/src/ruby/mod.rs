//! CRuby: its builds, its workloads and its checks.

mod build;
pub mod checks;
mod runtime;

pub use runtime::{Origin, Runtime};

use crate::driven::Node;
use crate::supply::{cached, digest};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::process::Command;
use xshell::Shell;

/// The words that start an installed Ruby.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ruby(pub Vec<PathBuf>);

impl Ruby {
    /// It loads no library, since some builds have none.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).args(["--disable-gems", "-W0"]).env_remove("RUBYOPT").env_remove("RUBYLIB");
        command
    }

    /// Starts `driver.rb`. `flags` are for the VM.
    pub fn start(&self, workloads: &Path, flags: &[String]) -> Result<Node> {
        let mut command = self.command();
        command.args(flags).arg(workloads.join("driver.rb"));
        Node::spawn(command)
    }
}

/// A folder of them in the cache, from where they can be linked into a guest's disk.
pub fn workloads() -> Result<PathBuf> {
    let shell = Shell::new()?;
    let sources = shell.read_dir(crate::repository().join("harness/workloads/ruby"))?;
    let contents = sources.iter().map(std::fs::read).collect::<Result<Vec<_>, _>>()?;
    cached(&format!("workloads/ruby-{}", digest(contents)), |folder| {
        Ok(sources.iter().try_for_each(|source| shell.copy_file(source, folder))?)
    })
}
