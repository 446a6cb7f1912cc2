//! Off-CPU samples. A stack arrives when its thread blocks, and its weight only when that has ended.

use super::vm::Vm;
use crate::profile::Origin;
use crate::resolve::Stack;
use crate::sample::sees_global_ids;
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
    /// The CPU time that its thread had by then.
    used: Duration,
}

impl Inherited {
    /// The thread was blocked for as long as it did not run. When one has exited alone, nothing tells how long that was.
    fn part(&mut self, vm: &Vm, now_ns: u64) -> Option<Part> {
        let used = vm.target.cpu_time(self.open.origin.thread).or_else(|| vm.target.is_gone().then_some(self.used))?;
        self.open.part(now_ns.saturating_sub(used.saturating_sub(self.used).as_nanos() as u64))
    }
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
    pub fn inherit(&mut self, vm: &Vm, stacks: Vec<(Stack, Origin)>, since_ns: u64) {
        for (stack, origin) in stacks {
            let used = vm.target.cpu_time(origin.thread).unwrap_or_default();
            self.inherited
                .push(Inherited { open: Open { serial: vm.serial, stack, origin, since_ns, entered_ns: 0 }, used });
        }
    }

    /// A thread of `vm` has left its CPU.
    pub fn begin(&mut self, vm: &Vm, header: &Header, stack: Stack, origin: Origin) {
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

    /// Enters what has passed of those blocks of `vm` that are at least `shortest`. `last` has what the
    /// kernel knows of each thread's.
    pub fn catch_up(&mut self, vm: &Vm, last: &[Block], now_ns: u64, shortest: Duration) {
        for block in last.iter().filter(|block| block.since_ns + shortest.as_nanos() as u64 <= now_ns) {
            let open = self.open.get_mut(&(block.thread as u32));
            let open = open.filter(|open| open.serial == vm.serial && open.since_ns == block.since_ns);
            self.parts
                .extend(open.and_then(|open| open.part(if block.until_ns == 0 { now_ns } else { block.until_ns })));
        }
        let own = self.inherited.iter_mut().filter(|inherited| inherited.open.serial == vm.serial);
        self.parts.extend(own.filter_map(|inherited| inherited.part(vm, now_ns)));
    }

    pub fn forget_fork(&mut self, pid: u32) {
        self.open.retain(|_, open| open.origin.os_process.pid != pid);
    }

    pub fn forget(&mut self, vm: &Vm) {
        self.open.retain(|_, open| open.serial != vm.serial);
        self.inherited.retain(|inherited| inherited.open.serial != vm.serial);
    }
}
