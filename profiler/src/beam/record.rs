//! The Erlang VM's part of a record, taken apart.

use crate::sample::Raw;
use beamsight_unwinder::beam::record::{Pointer, role};

pub(crate) struct Record<'a> {
    raw: &'a Raw,
    /// See [`role`].
    pub roles: [Pointer; role::COUNT],
    /// What was found on the Erlang stack, in order from the leaf.
    pub stack: Vec<Pointer>,
    /// What was found at the root end of a deep stack, likewise.
    pub root: Vec<Pointer>,
}

/// The words of a record's pointers, and those of its label's copy.
pub(super) fn split(raw: &Raw) -> (&[u64], &[u64]) {
    raw.vm.split_at(raw.vm.len().saturating_sub(raw.header.beam.label_words as usize))
}

impl<'a> Record<'a> {
    pub fn new(raw: &'a Raw) -> Self {
        let mut pointers = split(raw).0.as_chunks().0.iter().map(|&pair| Pointer::unpack(pair));
        let roles = std::array::from_fn(|_| pointers.next().unwrap_or_default());
        let mut stack: Vec<_> = pointers.collect();
        let mut root = stack.split_off(stack.len().saturating_sub(raw.header.beam.root_pointers as usize));
        root.sort_by_key(|pointer| pointer.slot);
        Self { raw, roles, stack, root }
    }

    pub fn pointers(&mut self) -> impl Iterator<Item = &mut Pointer> {
        self.roles.iter_mut().chain(&mut self.stack).chain(&mut self.root)
    }
}

impl std::ops::Deref for Record<'_> {
    type Target = Raw;

    fn deref(&self) -> &Raw {
        self.raw
    }
}
