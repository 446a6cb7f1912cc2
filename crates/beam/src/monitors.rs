//! A process's links and monitors (erl_monitor_link.h).
//!
//! Each is a *node* in a tree or a ring, which names the process or port at its other end. A monitor has two nodes in
//! one block: the *origin* half is in the tree of the process that asked for it, and the *target* half is with the
//! process that is monitored. A monitor's key is its reference.

use crate::processes::header::Header;
use crate::processes::link_nodes::{CHILDREN, ring_nodes, tree_nodes};
use crate::structures::{BOXED_TAG, NODE_NAME, PRIMARY_TAG_MASK, atom_index, is_atom, is_pid, is_port};
use crate::terms::Terms;
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_profile::printable;
use beamsight_runtime::{Peer, Relations};
use std::cmp::Ordering;
use std::sync::Arc;

// These are the same in every release. offsets/src/beam/probe.c asserts that.
/// The distances from `other`, `offset` and `key_offset` to the end of a node, whose size is [`Field::LinkSize`]. `offset` is
/// the node's distance from the start of its block, which is 0 in an origin half. `key_offset` is that from it to its key.
const OTHER_FROM_END: u32 = 16;
const OFFSET_FROM_END: u32 = 8;
const KEY_OFFSET_FROM_END: u32 = 6;
/// The distance from the end of a remote monitor's two nodes to `dist`, which points to the name of the other node.
const CONNECTION_AFTER_NODES: u32 = 32;
/// The same to the registered name by which the monitor was asked for.
const NAME_AFTER_NODES: u32 = 16;
/// The headers of an ordinary reference, and of one that is also an alias.
const REFERENCE_HEADERS: [u64; 2] = [2 << 6 | 0x10, 3 << 6 | 0x10];
/// `ERTS_ORDINARY_REF_MARKER`, which tells those from a magic reference.
const ORDINARY_MARKER: u32 = u32::MAX;
/// The low six bits in the header of another node's pid.
const EXTERNAL_PID_TAG: u64 = 0x30;

/// A red-black tree is at most twice as deep as a balanced one.
const MAX_DEPTH: usize = 64;

/// The two words after the header of a reference that this node has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reference(pub [u64; 2]);

impl Reference {
    /// `None` if `term` is anything else.
    pub fn read(memory: &dyn Memory, term: u64) -> Option<Self> {
        let [header, first, second] =
            memory.array((term & PRIMARY_TAG_MASK == BOXED_TAG).then(|| term - BOXED_TAG)?)?;
        (REFERENCE_HEADERS.contains(&header) && first as u32 == ORDINARY_MARKER).then_some(Self([first, second]))
    }

    /// Its bytes, as any heap has them. The VM orders the keys of a tree by these.
    pub fn bytes(self) -> [[u8; 8]; 2] {
        self.0.map(u64::to_le_bytes)
    }
}

/// Reads the fields of nodes.
#[derive(Clone, Copy)]
struct Nodes<'a> {
    memory: &'a dyn Memory,
    /// The size of one.
    size: u32,
}

impl<'a> Nodes<'a> {
    fn new(terms: &Terms<'a>, process: Header) -> Option<Self> {
        Some(Self {
            memory: terms.memory,
            size: process.layout.get(Field::LinkSize).filter(|&it| it >= OTHER_FROM_END)?,
        })
    }

    fn key(self, node: u64) -> Option<u64> {
        self.memory.word(node, self.memory.number(node, self.size - KEY_OFFSET_FROM_END, 2)? as u32)
    }

    /// The key of a monitor of a process or a port, or of an alias, is a reference.
    fn boxed_key(self, node: u64) -> Option<u64> {
        self.key(node).filter(|&key| key & PRIMARY_TAG_MASK == BOXED_TAG)
    }

    fn is_origin(self, node: u64) -> bool {
        self.memory.number(node, self.size - OFFSET_FROM_END, 2) == Some(0)
    }

    /// The node in a tree of monitors whose key is `reference`.
    fn find(self, root: u64, reference: Reference) -> Option<u64> {
        let mut node = root;
        for _ in 0..MAX_DEPTH {
            let key = self.key(Some(node).filter(|&node| node != 0)?)?;
            // Immediate keys come before this node's references, and other nodes' references after them.
            let order = match Reference::read(self.memory, key) {
                Some(own) => reference.bytes().cmp(&own.bytes()),
                None if key & PRIMARY_TAG_MASK == BOXED_TAG => Ordering::Less,
                None => Ordering::Greater,
            };
            let [right, left] = self.memory.array(node.checked_add(CHILDREN)?)?;
            node = match order {
                Ordering::Equal => return Some(node),
                Ordering::Less => left,
                Ordering::Greater => right,
            };
        }
        None
    }
}

/// What `process` monitors under `reference`. `None` if that is no monitor of its own, as for a plain alias.
pub(crate) fn monitored(terms: &Terms, process: Header, reference: Reference) -> Option<Peer> {
    let nodes = Nodes::new(terms, process)?;
    other_end(terms, process, nodes.find(process.monitor_tree(), reference).filter(|&node| nodes.is_origin(node))?)
}

