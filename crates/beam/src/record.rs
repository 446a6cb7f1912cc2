//! Unpacks the Erlang VM's part of a record. `beamsight_unwinder::beam::record` defines its layout.

use beamsight_runtime::RawSample;
use beamsight_unwinder::beam::record::{Pointer, SLOTS_BELOW, flag, role};

/// A [`RawSample`], which it dereferences to, with its pointers unpacked.
pub(crate) struct Record<'a> {
    raw: &'a RawSample,
    /// The pointers that come from registers and from the process, indexed by [`role`].
    pub roles: [Pointer; role::COUNT],
    /// The words on the Erlang stack that may be return addresses, from the leaf on.
    pub stack: Vec<Pointer>,
    /// If the stack was too deep for one record, the words at its root end, in the same order. Otherwise empty.
    pub root: Vec<Pointer>,
    /// A collection was moving the stack, so `stack` counts only if its frames are shown to fit together.
    pub is_stack_in_doubt: bool,
}

/// Splits the VM's part of a record into the words of its pointers, and the words of the copy of its label.
pub(super) fn split(raw: &RawSample) -> (&[u64], &[u64]) {
    raw.vm.split_at(raw.vm.len().saturating_sub(raw.header.vm.beam().label_words as usize))
}

impl<'a> Record<'a> {
    pub fn new(raw: &'a RawSample) -> Self {
        let (pointer_words, _) = split(raw);
        let pairs = pointer_words.as_chunks().0;
        let roles =
            std::array::from_fn(|role| pairs.get(role).map_or(Pointer::default(), |&pair| Pointer::unpack(pair)));
        let mut stack = Vec::from_iter(pairs.iter().skip(role::COUNT).map(|&pair| Pointer::unpack(pair)));
        let mut root = stack.split_off(stack.len().saturating_sub(raw.header.vm.beam().root_pointers as usize));
        root.sort_by_key(|pointer| pointer.slot);
        Self { raw, roles, stack, root, is_stack_in_doubt: raw.header.has(flag::RELOCATED) }
    }

    /// Puts `normal_exit` back at the end of a stack that a collection has copied away.
    ///
    /// Until the collector stores the stack's new address in the process, the eBPF program reads the old one. That
    /// memory has been freed, and allocators keep the size of a free block in its last word, which is where
    /// `normal_exit` was.
    pub fn restore_root(&mut self, normal_exit: u64) {
        let header = &self.raw.header;
        let was_scanned_to_its_end = header.vm_stop == 0 && self.root.is_empty() && !header.has(flag::OPEN_ENDED);
        let last_word = header.vm.beam().stack_words.checked_sub(1).and_then(|last| u16::try_from(last).ok());
        let Some(last_slot) = last_word.and_then(|last| last.checked_add(SLOTS_BELOW)) else { return };
        let is_root = |pointer: &Pointer| pointer.slot >= SLOTS_BELOW && pointer.address == normal_exit;
        if header.has(flag::COLLECTING) && was_scanned_to_its_end && !self.stack.iter().any(is_root) {
            self.stack.retain(|pointer| pointer.slot < last_slot);
            self.stack.push(Pointer { address: normal_exit, slot: last_slot, ..Pointer::default() });
            self.is_stack_in_doubt = true;
        }
    }

    /// Every pointer of the record.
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
