//! Lists the nodes of the trees and rings in which a process keeps its links and monitors (erl_monitor_link.h).

use beamsight_process::Memory;
use foldhash::HashSet;

/// `ErtsMonLnkTreeNode.right` and `left`, in that order. offsets/src/beam/probe.c asserts this.
pub(crate) const CHILDREN: u64 = 8;
/// Of a tree or a ring, only this many nodes are read.
const MAX_NODES: usize = 1 << 20;

/// The addresses of the nodes of a tree.
pub(crate) fn tree_nodes(memory: &dyn Memory, root: u64) -> impl Iterator<Item = u64> {
    let mut first = (root != 0).then_some(root);
    let mut pending = Vec::new();
    let nodes = std::iter::from_fn(move || {
        let node = first.take().or_else(|| pending.pop())?;
        let children = memory.array::<2>(node.wrapping_add(CHILDREN));
        pending.extend(children.into_iter().flatten().filter(|&child| child != 0));
        Some(node)
    });
    until_repeated(nodes)
}

/// The addresses of the nodes of a ring.
pub(crate) fn ring_nodes(memory: &dyn Memory, first: u64) -> impl Iterator<Item = u64> {
    let next = move |&node: &u64| memory.word(node, 0).filter(|&next| next != first && next != 0);
    until_repeated(std::iter::successors((first != 0).then_some(first), next))
}

/// A ring whose first node is taken out while it is read never comes back to that node, and a tree that is being
/// balanced can have a cycle. The first node is not remembered, since most trees and rings have no other.
fn until_repeated(nodes: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    let mut seen = HashSet::default();
    nodes
        .enumerate()
        .take_while(move |&(index, node)| index == 0 || seen.insert(node))
        .map(|(_, it)| it)
        .take(MAX_NODES)
}
