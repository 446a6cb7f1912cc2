//! The Erlang VM's part of a record, taken apart.

use beamsight_runtime::RawSample;
use beamsight_unwinder::beam::record::{Pointer, SLOTS_BELOW, flag, role};

pub(crate) struct Record<'a> {
    raw: &'a RawSample,
    /// See [`role`].
    pub roles: [Pointer; role::COUNT],
    /// What was found on the Erlang stack, in order from the leaf.
    pub stack: Vec<Pointer>,
    /// What was found at the root end of a deep stack, likewise.
    pub root: Vec<Pointer>,
    /// A collection was moving the stack, and this copy counts only if its frames are shown to fit together.
    pub is_stack_in_doubt: bool,
}

/// The words of a record's pointers, and those of its label's copy.
pub(super) fn split(raw: &RawSample) -> (&[u64], &[u64]) {
    raw.vm.split_at(raw.vm.len().saturating_sub(raw.header.vm.beam().label_words as usize))
}

impl<'a> Record<'a> {
    pub fn new(raw: &'a RawSample) -> Self {
        let mut pointers = split(raw).0.as_chunks().0.iter().map(|&pair| Pointer::unpack(pair));
        let roles = std::array::from_fn(|_| pointers.next().unwrap_or_default());
        let mut stack: Vec<_> = pointers.collect();
        let mut root = stack.split_off(stack.len().saturating_sub(raw.header.vm.beam().root_pointers as usize));
        root.sort_by_key(|pointer| pointer.slot);
        Self { raw, roles, stack, root, is_stack_in_doubt: raw.header.has(flag::RELOCATED) }
    }

    /// Puts `normal_exit` back at the end of a stack that a collection has copied away.
    ///
    /// Until the collector stores the new place, the walk reads the old one. That has been freed, and
    /// allocators keep the size of a free block in its last word.
    pub fn restore_root(&mut self, normal_exit: u64) {
        let header = &self.raw.header;
        let is_whole = header.vm_stop == 0 && self.root.is_empty() && !header.has(flag::OPEN_ENDED);
        let last_slot = header.vm.beam().stack_words.checked_sub(1).and_then(|last| u16::try_from(last).ok());
        let Some(slot) = last_slot.and_then(|last| last.checked_add(SLOTS_BELOW)) else { return };
        let is_root = |pointer: &Pointer| pointer.slot >= SLOTS_BELOW && pointer.address == normal_exit;
        if header.has(flag::COLLECTING) && is_whole && !self.stack.iter().any(is_root) {
            self.stack.retain(|pointer| pointer.slot < slot);
            self.stack.push(Pointer { address: normal_exit, slot, ..Pointer::default() });
            self.is_stack_in_doubt = true;
        }
    }

    pub fn pointers(&mut self) -> impl Iterator<Item = &mut Pointer> {
        self.roles.iter_mut().chain(&mut self.stack).chain(&mut self.root)
    }
}

impl std::ops::Deref for Record<'_> {
    type Target = RawSample;

    fn deref(&self) -> &RawSample {
        self.raw
    }
}
