//! A Ruby's threads, from the VM's own lists.

use super::objects::{Heap, Layout};
use beamsight_offsets::ruby::Field;
use beamsight_process::Memory;
use beamsight_runtime::WalkMemory;
use beamsight_runtime::{GvlUse, HiddenWait, ProcessStatus, ProcessTable};
use beamsight_unwinder::Stop;
use beamsight_unwinder::ruby::{Locks, ThreadState};
use std::collections::{BTreeMap, HashSet};
use std::hash::BuildHasher;
use std::sync::Arc;

/// No list is followed further.
const MAX_NODES: usize = 1 << 17;

/// Of a deeper stack, only this much of the newest control frames tells whether the thread has run.
const STAMPED_BYTES: u64 = 64 << 10;

/// `rb_thread_status`, as `Thread#inspect` spells it.
const STATES: [&str; 4] = ["run", "sleep", "sleep_forever", "dead"];

#[derive(Clone)]
pub(super) struct Threads {
    pub layout: Layout,
    pub main: u64,
    pub locks: Locks,
    /// Where a thread has its name, if that was found.
    pub name: Option<u32>,
}

/// What stands for a thread's pid: its `Thread` object, as `inspect` prints that.
pub(super) fn thread_pid(object: u64) -> Arc<str> {
    format!("#<Thread:{object:#018x}>").into()
}

/// What a thread's structure says of it at one moment.
struct Snapshot {
    /// An index into [`STATES`].
    status: usize,
    /// False for an M:N thread that has been switched out.
    has_native_thread: bool,
    waits_for_gvl: bool,
    state: ThreadState,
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
    pub fn all(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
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

    fn snapshot(&self, memory: &dyn Memory, thread: u64) -> Option<Snapshot> {
        let status_byte = self.layout.offset(Field::ThreadPriority).checked_sub(1)?;
        let last = status_byte.max(self.locks.thread_queue).max(self.locks.thread_unblock);
        let words = memory.words(thread, last as usize / 8 + 1)?;
        let field = |offset: u64| words.get(offset as usize / 8).copied().unwrap_or(0);
        let status = (field(status_byte) >> (status_byte % 8 * 8) & 3) as usize;
        let state = self.locks.thread(thread, status == 0, field);
        Some(Snapshot {
            status,
            has_native_thread: self.layout.get(Field::ThreadNative).is_none_or(|native| field(native.into()) != 0),
            waits_for_gvl: self.locks.waits_for_gvl(&state, &WalkMemory::new(memory)),
            state,
        })
    }

    /// Each thread's `pthread_t`, by the top of the C stack that it is on: its own, or its fiber's.
    pub fn stacks(&self, memory: &dyn Memory) -> BTreeMap<u64, u64> {
        let heap = Heap { layout: &self.layout, memory };
        let top = |thread| heap.word(heap.word(thread, Field::ThreadContext)?, Field::ContextMachineStack);
        let all = self.all(memory).unwrap_or_default();
        all.into_iter().filter_map(|thread| top(thread).zip(heap.native_thread(thread))).collect()
    }
}

impl ProcessTable for Threads {
    fn heading(&self) -> &'static str {
        "threads, oldest first"
    }

    fn addresses(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        self.all(memory)
    }

    fn status(&self, memory: &dyn Memory, thread: u64) -> Option<ProcessStatus> {
        let (stamp, now) = (self.stamp(memory, thread)?, self.snapshot(memory, thread)?);
        let is_on_a_thread = now.state.is_runnable && now.has_native_thread && !now.waits_for_gvl;
        Some(ProcessStatus {
            state: STATES[now.status],
            is_on_a_thread,
            message_queue_len: None,
            memory: None,
            memory_is_estimate: false,
            stamp,
        })
    }

    /// A page that was cached a moment ago may have another string where a thread's name is now.
    fn may_cache_pages(&self) -> bool {
        false
    }

    fn stop_if_moved(&self) -> Option<Stop> {
        Some(Stop::RubyThreadUnreadable)
    }

    fn gvl(&self, memory: &dyn Memory, thread: u64) -> Option<GvlUse> {
        let now = self.snapshot(memory, thread).filter(|_| self.locks.are_known())?;
        let heap = Heap { layout: &self.layout, memory };
        match self.locks.gvl_holder(&now.state, &WalkMemory::new(memory)).ok()? {
            holder if holder == thread => Some(GvlUse::Holds),
            holder => now.waits_for_gvl.then(|| GvlUse::Waits(heap.word(holder, Field::ThreadObject).map(thread_pid))),
        }
    }

    fn hidden_wait(&self, memory: &dyn Memory, thread: u64) -> Option<HiddenWait> {
        let Snapshot { status, has_native_thread, waits_for_gvl, .. } = self.snapshot(memory, thread)?;
        if !has_native_thread {
            return (STATES[status] != "dead").then_some(HiddenWait::Parked { waits_for_gvl });
        }
        let heap = waits_for_gvl.then_some(Heap { layout: &self.layout, memory })?;
        Some(HiddenWait::Woken(thread_pid(heap.word(thread, Field::ThreadObject)?)))
    }

    fn stamp(&self, memory: &dyn Memory, thread: u64) -> Option<[u64; 3]> {
        let heap = Heap { layout: &self.layout, memory };
        let context = heap.word(thread, Field::ThreadContext)?;
        let frame = heap.word(context, Field::ContextFrame)?;
        // The newest frame's pc moves all the time in a thread that runs, while its callers stay as they are.
        let callers = frame.checked_add(self.layout.offset(Field::FrameSize))?;
        let words = heap.word(context, Field::ContextStackSize)?;
        let end = heap.word(context, Field::ContextStack)?.checked_add(words.checked_mul(8)?)?;
        let callers = memory.bytes(callers, end.saturating_sub(callers).min(STAMPED_BYTES) as usize);
        let top = heap.word(frame, Field::FrameIseq);
        // It may be back at the same place under another name, or another thread may have its address.
        let name = self.name.and_then(|offset| heap.text(memory.word(thread, offset)?));
        let object = heap.word(thread, Field::ThreadObject);
        Some([context, frame, foldhash::fast::FixedState::default().hash_one((top, callers, name, object))])
    }
}
