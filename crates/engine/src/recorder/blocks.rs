//! Times the *blocks* of an off-CPU recording. A block lasts from when a thread leaves its CPU to when it is woken.
//!
//! The kernel sends a record with the stack when a thread leaves its CPU. The time at which it was woken comes only
//! with that thread's next record, so each block stays open here until then. A thread that runs again without having
//! been woken was only preempted, and was blocked for no time.
//!
//! Two kinds of block need more. A long one is handed over in parts while it lasts, and one that began before the
//! recording is timed from `/proc`.

use crate::attached::{AttachedVm, BlockedStack};
use crate::sampler::{Sampler, sees_global_ids};
use beamsight_process::{LiveProcess, Target};
use beamsight_profile::Origin;
use beamsight_runtime::Stack;
use beamsight_unwinder::record::{Block, Header};
use foldhash::HashMap;
use std::time::Duration;

/// A longer block goes into the profile in parts, so that a capture has it before it ends.
pub(super) const LONGEST_PART: Duration = Duration::from_secs(1);

/// A block, or a part of one, that is ready for the profile.
pub(super) struct BlockPart {
    pub stack: Stack,
    pub origin: Origin,
    pub since_ns: u64,
    pub length_ns: u64,
    /// 1 for the first part of a block and 0 for the others, so that each block is counted once.
    pub count: u64,
}

/// A block whose end is not known yet.
struct OpenBlock {
    /// The serial number of the VM whose record began it.
    serial: u64,
    stack: Stack,
    origin: Origin,
    since_ns: u64,
    /// How much of it has been handed over in parts.
    taken_ns: u64,
}

impl OpenBlock {
    /// The part up to `until_ns` that has not been taken yet. `None` if that is empty.
    fn take_part(&mut self, until_ns: u64) -> Option<BlockPart> {
        let since_ns = self.since_ns + self.taken_ns;
        let length_ns = until_ns.checked_sub(since_ns).filter(|&length| length > 0)?;
        let count = u64::from(self.taken_ns == 0);
        self.taken_ns += length_ns;
        Some(BlockPart { stack: self.stack.clone(), origin: self.origin.clone(), since_ns, length_ns, count })
    }
}

/// A block that began before the recording or the window did. The kernel did not see it begin, so it will not report
/// when it ends.
struct InheritedBlock {
    open: OpenBlock,
    /// The thread's [`LiveProcess::time_awake`] when the block was inherited.
    awake: Duration,
}

impl InheritedBlock {
    /// Like [`OpenBlock::take_part`]. The thread was blocked for all of the time in which it was not awake.
    fn take_part(&mut self, target: &LiveProcess, until_ns: u64) -> Option<BlockPart> {
        let thread = self.open.origin.thread;
        // A thread that ended with its VM was blocked to the last. If it exited alone, nothing tells when it was woken.
        let awake = target.time_awake(thread).or_else(|| target.is_gone().then_some(self.awake))?;
        // A wait for a CPU counts as time awake only once it is over, so until then the time of waking is unknown.
        let waits_for_cpu = awake == self.awake && target.blocked_registers(thread).is_none() && !target.is_gone();
        if waits_for_cpu {
            return None;
        }
        let awake_since_ns = awake.saturating_sub(self.awake).as_nanos() as u64;
        self.open.take_part(until_ns.saturating_sub(awake_since_ns))
    }
}

/// The state of each thread's latest block, which no record has reported yet.
///
/// This takes two sources. eBPF cannot tell a thread that has blocked from one that was preempted until it is woken or
/// runs again, but `/proc` can.
pub(super) struct LastBlocks {
    /// From `/proc`: the stack pointers of the threads that are blocked, by the id of their process.
    blocked_stack_pointers: HashMap<u32, Vec<u64>>,
    /// From eBPF's map.
    blocks: Vec<Block>,
}

impl LastBlocks {
    /// `/proc` is read first, so that if a thread is woken between the two readings, eBPF knows of it.
    pub fn read(blocks: &Blocks, vms: &[AttachedVm], sampler: &Sampler) -> Self {
        let stack_pointers = |target: &LiveProcess| {
            Vec::from_iter(target.threads().into_iter().filter_map(|id| Some(target.blocked_registers(id)?.sp)))
        };
        let mut by_pid = HashMap::from_iter(vms.iter().map(|vm| (vm.target.pid, stack_pointers(&vm.target))));
        // The blocks of a fork that has not been attached to have its ancestor's serial number, and its own pid.
        for open in blocks.open.values().filter(|open| vms.iter().any(|vm| vm.serial == open.serial)) {
            let pid = open.origin.os_process.pid;
            by_pid
                .entry(pid)
                .or_insert_with(|| LiveProcess::open(pid).map(|it| stack_pointers(&it)).unwrap_or_default());
        }
        Self { blocked_stack_pointers: by_pid, blocks: sampler.last_blocks().collect() }
    }

