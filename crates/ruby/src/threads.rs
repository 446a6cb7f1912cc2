//! Lists a Ruby's threads from the VM's own lists, and reads their states, for `dump`, `info`, `--wall` and `--off-cpu`.
//!
//! A thread is known by the address of its `rb_thread_struct`. That structure starts with its node in a circular list,
//! so the address of a node is also the address of a thread, unless the node is the list's head.

use crate::objects::{Heap, Layout};
use beamsight_offsets::ruby::Field;
use beamsight_process::{CachedMemory, Memory};
use beamsight_runtime::{Activity, Entry, GvlUse, HiddenWait, ProcessTable, Vitals, WalkMemory};
use beamsight_unwinder::Stop;
use beamsight_unwinder::ruby::{Locks, ThreadState};
use foldhash::fast::FixedState;
use std::collections::{BTreeMap, HashSet};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

/// No list is followed for more nodes than this.
const MAX_NODES: usize = 1 << 17;

/// No VM stack is taken to have more words than this, whatever size its context gives.
const MAX_STACK_WORDS: u64 = 1 << 32;

/// A thread's stamp covers at most this many bytes of its newest control frames.
const MAX_STAMPED_BYTES: u64 = 64 << 10;

/// The values of `rb_thread_status`, as `Thread#inspect` spells them.
const STATUS_NAMES: [&str; 4] = ["run", "sleep", "sleep_forever", "dead"];
const THREAD_RUNNABLE: usize = 0;
const THREAD_KILLED: usize = 3;
/// The status is a bit field of two bits.
const STATUS_MASK: u64 = 3;

/// What it takes to find and read the threads of one Ruby.
#[derive(Clone)]
pub(crate) struct Threads {
    pub layout: Layout,
    /// The address of the main thread.
    pub main: u64,
    pub locks: Locks,
    /// The offset of the name in a thread, if that was found.
    pub name_offset: Option<u32>,
}

/// What outputs show as the pid of a thread: the address of its `Thread` object, as `inspect` prints it.
pub(crate) fn thread_pid(object: u64) -> Arc<str> {
    format!("#<Thread:{object:#018x}>").into()
}

/// All that is read of a thread without walking its stack.
pub(crate) struct State {
    pub vitals: Vitals,
    /// As `Thread#inspect` spells it.
    pub status: &'static str,
    pub gvl: Option<GvlUse>,
    pub name: Option<String>,
}

/// The fields of a thread's own structure, at one moment.
struct Snapshot {
    /// An index into [`STATUS_NAMES`].
    status: usize,
    /// False for an M:N thread that has been switched out.
    has_native_thread: bool,
    waits_for_gvl: bool,
    state: ThreadState,
}

impl Heap<'_> {
    /// The thread that an execution context belongs to. The thread may since have switched to another fiber.
    pub(crate) fn thread_of(self, context: u64) -> Option<u64> {
        let thread = self.word(context, Field::ContextThread)?;
        self.is_thread(thread, self.word(thread, Field::ThreadVm)?).then_some(thread)
    }

    /// As [`Self::thread_of`], but only if the context has a VM stack, and its newest frame is in that stack.
    pub(crate) fn thread_of_live(self, context: u64) -> Option<u64> {
        let thread = self.thread_of(context)?;
        let frame = self.word(context, Field::ContextFrame)?;
        let frame_offset = frame.checked_sub(self.word(context, Field::ContextStack)?)?;
        let stack_words = self.word(context, Field::ContextStackSize)?.min(MAX_STACK_WORDS);
        (frame_offset / 8 <= stack_words).then_some(thread)
    }

    /// The `pthread_t` of the native thread that runs `thread`.
    pub(crate) fn pthread_of(self, thread: u64) -> Option<u64> {
        match self.word(thread, Field::ThreadNative) {
            Some(native) => self.word(native, Field::NativeThreadId),
            None => self.word(thread, Field::ThreadId),
        }
    }

    /// The other nodes of the circular list that `node` is in, in order from the one after `node`.
    pub(crate) fn other_nodes(self, node: u64) -> Vec<u64> {
        let mut seen = HashSet::from([node]);
        let nodes = std::iter::successors(self.memory.word(node, 0), |&node| self.memory.word(node, 0));
        nodes.take_while(|&node| seen.insert(node)).take(MAX_NODES).collect()
    }

    /// The head of the list of threads that `thread` is in.
    pub(crate) fn list_head(self, thread: u64, vm: u64) -> Option<u64> {
        self.other_nodes(thread).into_iter().find(|&node| !self.is_thread(node, vm))
    }

    /// Whether `address` is that of a thread of `vm`, and not, for example, the head of a list of threads. A thread's
    /// context points back to the thread.
    pub(crate) fn is_thread(self, address: u64, vm: u64) -> bool {
        let context = self.word(address, Field::ThreadContext);
        let owner = context.and_then(|context| self.word(context, Field::ContextThread));
        owner == Some(address) && self.word(address, Field::ThreadVm) == Some(vm)
    }
}

