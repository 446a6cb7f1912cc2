//! Where the probes of a trace go in the Erlang VM's C code.

mod messages;

use super::attach::Attached;
use beamsight_process::Result;
use beamsight_runtime::{Probe, ProbeTarget, Uprobe};
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::probe::{NO_ARGUMENT, Point, action};
use std::ops::Range;

const SCHEDULE: &str = "erts_schedule";

pub(super) fn probes(probe: &Probe, vm: &Attached, code: ProbeTarget) -> Result<Vec<Uprobe>> {
    let point = |action, arguments, scale| Point { arguments, scale, ..Point::new(action, 0) };
    Ok(match probe {
        Probe::Copies => messages::copies(vm, code)?,
        Probe::Sends => messages::sends(vm, code)?,
        Probe::Collections => {
            // By its exit the process no longer says that it is being collected.
            let exit = Point { flags: flag::COLLECTING.into(), ..Point::new(action::LEAVE, 0) };
            code.around(&[("garbage_collect".into(), collector(code)?)], Point::new(action::ENTER, 0), exit)?
        }
        // `erts_schedule(scheduler, last process, reductions)` returns the next process.
        Probe::Schedules => {
            let schedule = needed(code, SCHEDULE)?;
            let (entry, exit) = (point(action::YIELD, [1, NO_ARGUMENT], 1), Point::new(action::RUN, 0));
            let mut all = code.around(&[(SCHEDULE.into(), schedule.clone())], entry, exit)?;
            // It also does some work for a process itself, and may then go on to the next without returning.
            let signals = needed(code, "erts_proc_sig_handle_incoming")?;
            for work in [signals].into_iter().chain(code.find("execute_sys_tasks")) {
                for (call, after) in code.calls_of(&schedule, work.start) {
                    let at =
                        |(address, action)| Uprobe { address, name: SCHEDULE.into(), point: Point::new(action, 0) };
                    all.extend([(call, action::RUN), (after, action::END_RUN)].map(at));
                }
            }
            all
        }
        Probe::Allocations => allocators(code)?,
        Probe::Calls(_) | Probe::NativeCalls(_) | Probe::Syscalls(_) => Vec::new(),
    })
}

fn needed(code: ProbeTarget, name: &str) -> Result<Range<u64>> {
    code.find(name).ok_or_else(|| no_symbol(code, name))
}

fn no_symbol(code: ProbeTarget, name: &str) -> beamsight_process::Error {
    let why = "a stripped OTP 29 exports no C names, so install its debug symbols or use a build that is not stripped";
    code.missing(format!("its C function {name} has no symbol: {why}"))
}

/// It is static. In a stripped VM it is the one function with no name that all of these call.
fn collector(code: ProbeTarget) -> Result<Range<u64>> {
    if let Some(function) = code.find("garbage_collect") {
        return Ok(function);
    }
    let mut common = code.callees(&needed(code, "erts_garbage_collect_nobump")?);
    for caller in ["erts_garbage_collect", "erts_gc_after_bif_call_lhf"] {
        let callees = code.callees(&needed(code, caller)?);
        common.retain(|callee| callees.contains(callee) && code.native.symbol(*callee).is_none());
    }
    let only = common.first().filter(|_| common.len() == 1).and_then(|&start| code.native.function(start));
    only.ok_or_else(|| {
        code.missing("its C function garbage_collect has no symbol, and its callers do not show where it is")
    })
}

/// `erts_alcu_alloc*(type, allocator, size)` and `erts_alcu_realloc*(type, allocator, block, size)`.
fn allocators(code: ProbeTarget) -> Result<Vec<Uprobe>> {
    const KINDS: [&str; 4] = ["", "_ts", "_thr_spec", "_thr_pref"];
    needed(code, "erts_alcu_alloc_thr_pref")?;
    let point = |name: &str| {
        let is = |start| name.strip_prefix(start).is_some_and(|rest| KINDS.contains(&rest));
        let size = if is("erts_alcu_alloc") {
            2
        } else {
            (is("erts_alcu_realloc") || is("erts_alcu_realloc_mv")).then_some(3)?
        };
        // With no block, these only call the first.
        let required = if size == 3 && name.ends_with("_pref") { 2 } else { NO_ARGUMENT };
        Some(Point { arguments: [size, NO_ARGUMENT], required, ..Point::new(action::EVENT, 0) })
    };
    let uprobe =
        |(name, function): (String, Range<u64>)| Some(Uprobe { address: function.start, point: point(&name)?, name });
    Ok(code.native.functions(&|name| point(name).is_some()).into_iter().filter_map(uprobe).collect())
}
