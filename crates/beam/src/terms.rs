//! Prints atoms, pids and ports.
//!
//! None points into a process's heap, and atoms are never freed, so all can be printed at any time after a sample.

use crate::attach::Attached;
use crate::names;
use beamsight_process::Memory;

pub(super) struct Terms<'a> {
    pub memory: &'a dyn Memory,
    pub vm: &'a Attached,
}

impl Terms<'_> {
    /// An atom as the Erlang shell prints it, or if it is an Elixir alias, as Elixir does.
    pub fn atom(&self, term: u64) -> Option<String> {
        Some(names::name(&self.vm.validated.atoms.text(self.memory, term)?, self.vm.banner.release))
    }

    pub fn pid(&self, term: u64) -> Option<String> {
        self.vm.validated.pids?.pid_text(term)
    }

    /// A local port as the shell prints it.
    pub fn port(&self, term: u64) -> Option<String> {
        Some(format!("#Port<0.{}>", self.vm.validated.ports?.number(term)))
    }

    pub fn atom_or_pid(&self, term: u64) -> Option<String> {
        self.pid(term).or_else(|| self.atom(term))
    }
}