    fn is_blocked(&self, pid: u32, stack_pointer: u64) -> bool {
        self.blocked_stack_pointers.get(&pid).is_some_and(|blocked| blocked.contains(&stack_pointer))
    }
}

/// The blocks of all VMs in the present window.
#[derive(Default)]
pub(super) struct Blocks {
    /// By the kernel's id for the thread.
    open: HashMap<u32, OpenBlock>,
    inherited: Vec<InheritedBlock>,
    /// What the recorder has yet to add to the profile.
    pub ready: Vec<BlockPart>,
}

impl Blocks {
    /// Opens a block at `since_ns` for each of `threads`, which were found blocked in `vm`.
    pub fn inherit(&mut self, vm: &AttachedVm, threads: Vec<BlockedStack>, since_ns: u64) {
        for BlockedStack { stack, origin, awake, .. } in threads {
            let open = OpenBlock { serial: vm.serial, stack, origin, since_ns, taken_ns: 0 };
            self.inherited.push(InheritedBlock { open, awake });
        }
    }

    /// Takes the record of a thread that has left its CPU. This opens a block, and ends that thread's previous one.
    pub fn begin(&mut self, vm: &AttachedVm, header: &Header, stack: Stack, origin: Origin) {
        let (thread, thread_name) = (origin.thread, origin.thread_name.clone());
        // This is not the pid of `vm` if the record is of a fork.
        let pid = origin.os_process.pid;
        let open = OpenBlock { serial: vm.serial, stack, origin, since_ns: header.time_ns, taken_ns: 0 };
        if let Some(mut previous) = self.open.insert(thread, open) {
            // If the times differ, a record was lost, and the header tells of a later block than this one.
            if previous.since_ns == header.previous.since_ns {
                self.ready.extend(previous.take_part(header.previous.until_ns));
            }
            return;
        }
        // The thread's first record ends its inherited block. Inside a PID namespace the kernel's id for the thread is
        // not the one that `/proc` showed, so only the name links the two.
        let by_id = sees_global_ids();
        let is_this_thread = |InheritedBlock { open, .. }: &InheritedBlock| {
            open.origin.os_process.pid == pid
                && if by_id { open.origin.thread == thread } else { open.origin.thread_name == thread_name }
        };
        if let Some(index) = self.inherited.iter().position(is_this_thread) {
            self.ready.extend(self.inherited.swap_remove(index).take_part(&vm.target, header.time_ns));
        }
    }

    /// Makes ready what has passed of the open blocks of `vm`, up to `until_ns`. A block that began less than
    /// `shortest` before that is left alone, unless it is inherited.
    pub fn catch_up(&mut self, vm: &AttachedVm, last: &LastBlocks, until_ns: u64, shortest: Duration) {
        for block in last.blocks.iter().filter(|block| block.since_ns + shortest.as_nanos() as u64 <= until_ns) {
            let open = self.open.get_mut(&(block.thread as u32));
            let Some(open) = open.filter(|open| open.serial == vm.serial && open.since_ns == block.since_ns) else {
                continue;
            };
            let was_woken = block.until_ns != 0;
            if was_woken {
                self.ready.extend(open.take_part(block.until_ns.min(until_ns)));
            } else if last.is_blocked(open.origin.os_process.pid, block.sp) {
                self.ready.extend(open.take_part(until_ns));
            }
            // Otherwise the thread was preempted, and still waits for a CPU.
        }
        for inherited in self.inherited.iter_mut().filter(|inherited| inherited.open.serial == vm.serial) {
            self.ready.extend(inherited.take_part(&vm.target, until_ns));
        }
    }

    /// Drops the open blocks of the fork `pid`.
    pub fn forget_fork(&mut self, pid: u32) {
        self.open.retain(|_, open| open.origin.os_process.pid != pid);
    }

    /// Drops the open blocks of `vm`, and of the forks that were sampled by its config.
    pub fn forget(&mut self, vm: &AttachedVm) {
        self.open.retain(|_, open| open.serial != vm.serial);
        self.inherited.retain(|inherited| inherited.open.serial != vm.serial);
    }
}
