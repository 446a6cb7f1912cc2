//! Counts what probes cost the threads that hit them. See [`beamsight_unwinder::budget`].

use crate::maps;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helpers};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, LruHashMap, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::budget::{Account, Gate, Meter};

/// The most that a walk is charged. No walk takes this long, so one that seems to was preempted.
const LONGEST_WALK_NS: u64 = 250_000;

#[map]
static GATE: Array<Gate> = Array::with_max_entries(1, 0);
#[map]
static METERS: PerCpuArray<Meter> = PerCpuArray::with_max_entries(1, 0);
/// The account of each thread, by its id. User space sets the size.
#[map]
static ACCOUNTS: LruHashMap<u32, Account> = LruHashMap::with_max_entries(1, 0);

/// When the present window began. `None` between windows, when nothing is to be recorded.
#[inline(always)]
pub fn open_since() -> Option<u64> {
    GATE.get(0).map(|gate| gate.open_since_ns).filter(|&since| since != 0)
}

/// Charges a cost to the current thread, if there is a budget.
#[inline(always)]
pub fn charge(cost_ns: u64, now: u64) -> Option<()> {
    let repayment = GATE.get(0).map(|gate| gate.repayment).filter(|&repayment| repayment != 0)?;
    let thread = bpf_get_current_pid_tgid() as u32;
    let account = match ACCOUNTS.get_ptr_mut(thread) {
        Some(account) => account,
        None => {
            ACCOUNTS.insert(thread, Account { spent_ns: 0, repaid_at_ns: now }, 0).ok()?;
            ACCOUNTS.get_ptr_mut(thread)?
        }
    };
    // SAFETY: the maps are preallocated and hold only counts. The account is this thread's, and the meter this CPU's.
    let (account, meter) = unsafe { (&mut *account, &mut *METERS.get_ptr_mut(0)?) };
    account.charge(cost_ns, now, repayment);
    meter.spent_ns += cost_ns;
    meter.worst = meter.worst.worse(*account);
    Some(())
}

/// Charges the current thread for one context switch or system call that a program has seen.
#[inline(always)]
pub fn charge_tracepoint(now: u64) -> Option<()> {
    charge(GATE.get(0)?.tracepoint_cost_ns, now)
}

/// Charges the current thread for the walk that has just ended.
#[inline(always)]
pub fn charge_walk(began_ns: u64) -> Option<()> {
    // A timer's samples have no budget, so they need not pay for reading the clock.
    GATE.get(0).filter(|gate| gate.repayment != 0)?;
    // SAFETY: the helper has no preconditions.
    let now = unsafe { helpers::bpf_ktime_get_ns() };
    charge(now.wrapping_sub(began_ns).min(LONGEST_WALK_NS), now)
}

/// On `sched_switch`. A thread's hardware breakpoints are loaded and cleared at each of its context switches, so they
/// cost it time even if they are never hit.
#[raw_tracepoint]
fn switched(_context: RawTracePointContext) {
    if maps::config((bpf_get_current_pid_tgid() >> 32) as u32).is_some() {
        // SAFETY: the helper has no preconditions.
        charge_tracepoint(unsafe { helpers::bpf_ktime_get_ns() });
    }
}