impl Threads {
    fn heap<'a>(&'a self, memory: &'a dyn Memory) -> Heap<'a> {
        Heap { layout: &self.layout, memory }
    }

    /// The threads of all Ractors, starting with the main thread.
    pub fn all(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let heap = self.heap(memory);
        let vm = heap.word(self.main, Field::ThreadVm)?;
        let mut nodes = vec![self.main];
        nodes.extend(heap.other_nodes(self.main));
        if let Some(offset) = self.layout.get(Field::VmRactors) {
            let ractors = heap.other_nodes(vm.wrapping_add(offset.into()));
            // Where a Ractor has its list of threads differs between architectures, so no table has the offset. It is
            // measured in the main Ractor, which is the first.
            let main_head = nodes[1..].iter().find(|&&node| !heap.is_thread(node, vm))?;
            let distance = main_head.wrapping_sub(*ractors.first()?);
            for ractor in &ractors[1..] {
                nodes.extend(heap.other_nodes(ractor.wrapping_add(distance)));
                if nodes.len() > MAX_NODES {
                    return None;
                }
            }
        }
        nodes.retain(|&node| heap.is_thread(node, vm));
        Some(nodes)
    }

    /// Copies the thread's fields in one read, so that they agree with each other.
    fn snapshot(&self, memory: &dyn Memory, thread: u64) -> Option<Snapshot> {
        let status_offset = self.layout.offset(Field::ThreadPriority).checked_sub(1)?;
        let last_offset = status_offset.max(self.locks.thread_queue).max(self.locks.thread_unblock);
        let words = memory.words(thread, last_offset as usize / 8 + 1)?;
        let word_at = |offset: u64| words.get(offset as usize / 8).copied().unwrap_or(0);
        let status = (word_at(status_offset) >> (status_offset % 8 * 8) & STATUS_MASK) as usize;
        let state = self.locks.thread(thread, status == THREAD_RUNNABLE, word_at);
        Some(Snapshot {
            status,
            has_native_thread: self.layout.get(Field::ThreadNative).is_none_or(|offset| word_at(offset.into()) != 0),
            waits_for_gvl: self.locks.waits_for_gvl(&state, &WalkMemory::new(memory)),
            state,
        })
    }

    /// `None` if the thread has ended. Its structure stays for as long as its object does.
    pub fn state(&self, live: &dyn Memory, thread: u64) -> Option<State> {
        let memory = &CachedMemory::small(live);
        let heap = self.heap(memory);
        let now = self.snapshot(memory, thread).filter(|now| now.status != THREAD_KILLED)?;
        let context = heap.word(thread, Field::ThreadContext)?;
        if heap.word(context, Field::ContextThread)? != thread {
            return None;
        }
        let activity = match now {
            Snapshot { waits_for_gvl: true, .. } => Activity::Runnable,
            Snapshot { state, has_native_thread: true, .. } if state.is_runnable => Activity::OnThread,
            _ => Activity::Waiting,
        };
        // The thread may be back at the same place under another name. A cached page may have an earlier string there.
        let name = self.name_offset.and_then(|offset| self.heap(live).string(memory.word(thread, offset)?));
        let stamp = [context, FixedState::default().hash_one((self.position(memory, context)?, &name))];
        let id = heap.word(thread, Field::ThreadObject)?;
        let vitals = Vitals { id, stamp, activity, site: 0, is_surely_in_no_call: false, kind: thread };
        Some(State { vitals, status: STATUS_NAMES[now.status], gvl: self.gvl(memory, &now), name })
    }

