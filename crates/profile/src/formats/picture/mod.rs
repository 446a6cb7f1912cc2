//! What the flame graph and the page both draw from: one tree of all stacks, with each frame's names and colour.

mod legend;
mod recursion;
mod spellings;

pub(super) use legend::{Class, Colour};
pub(super) use spellings::fit;

use super::view::{View, Viewed};
use crate::model::{Difference, Kind, Measure, Profile, SampleKey};
use foldhash::HashMap;
use indexmap::IndexMap;
use legend::Classes;
use recursion::Folder;
use std::cmp::Reverse;
use std::sync::Arc;

/// The script that fits a name into a bar.
pub(super) const FIT_SCRIPT: &str = include_str!("../web/fit.js");

/// The node above all stacks.
pub(super) const ROOT: u32 = 0;
/// Once the tree has this many nodes, a stack ends at the last of its frames that is there. The lightest come last.
const MAX_NODES: usize = 1 << 20;

/// How one frame is drawn.
pub(super) struct Look {
    /// Without its file and line.
    pub name: Arc<str>,
    pub kind: Kind,
    /// The longest first.
    pub spellings: Vec<String>,
    pub class: Class,
    pub package: Option<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Node {
    /// Always less than the node's own number, except in the root.
    pub parent: u32,
    /// An index into [`Picture::looks`].
    pub look: u32,
}

pub(super) struct Picture {
    /// By the frame's kind and label. A process may be named after a function.
    pub looks: IndexMap<(Kind, String), Look, foldhash::fast::RandomState>,
    pub nodes: crate::model::Interned<Node>,
    classes: Classes,
    view: View,
}

impl Picture {
    pub fn new(view: View) -> Self {
        let nodes = [Node { parent: ROOT, look: u32::MAX }].into_iter().collect();
        Self { looks: IndexMap::default(), nodes, classes: Classes::default(), view }
    }

    /// Adds the stacks of `profile`, and returns the node at which each of its places ends.
    pub fn add(&mut self, profile: &Profile) -> HashMap<SampleKey, u32> {
        let viewed = Viewed::new(profile, self.view);
        let mut sums = profile.sums();
        sums.sort_unstable_by_key(|sum| (Reverse(sum.weight), sum.place));
        let mut looks = vec![None; viewed.frames.0.len()];
        let (mut folder, mut ends, mut stack) = (Folder::default(), HashMap::default(), Vec::new());
        // For each look, whether the frames after it are another process's.
        let mut is_border = Vec::new();
        let mut folded = Vec::new();
        let is_folded = !self.view.keeps_recursion && profile.heading.measure != Measure::Memory;
        let mut end_of = |place: SampleKey| {
            let mut look = |frame: usize| *looks[frame].get_or_insert_with(|| self.look(profile, &viewed, frame));
            stack.clear();
            stack.extend(viewed.stack(place).map(&mut look));
            if !is_folded {
                return self.insert(&stack);
            }
            is_border.extend(self.looks[is_border.len()..].values().map(|look| look.class == Class::Call));
            folded.clear();
            folded.extend(folder.fold(stack.iter().copied(), |look| is_border[look as usize]));
            self.insert(&folded)
        };
        let end = |place: SampleKey| {
            (place, *ends.entry((place.stack, viewed.group(place))).or_insert_with(|| end_of(place)))
        };
        sums.iter().map(|sum| sum.place).map(end).collect()
    }

    fn look(&mut self, profile: &Profile, viewed: &Viewed, frame: usize) -> u32 {
        let frame = &viewed.frames.0[frame];
        let package = profile.packages.get(&frame.name).filter(|_| frame.kind.is_function());
        let entry = self.looks.entry((frame.kind, frame.label(true)));
        let index = entry.index() as u32;
        entry.or_insert_with(|| Look {
            name: frame.name.clone(),
            kind: frame.kind,
            spellings: spellings::of(frame),
            class: self.classes.of(frame, package),
            package: package.map(|package| package.name.clone()),
        });
        index
    }

    pub fn is_full(&self) -> bool {
        self.nodes.len() >= MAX_NODES
    }

    fn insert(&mut self, stack: &[u32]) -> u32 {
        let mut parent = ROOT;
        for &look in stack {
            let node = Node { parent, look };
            parent = match self.nodes.get_index_of(&node) {
                Some(known) => known,
                None if !self.is_full() => self.nodes.insert_full(node).0,
                None => break,
            } as u32;
        }
        parent
    }

    /// The legend for the looks that are `drawn`, each of which comes with its weight.
    pub fn legend(&self, drawn: impl Iterator<Item = (u32, u64)>) -> Vec<(Colour, String)> {
        let mut classes = std::collections::BTreeMap::<Class, HashMap<&str, u64>>::new();
        for (look, weight) in drawn {
            let look = &self.looks[look as usize];
            let packages = classes.entry(look.class).or_default();
            if let Some(package) = &look.package {
                let widest = packages.entry(package).or_default();
                *widest = weight.max(*widest);
            }
        }
        let entry = |(class, weights): (Class, HashMap<&str, u64>)| {
            let mut packages = Vec::from_iter(weights.keys().copied());
            packages.sort_by_key(|name| (Reverse(weights[name]), *name));
            (class.colour(), class.entry(&packages))
        };
        classes.into_iter().map(entry).collect()
    }

    /// For each look, 1 if its function has certainly risen, -1 if it has fallen, and otherwise 0.
    pub fn directions(&self, difference: &Difference) -> Vec<i8> {
        let changes = difference.changes.iter().map(|it| (&it.name, it.leading().change().signum() as i8));
        let changes = HashMap::from_iter(changes);
        self.looks.values().map(|look| changes.get(&look.name).copied().unwrap_or(0)).collect()
    }
}
