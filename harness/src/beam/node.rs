//! An Erlang VM that the harness started, running `driver.erl`.

pub use crate::driven::Node;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::process::Command;

/// An installed Erlang/OTP: the folder that has `lib`, `releases` and `erts-*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Erlang(pub PathBuf);

impl Erlang {
    /// The installation that `erl` belongs to, wherever its script believes itself to be.
    pub fn of(erl: &Path) -> Result<Self> {
        let real = erl.canonicalize().with_context(|| format!("cannot find {}", erl.display()))?;
        let found =
            real.ancestors().skip(1).take(3).map(|folder| Self(folder.into())).find(|erlang| erlang.programs().is_ok());
        found.with_context(|| format!("{} is not the erl of an installed Erlang/OTP", erl.display()))
    }

    /// The folder of `beam.smp`.
    pub fn programs(&self) -> Result<PathBuf> {
        let folders = std::fs::read_dir(&self.0).with_context(|| format!("cannot read {}", self.0.display()))?;
        let mut programs = folders.flatten().map(|entry| entry.path().join("bin"));
        programs
            .find(|folder| folder.join("erlexec").exists())
            .with_context(|| format!("{} has no erts folder", self.0.display()))
    }

    /// What the `erl` script runs. The script itself has the path of the original installation in it.
    pub fn command(&self) -> Result<Command> {
        let programs = self.programs()?;
        let mut command = Command::new(programs.join("erlexec"));
        command.env("ROOTDIR", &self.0).env("BINDIR", programs).env("EMU", "beam").env("PROGNAME", "erl");
        for name in ["ERL_FLAGS", "ERL_AFLAGS", "ERL_ZFLAGS", "ERL_LIBS"] {
            command.env_remove(name);
        }
        command
            .env("HOME", std::env::temp_dir())
            .env("ERL_CRASH_DUMP_SECONDS", "0")
            .args(["-noshell", "-boot"])
            .arg(self.0.join("bin/no_dot_erlang"));
        Ok(command)
    }
}

impl Node {
    /// `workloads` holds their `.beam` files, and `flags` are for the emulator.
    pub fn start(erlang: &Erlang, workloads: &Path, flags: &[String]) -> Result<Self> {
        let mut command = erlang.command()?;
        command.args(flags).arg("-pa").arg(workloads).args(["-s", "driver", "main"]);
        Self::spawn(command)
    }
}