/// The process or port at the other end of a link or a monitor of `process`.
fn other_end(terms: &Terms, process: Header, node: u64) -> Option<Peer> {
    let Terms { memory, vm } = *terms;
    let nodes = Nodes::new(terms, process)?;
    let node_name = |atom| {
        let name = vm.validated.atoms.text(memory, atom).filter(|name| name.contains('@'))?;
        Some(Arc::from(printable(&name)))
    };
    match memory.word(node, nodes.size - OTHER_FROM_END)? {
        // An alias names its own process.
        id if is_pid(id) => (id != process.pid()).then_some(Peer::Process { id, slot: vm.validated.pids?.slot(id) }),
        id if is_port(id) => Some(Peer::Port(terms.port(id).map(Arc::from))),
        // The node of a remote process that is monitored by name, or `pending` for one that `spawn_request` is starting.
        // Only such a monitor has a pointer to a connection, which then lies between its nodes and its reference.
        other if is_atom(other) => {
            let (key, offset) = (nodes.boxed_key(node)?, 2 * nodes.size + CONNECTION_AFTER_NODES);
            let connection = memory.word(node, offset).filter(|_| key > node.saturating_add(offset.into()))?;
            let name = memory.word(node, 2 * nodes.size + NAME_AFTER_NODES).filter(|_| node_name(other).is_some());
            let name = name.and_then(|name| terms.atom(name)).map(|name| printable(&name).into());
            Some(Peer::Remote { node: node_name(memory.word(connection, 0)?)?, pid: None, name })
        }
        term if term & PRIMARY_TAG_MASK == BOXED_TAG => {
            let [header, erl_node, _, numbers] = memory.array(term - BOXED_TAG)?;
            let name = memory.word(erl_node, NODE_NAME).filter(|_| header & 63 == EXTERNAL_PID_TAG)?;
            // The shell prints a remote pid with the index of its node's name in the atom table.
            let pid = format!("<{}.{}.{}>", atom_index(name), numbers as u32, numbers >> 32);
            Some(Peer::Remote { node: node_name(name)?, pid: Some(pid.into()), name: None })
        }
        _ => None,
    }
}

/// All links and monitors of `process`. Monitors of nodes, and those of NIFs' resources, are left out.
pub(crate) fn relations(terms: &Terms, process: Header) -> Option<Relations> {
    let (memory, nodes) = (terms.memory, Nodes::new(terms, process)?);
    let ends =
        |nodes: &mut dyn Iterator<Item = u64>| nodes.filter_map(|node| other_end(terms, process, node)).collect();
    let monitors = tree_nodes(memory, process.monitor_tree()).filter(|&node| nodes.boxed_key(node).is_some());
    let (own, remote): (Vec<_>, Vec<_>) = monitors.partition(|&node| nodes.is_origin(node));
    Some(Relations {
        links: ends(&mut tree_nodes(memory, process.link_tree())),
        monitors: ends(&mut own.into_iter()),
        monitored_by: ends(&mut ring_nodes(memory, process.monitor_ring()).chain(remote)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Image;
    use proptest::prelude::*;

    /// Lays out a balanced tree of `keys`, which are sorted, and returns its root. `None` stands for an immediate key.
    fn build(words: &mut Vec<u64>, keys: &[Option<Reference>]) -> u64 {
        let Some(&key) = keys.get(keys.len() / 2) else { return 0 };
        let [left, right] = [&keys[..keys.len() / 2], &keys[keys.len() / 2 + 1..]].map(|half| build(words, half));
        let node = 8 * words.len() as u64;
        let [first, second] = key.map_or([0; 2], |key| key.0);
        let term = if key.is_some() { node + 56 + BOXED_TAG } else { 11 };
        words.extend([0, right, left, 0, 3, 48 << 16, term, REFERENCE_HEADERS[0], first, second]);
        node
    }

    proptest! {
        #[test]
        fn a_reference_is_found_exactly_if_it_is_a_key(numbers in prop::collection::hash_set(any::<[u32; 2]>(), 1..40)) {
            let reference = |[low, high]: [u32; 2]| Reference([u64::from(low) << 32 | 0xffff_ffff, high.into()]);
            let mut references = Vec::from_iter(numbers.into_iter().map(reference));
            let absent = references.pop().unwrap();
            references.sort_by_key(|reference| reference.bytes());
            let mut words = vec![0];
            let keys = Vec::from_iter([None, None].into_iter().chain(references.iter().copied().map(Some)));
            let root = build(&mut words, &keys);
            let memory = &Image { start: 0, bytes: words.iter().flat_map(|word| word.to_le_bytes()).collect() };
            let nodes = Nodes { memory, size: 48 };
            for reference in references {
                let node = nodes.find(root, reference).unwrap();
                prop_assert_eq!(Reference::read(memory, nodes.key(node).unwrap()), Some(reference));
            }
            prop_assert_eq!(nodes.find(root, absent), None);
            prop_assert_eq!(tree_nodes(memory, root).count(), keys.len());
        }
    }
}
