//! Prints atoms and pids.
//!
//! Neither points into a process's heap, and atoms are never freed, so both can be printed at any time after a sample.

use crate::attach::Attached;
use crate::names;
use crate::structures::{IMMEDIATE_TAG_BITS, PidForm, is_pid};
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

    /// A local pid as the shell prints it. erl_ptab.h has the layouts.
    pub fn pid(&self, term: u64) -> Option<String> {
        if !is_pid(term) {
            return None;
        }
        let value = term >> IMMEDIATE_TAG_BITS;
        let (number, serial) = match self.vm.validated.pids? {
            // The number has 15 bits, and the serial 13.
            PidForm::Plain => (value & 0x7fff, value >> 15 & 0x1fff),
            // The index is rotated by three bits, to put consecutive processes in different cache lines. With that
            // undone, the number has 28 bits and the serial the rest.
            PidForm::Permuted { index_bits } => {
                let index = value & ((1 << index_bits) - 1);
                let above_index = value - index;
                let data = above_index | index >> 3 | (index & 7) << (index_bits - 3);
                (data & 0xfff_ffff, data >> 28)
            }
        };
        Some(format!("<0.{number}.{serial}>"))
    }

    pub fn atom_or_pid(&self, term: u64) -> Option<String> {
        self.pid(term).or_else(|| self.atom(term))
    }
}
