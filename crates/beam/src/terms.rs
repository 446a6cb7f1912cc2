//! Atoms and pids as text. Neither points to a heap, and atoms are never freed, so they may be read at any time.

use super::attach::Attached;
use super::names;
use super::structures::{self, is_pid};
use beamsight_process::Memory;

pub(super) struct Terms<'a> {
    pub memory: &'a dyn Memory,
    pub vm: &'a Attached,
}

impl Terms<'_> {
    /// As the shell prints it, or an alias as Elixir does.
    pub fn atom(&self, term: u64) -> Option<String> {
        Some(names::name(&self.vm.validated.atoms.text(self.memory, term)?, self.vm.banner.release))
    }

    /// erl_ptab.h
    pub fn pid(&self, term: u64) -> Option<String> {
        let (number, serial) = match self.vm.validated.pids? {
            _ if !is_pid(term) => return None,
            structures::PidForm::Plain => (term >> 4 & 0x7fff, term >> 19 & 0x1fff),
            structures::PidForm::Permuted { index_bits } => {
                let (index, rest) = (term >> 4 & ((1 << index_bits) - 1), term >> 4 >> index_bits << index_bits);
                let data = rest | index >> 3 | (index & 7) << (index_bits - 3);
                (data & 0xfff_ffff, data >> 28)
            }
        };
        Some(format!("<0.{number}.{serial}>"))
    }

    pub fn atom_or_pid(&self, term: u64) -> Option<String> {
        self.pid(term).or_else(|| self.atom(term))
    }
}
