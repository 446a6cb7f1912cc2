//! For `trace`: chooses where the uprobes go in the Erlang VM's C code.

mod messages;

use crate::attach::Attached;
use beamsight_process::{Error, Result};
use beamsight_runtime::{Probe, ProbeTarget, Uprobe};
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::probe::{NO_ARGUMENT, Point, action};
use std::ops::Range;

const SCHEDULE: &str = "erts_schedule";

/// The uprobes for one kind of trace. The kinds that are not specific to the VM's C code need none from here.
pub(super) fn probes(probe: &Probe, vm: &Attached, code: ProbeTarget) -> Result<Vec<Uprobe>> {
    match probe {
        Probe::Copies => messages::copies(vm, code),
        Probe::Sends => messages::sends(vm, code),
        Probe::Collections => collections(code),
        Probe::Schedules => schedules(code),
        Probe::Allocations => allocations(code),
        Probe::Calls(_) | Probe::NativeCalls(_) | Probe::Syscalls(_) => Ok(Vec::new()),
    }
}

fn required_function(code: ProbeTarget, name: &str) -> Result<Range<u64>> {
    code.find(name).ok_or_else(|| no_symbol(code, name))
}

fn no_symbol(code: ProbeTarget, name: &str) -> Error {
    let why = "a stripped OTP 29 exports no C names, so install its debug symbols or use a build that is not stripped";
    code.missing(format!("its C function {name} has no symbol: {why}"))
}

/// Probes at the entry and the exits of the garbage collector.
fn collections(code: ProbeTarget) -> Result<Vec<Uprobe>> {
    // By the collector's exit the process's state no longer says that it is being collected, so the probe adds that.
    let exit = Point { flags: flag::COLLECTING.into(), ..Point::new(action::LEAVE, 0) };
    code.around(&[("garbage_collect".into(), collector(code)?)], Point::new(action::ENTER, 0), exit)
}

/// Finds the static function `garbage_collect`. In a stripped VM it is the only function without a name that all three
/// of its exported callers call.
fn collector(code: ProbeTarget) -> Result<Range<u64>> {
    if let Some(function) = code.find("garbage_collect") {
        return Ok(function);
    }
    let mut common = code.callees(&required_function(code, "erts_garbage_collect_nobump")?);
    for caller in ["erts_garbage_collect", "erts_gc_after_bif_call_lhf"] {
        let callees = code.callees(&required_function(code, caller)?);
        common.retain(|callee| callees.contains(callee) && code.native.symbol(*callee).is_none());
    }
    let only = common.first().filter(|_| common.len() == 1);
    only.and_then(|&start| code.native.function(start)).ok_or_else(|| {
        code.missing("its C function garbage_collect has no symbol, and its callers do not show where it is")
    })
}

/// Probes where a process's turn ends and the next begins: around `erts_schedule(scheduler, last process, reductions)`,
/// which returns the next process.
fn schedules(code: ProbeTarget) -> Result<Vec<Uprobe>> {
    let schedule = required_function(code, SCHEDULE)?;
    let entry = Point { arguments: [1, NO_ARGUMENT], scale: 1, ..Point::new(action::YIELD, 0) };
    let mut probes = code.around(&[(SCHEDULE.into(), schedule.clone())], entry, Point::new(action::RUN, 0))?;

    // `erts_schedule` also handles a process's signals and system tasks itself, and may then go on to the next process
    // without returning. That work counts as a turn of the process.
    let signals = required_function(code, "erts_proc_sig_handle_incoming")?;
    for work in [signals].into_iter().chain(code.find("execute_sys_tasks")) {
        for (call, after) in code.calls_of(&schedule, work.start) {
            probes.push(Uprobe { address: call, name: SCHEDULE.into(), point: Point::new(action::RUN, 0) });
            probes.push(Uprobe { address: after, name: SCHEDULE.into(), point: Point::new(action::END_RUN, 0) });
        }
    }
    Ok(probes)
}

/// Probes at the entry of each of the VM's allocation functions.
fn allocations(code: ProbeTarget) -> Result<Vec<Uprobe>> {
    required_function(code, "erts_alcu_alloc_thr_pref")?;
    let functions = code.native.functions(&|name| allocation_point(name).is_some());
    let uprobe = |(name, function): (String, Range<u64>)| {
        Some(Uprobe { address: function.start, point: allocation_point(&name)?, name })
    };
    Ok(functions.into_iter().filter_map(uprobe).collect())
}

/// What the probe does, if `name` is one of `erts_alcu_alloc*(type, allocator, size)` and
/// `erts_alcu_realloc*(type, allocator, block, size)`. Arguments are numbered from 0.
fn allocation_point(name: &str) -> Option<Point> {
    const VARIANTS: [&str; 4] = ["", "_ts", "_thr_spec", "_thr_pref"];
    let is_variant_of = |stem| name.strip_prefix(stem).is_some_and(|rest| VARIANTS.contains(&rest));
    let (size, required) = if is_variant_of("erts_alcu_alloc") {
        (2, NO_ARGUMENT)
    } else if is_variant_of("erts_alcu_realloc") || is_variant_of("erts_alcu_realloc_mv") {
        // Given no block, the `_pref` variants only call an allocation function, which has its own probe. So they count
        // only if the block is not null.
        (3, if name.ends_with("_pref") { 2 } else { NO_ARGUMENT })
    } else {
        return None;
    };
    Some(Point { arguments: [size, NO_ARGUMENT], required, ..Point::new(action::EVENT, 0) })
}
