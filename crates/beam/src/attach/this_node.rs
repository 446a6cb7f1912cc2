//! The node's own name, as `node/0` gives it. A node need not have it on its command line: RabbitMQ names itself later.

use crate::structures::Atoms;
use beamsight_process::{Globals, Mappings, Memory};

// offsets/src/beam/probe.c asserts these two.
/// `ErlNode.sysname`
const NAME: u32 = 24;
/// `ErlNode.dist_entry`
const DIST_ENTRY: u32 = 40;
/// `DistEntry.sysname` follows a lock, whose size depends on the build. It is within this many words.
const DIST_ENTRY_WORDS: usize = 40;

const UNNAMED: &str = "nonode@nohost";

/// The address of the global `erts_this_node`.
#[derive(Clone, Copy)]
pub(crate) struct ThisNode(u64);

impl ThisNode {
    /// It is the one global that points to a node whose `DistEntry` has the same name, and is in a global too.
    pub(super) fn find(memory: &dyn Memory, globals: &Globals, mappings: &Mappings, atoms: &Atoms) -> Option<Self> {
        let is_this_node = |node: u64| {
            (node.is_multiple_of(8) && !globals.contains(node) && mappings.is_readable(node)).then_some(())?;
            let name = memory.word(node, NAME)?;
            atoms.text(memory, name).filter(|text| text.contains('@'))?;
            let entry = memory.word(node, DIST_ENTRY)?;
            Some(memory.words(entry, DIST_ENTRY_WORDS)?.contains(&name) && globals.iter().any(|(_, it)| it == entry))
        };
        let mut found = globals.iter().filter(|&(_, word)| is_this_node(word) == Some(true));
        found.next().filter(|_| found.next().is_none()).map(|(address, _)| Self(address))
    }

    /// `None` until it has one.
    pub(crate) fn name(self, memory: &dyn Memory, atoms: &Atoms) -> Option<String> {
        atoms.text(memory, memory.word(memory.word(self.0, 0)?, NAME)?).filter(|name| name != UNNAMED)
    }
}
