//! Reads the node's own name, as `node/0` gives it.
//!
//! The command line need not have that name: RabbitMQ, for one, names its node after it has started.

use super::validate::only;
use crate::structures::{Atoms, NODE_NAME};
use beamsight_process::{Globals, Mappings, Memory};

// offsets/src/beam/probe.c asserts this.
/// `ErlNode.dist_entry`
const DIST_ENTRY: u32 = 40;
/// `DistEntry.sysname` follows a lock, whose size depends on the build. It is within this many words.
const DIST_ENTRY_WORDS: usize = 40;

const UNNAMED: &str = "nonode@nohost";

/// The address of the global `erts_this_node`.
#[derive(Clone, Copy)]
pub(crate) struct ThisNode(u64);

impl ThisNode {
    /// Finds the only global that points to an `ErlNode` whose `DistEntry` has the same name as the node, and is
    /// pointed to by a global too.
    pub(super) fn find(memory: &dyn Memory, globals: &Globals, mappings: &Mappings, atoms: &Atoms) -> Option<Self> {
        let is_this_node = |node: u64| {
            if !node.is_multiple_of(8) || globals.contains(node) || !mappings.is_readable(node) {
                return None;
            }
            let name = memory.word(node, NODE_NAME)?;
            if !atoms.text(memory, name)?.contains('@') {
                return None;
            }
            let entry = memory.word(node, DIST_ENTRY)?;
            Some(
                memory.words(entry, DIST_ENTRY_WORDS)?.contains(&name) && globals.iter().any(|(_, word)| word == entry),
            )
        };
        let found = globals.iter().filter(|&(_, word)| is_this_node(word) == Some(true));
        only(found).map(|(address, _)| Self(address))
    }

    /// `None` until the node has a name.
    pub(crate) fn name(self, memory: &dyn Memory, atoms: &Atoms) -> Option<String> {
        atoms.text(memory, memory.word(memory.word(self.0, 0)?, NODE_NAME)?).filter(|name| name != UNNAMED)
    }
}
