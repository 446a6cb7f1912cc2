//! Off-CPU samples. A stack arrives when its thread blocks, and its weight only when that has ended.

use crate::attached::{AttachedVm, BlockedStack};
use crate::sampler::{Sampler, sees_global_ids};
use beamsight_process::{LiveProcess, Target};
use beamsight_profile::Origin;
use beamsight_runtime::Stack;
use beamsight_unwinder::record::{Block, Header};
use std::time::Duration;

/// A longer block is entered in parts, so that a capture has it before it ends.
pub(super) const LONGEST_PART: Duration = Duration::from_secs(1);

/// A block that has begun.
struct Open {
    serial: u64,
    stack: Stack,
    origin: Origin,
    since_ns: u64,
    /// How much of it has been entered.
    entered_ns: u64,
}

/// A block, or a part of one.
pub(super) struct Part {
    pub stack: Stack,
    pub origin: Origin,
    pub since_ns: u64,
    pub length_ns: u64,
    /// 1 for the first part of a block, and 0 for the others.
    pub count: u64,
}

impl Open {
    /// What is new of it up to `until_ns`. A thread that was only preempted was blocked for no time.
    fn part(&mut self, until_ns: u64) -> Option<Part> {
        let (since_ns, count) = (self.since_ns + self.entered_ns, u64::from(self.entered_ns == 0));
        let length_ns = until_ns.checked_sub(since_ns).filter(|&length| length > 0)?;
        self.entered_ns += length_ns;
        Some(Part { stack: self.stack.clone(), origin: self.origin.clone(), since_ns, length_ns, count })
    }
}

/// A block that began before the recording, so that the kernel will not see it end.
struct Inherited {
    open: Open,
    /// How long its thread had been awake by then.
    awake: Duration,
}

impl Inherited {
    /// The thread was blocked for as long as it was not awake. When one has exited alone, nothing tells how long that was.
    fn part(&mut self, vm: &AttachedVm, until_ns: u64) -> Option<Part> {
        let (target, thread) = (&vm.target, self.open.origin.thread);
        let awake = target.time_awake(thread).or_else(|| target.is_gone().then_some(self.awake))?;
        // It has been woken at some time, and has had no CPU since.
        let is_starved = awake == self.awake && target.blocked_registers(thread).is_none() && !target.is_gone();
        (!is_starved).then_some(())?;
        self.open.part(until_ns.saturating_sub(awake.saturating_sub(self.awake).as_nanos() as u64))
    }
}

/// Each thread's last time off its CPU. eBPF cannot tell a thread that has blocked from one that was preempted until
/// it is woken or runs again, but `/proc` can.
pub(super) struct LastBlocks {
    /// The stack pointers of the threads that are blocked, by the id of their process.
    blocked: foldhash::HashMap<u32, Vec<u64>>,
    blocks: Vec<Block>,
}

#[derive(Default)]
pub(super) struct Blocks {
    /// By the kernel's id for the thread.
    open: foldhash::HashMap<u32, Open>,
    inherited: Vec<Inherited>,
    /// What is ready for the profile.
    pub parts: Vec<Part>,
}

impl Blocks {
    /// Threads that were blocked when `vm` came to be sampled.
    pub fn inherit(&mut self, vm: &AttachedVm, threads: Vec<BlockedStack>, since_ns: u64) {
        for BlockedStack { stack, origin, awake, .. } in threads {
            let open = Open { serial: vm.serial, stack, origin, since_ns, entered_ns: 0 };
            self.inherited.push(Inherited { open, awake });
        }
    }

    /// A thread of `vm` has left its CPU.
    pub fn begin(&mut self, vm: &AttachedVm, header: &Header, stack: Stack, origin: Origin) {
        let (thread, name, previous) = (origin.thread, origin.thread_name.clone(), header.previous);
        // A fork's first records have its ancestor's serial number.
        let pid = origin.os_process.pid;
        let open = Open { serial: vm.serial, stack, origin, since_ns: header.time_ns, entered_ns: 0 };
        if let Some(mut last) = self.open.insert(thread, open) {
            // If the times differ, a record was lost.
            self.parts.extend((last.since_ns == previous.since_ns).then(|| last.part(previous.until_ns)).flatten());
            return;
        }
        // Inside a PID namespace, only its name links the thread to what `/proc` showed.
        let by_id = sees_global_ids();
        let is_it = |Inherited { open, .. }: &Inherited| {
            open.origin.os_process.pid == pid
                && if by_id { open.origin.thread == thread } else { open.origin.thread_name == name }
        };
        if let Some(index) = self.inherited.iter().position(is_it) {
            self.parts.extend(self.inherited.swap_remove(index).part(vm, header.time_ns));
        }
    }

    /// `/proc` is read first, so a thread that is woken in between is one that eBPF knows to be woken.
    pub fn read_last(&self, vms: &[AttachedVm], sampler: &Sampler) -> LastBlocks {
        let stack_pointers = |target: &LiveProcess| {
            Vec::from_iter(target.threads().into_iter().filter_map(|id| Some(target.blocked_registers(id)?.sp)))
        };
        let mut blocked =
            foldhash::HashMap::from_iter(vms.iter().map(|vm| (vm.target.pid, stack_pointers(&vm.target))));
        // A fork that has not been attached to is recorded under its ancestor.
        for open in self.open.values().filter(|open| vms.iter().any(|vm| vm.serial == open.serial)) {
            let pid = open.origin.os_process.pid;
            blocked
                .entry(pid)
                .or_insert_with(|| LiveProcess::open(pid).map(|it| stack_pointers(&it)).unwrap_or_default());
        }
        LastBlocks { blocked, blocks: sampler.last_blocks().collect() }
    }

    /// Enters those blocks of `vm` that are at least `shortest`, up to `until_ns`.
    pub fn catch_up(&mut self, vm: &AttachedVm, last: &LastBlocks, until_ns: u64, shortest: Duration) {
        for block in last.blocks.iter().filter(|block| block.since_ns + shortest.as_nanos() as u64 <= until_ns) {
            let open = self.open.get_mut(&(block.thread as u32));
            let Some(open) = open.filter(|open| open.serial == vm.serial && open.since_ns == block.since_ns) else {
                continue;
            };
            let is_blocked = last.blocked.get(&open.origin.os_process.pid).is_some_and(|all| all.contains(&block.sp));
            match block.until_ns {
                0 if is_blocked => self.parts.extend(open.part(until_ns)),
                // It was preempted, and still waits for a CPU.
                0 => {}
                woken_ns => self.parts.extend(open.part(woken_ns.min(until_ns))),
            }
        }
        let own = self.inherited.iter_mut().filter(|inherited| inherited.open.serial == vm.serial);
        self.parts.extend(own.filter_map(|inherited| inherited.part(vm, until_ns)));
    }

    pub fn forget_fork(&mut self, pid: u32) {
        self.open.retain(|_, open| open.origin.os_process.pid != pid);
    }

    pub fn forget(&mut self, vm: &AttachedVm) {
        self.open.retain(|_, open| open.serial != vm.serial);
        self.inherited.retain(|inherited| inherited.open.serial != vm.serial);
    }
}
