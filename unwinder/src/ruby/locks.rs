//! Reads the state of Ruby's two locks. A GVL (global VM lock) lets one thread of a Ractor run Ruby, and the VM's lock
//! lets one Ractor collect garbage.

use crate::{Fault, Memory};

/// Where the locks are, and how to reach them from a thread. Every field is 0 if that is not known.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Locks {
    /// The offset in a thread of the pointer to the structure that contains its GVL: its Ractor, or before 3.0 the VM.
    pub thread_ractor: u64,
    /// The offset in that structure of the pointer to the thread that holds the GVL.
    pub gvl_holder: u64,
    /// The offset in a thread of its node in the queue for the GVL.
    pub thread_queue: u64,
    /// Up to 3.2, the offset in a thread of the function that interrupts its blocking call. While that function is set,
    /// the thread's node is in another list, and not in the queue for the GVL. 0 from 3.3, where the queue has a node
    /// of its own.
    pub thread_unblock: u64,
    /// The address of the VM's count of Ractors. 0 before 3.0.
    pub ractor_count: u64,
    /// The address of the pointer to the Ractor that holds the VM's lock. 0 before 3.0.
    pub vm_lock_holder: u64,
}

/// The fields of one thread that show whether it holds a lock or waits for one.
#[derive(Clone, Copy, Debug)]
pub struct ThreadState {
    /// The address of its `rb_thread_t`.
    pub address: u64,
    /// Whether its status is `THREAD_RUNNABLE`.
    pub is_runnable: bool,
    ractor: u64,
    next_in_queue: u64,
    unblock: u64,
}

impl Locks {
    /// Picks those fields out of the thread at `address`. `field` gives the thread's word at an offset.
    #[inline(always)]
    pub fn thread(&self, address: u64, is_runnable: bool, field: impl Fn(u64) -> u64) -> ThreadState {
        ThreadState {
            address,
            is_runnable,
            ractor: field(self.thread_ractor),
            next_in_queue: field(self.thread_queue),
            unblock: field(self.thread_unblock),
        }
    }

    /// Whether user space found the locks in this Ruby.
    #[inline(always)]
    pub fn are_known(&self) -> bool {
        self.gvl_holder != 0
    }

    /// The address of the thread that holds the GVL which `thread` needs, or 0 if it is free.
    #[inline(always)]
    pub fn gvl_holder<M: Memory>(&self, thread: &ThreadState, memory: &M) -> Result<u64, Fault> {
        memory.read_word(thread.ractor.wrapping_add(self.gvl_holder))
    }

    /// Whether `thread`, which is not running, is waiting for its GVL.
    #[inline(always)]
    pub fn waits_for_gvl<M: Memory>(&self, thread: &ThreadState, memory: &M) -> bool {
        // A node that is in no list points to itself, or has never been used.
        let node = thread.address.wrapping_add(self.thread_queue);
        let is_linked = self.are_known() && thread.next_in_queue != 0 && thread.next_in_queue != node;
        if self.thread_unblock == 0 {
            return is_linked;
        }
        // Up to 3.2, a thread whose time slice is over waits for its successor to start before it joins the queue.
        let has_yielded = || self.gvl_holder(thread, memory).is_ok_and(|holder| holder != thread.address);
        if thread.is_runnable { has_yielded() } else { is_linked && thread.unblock == 0 }
    }

    /// Whether `thread` can be the one that runs the collection under way. The collector's flag does not say, since it
    /// belongs to the whole VM: other Ractors keep running during a sweep, as do threads that have released the GVL.
    #[inline(always)]
    pub(crate) fn may_collect<M: Memory>(&self, thread: &ThreadState, memory: &M) -> bool {
        if !thread.is_runnable || !self.are_known() {
            return thread.is_runnable;
        }
        // The VM takes its lock only once there is a second Ractor.
        let is_alone = self.ractor_count == 0 || memory.read_word(self.ractor_count).is_ok_and(|it| it as u32 <= 1);
        self.gvl_holder(thread, memory) == Ok(thread.address)
            && (is_alone || memory.read_word(self.vm_lock_holder) == Ok(thread.ractor))
    }
}