    /// A digest of the frames of an execution context. In a running thread the newest frame's pc changes all the time,
    /// while its callers stay as they are. So this has the callers' frames whole, but of the newest frame only the iseq.
    pub fn position(&self, memory: &dyn Memory, context: u64) -> Option<u64> {
        let heap = self.heap(memory);
        let frame = heap.word(context, Field::ContextFrame)?;
        let callers = frame.checked_add(self.layout.offset(Field::FrameSize))?;
        let stack_words = heap.word(context, Field::ContextStackSize)?;
        let stack_end = heap.word(context, Field::ContextStack)?.checked_add(stack_words.checked_mul(8)?)?;
        let callers = memory.bytes(callers, stack_end.saturating_sub(callers).min(MAX_STAMPED_BYTES) as usize);
        Some(FixedState::default().hash_one((frame, heap.word(frame, Field::FrameIseq), callers)))
    }

    fn gvl(&self, memory: &dyn Memory, now: &Snapshot) -> Option<GvlUse> {
        match self.locks.gvl_holder(&now.state, &WalkMemory::new(memory)).ok().filter(|_| self.locks.are_known())? {
            holder if holder == now.state.address => Some(GvlUse::Holds),
            holder => now.waits_for_gvl.then(|| GvlUse::Waits(self.heap(memory).word(holder, Field::ThreadObject))),
        }
    }

    /// Each thread's `pthread_t`, keyed by the highest address of the C stack that the thread is on. That stack is its
    /// own, or its current fiber's.
    pub fn pthreads_by_stack_top(&self, memory: &dyn Memory) -> BTreeMap<u64, u64> {
        let heap = self.heap(memory);
        let stack_top = |thread| heap.word(heap.word(thread, Field::ThreadContext)?, Field::ContextMachineStack);
        let threads = self.all(memory).unwrap_or_default();
        threads.into_iter().filter_map(|thread| stack_top(thread).zip(heap.pthread_of(thread))).collect()
    }
}

impl ProcessTable for Threads {
    fn noun(&self) -> &'static str {
        "threads"
    }

    fn pid(&self, id: u64) -> Option<Arc<str>> {
        Some(thread_pid(id))
    }

    /// Oldest first.
    fn list(&self, memory: &dyn Memory, _: Range<u64>) -> Option<Vec<Entry>> {
        let threads = self.all(&CachedMemory::small(memory))?;
        Some(threads.into_iter().map(|address| Entry { slot: address, address }).collect())
    }

    fn vitals(&self, memory: &dyn Memory, addresses: &[u64]) -> Vec<Option<Vitals>> {
        addresses.iter().map(|&thread| Some(self.state(memory, thread)?.vitals)).collect()
    }

    fn stop_if_moved(&self) -> Option<Stop> {
        Some(Stop::RubyThreadUnreadable)
    }

    fn hidden_wait(&self, memory: &dyn Memory, thread: u64) -> Option<HiddenWait> {
        let Snapshot { status, has_native_thread, waits_for_gvl, .. } = self.snapshot(memory, thread)?;
        if !has_native_thread {
            return (status != THREAD_KILLED).then_some(HiddenWait::Parked { waits_for_gvl });
        }
        if !waits_for_gvl {
            return None;
        }
        Some(HiddenWait::Woken(thread_pid(self.heap(memory).word(thread, Field::ThreadObject)?)))
    }
}
