//! A Ruby's threads, from the VM's own lists.

use super::objects::{Heap, Layout};
use crate::runtime::{Census, Facts};
use crate::target::Source;
use beamsight_offsets::ruby::Field;
use std::collections::{BTreeMap, HashSet};

/// No list is followed further.
const MAX_NODES: usize = 1 << 17;

/// `rb_thread_status`, as `Thread#inspect` spells it.
const STATES: [&str; 4] = ["run", "sleep", "sleep_forever", "dead"];

#[derive(Clone)]
pub(super) struct Threads {
    pub layout: Layout,
    pub main: u64,
}

impl Heap<'_> {
    /// The thread of this execution context, which may have gone on to another fiber.
    pub(super) fn owner_of(self, context: u64) -> Option<u64> {
        let thread = self.word(context, Field::ContextThread)?;
        self.is_thread(thread, self.word(thread, Field::ThreadVm)?).then_some(thread)
    }

    /// The same, if the context has a stack.
    pub(super) fn thread_of(self, context: u64) -> Option<u64> {
        let thread = self.owner_of(context)?;
        let used = self.word(context, Field::ContextFrame)?.checked_sub(self.word(context, Field::ContextStack)?)?;
        (used / 8 <= self.word(context, Field::ContextStackSize)?.min(1 << 32)).then_some(thread)
    }

    /// Its `pthread_t`.
    pub(super) fn native_thread(self, thread: u64) -> Option<u64> {
        match self.word(thread, Field::ThreadNative) {
            Some(native) => self.word(native, Field::NativeThreadId),
            None => self.word(thread, Field::ThreadId),
        }
    }

    /// The other nodes of the ring that `node` is in.
    pub(super) fn ring(self, node: u64) -> Vec<u64> {
        let mut seen = HashSet::from([node]);
        let all = std::iter::successors(self.memory.word(node, 0), |&node| self.memory.word(node, 0));
        all.take_while(|&node| seen.insert(node)).take(MAX_NODES).collect()
    }

    /// Whether a node of a list of threads is a thread of `vm`, and not the list's head.
    pub(super) fn is_thread(self, node: u64, vm: u64) -> bool {
        let owner = self.word(node, Field::ThreadContext).and_then(|context| self.word(context, Field::ContextThread));
        owner == Some(node) && self.word(node, Field::ThreadVm) == Some(vm)
    }
}

impl Threads {
    /// Where a Ractor has its lists differs between architectures, and the main one shows it.
    pub fn all(&self, memory: &dyn Source) -> Option<Vec<u64>> {
        let heap = Heap { layout: &self.layout, memory };
        let vm = heap.word(self.main, Field::ThreadVm)?;
        let own = heap.ring(self.main);
        let mut nodes = [&[self.main][..], &own].concat();
        if let Some(ractors) = self.layout.get(Field::VmRactors).map(|offset| heap.ring(vm.wrapping_add(offset.into())))
        {
            let head = own.iter().find(|&&node| !heap.is_thread(node, vm))?;
            let distance = head.wrapping_sub(*ractors.first()?);
            for ractor in &ractors[1..] {
                nodes.extend(heap.ring(ractor.wrapping_add(distance)));
                (nodes.len() <= MAX_NODES).then_some(())?;
            }
        }
        nodes.retain(|&node| heap.is_thread(node, vm));
        Some(nodes)
    }

    /// Each thread's `pthread_t`, by the top of the C stack that it is on: its own, or its fiber's.
    pub fn stacks(&self, memory: &dyn Source) -> BTreeMap<u64, u64> {
        let heap = Heap { layout: &self.layout, memory };
        let top = |thread| heap.word(heap.word(thread, Field::ThreadContext)?, Field::ContextMachineStack);
        let all = self.all(memory).unwrap_or_default();
        all.into_iter().filter_map(|thread| top(thread).zip(heap.native_thread(thread))).collect()
    }
}

impl Census for Threads {
    fn heading(&self) -> &'static str {
        "threads, oldest first"
    }

    fn addresses(&self, memory: &dyn Source) -> Option<Vec<u64>> {
        self.all(memory)
    }

    fn facts(&self, memory: &dyn Source, thread: u64) -> Option<Facts> {
        let status = memory.number(thread, self.layout.get(Field::ThreadPriority)?.checked_sub(1)?, 1)? & 3;
        let (state, stamp) = (STATES[status as usize], self.stamp(memory, thread)?);
        Some(Facts { state, is_on_a_thread: status == 0, message_queue_len: None, memory: None, stamp })
    }

    fn stamp(&self, memory: &dyn Source, thread: u64) -> Option<[u64; 3]> {
        let heap = Heap { layout: &self.layout, memory };
        let context = heap.word(thread, Field::ThreadContext)?;
        let frame = heap.word(context, Field::ContextFrame)?;
        Some([context, frame, heap.word(frame, Field::FrameIseq).unwrap_or(0)])
    }
}
