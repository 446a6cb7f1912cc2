//! Where the probes of a trace go in the Erlang VM's C code.

use crate::error::Result;
use crate::trace::{Code, Probe, Probed};
use beamsight_unwinder::beam::record::flag;
use beamsight_unwinder::probe::{NO_ARGUMENT, Point, action};
use std::ops::Range;

const WORD_BYTES: u64 = 8;

/// `copy_struct_x(term, words, ...)`
const COPY: &str = "copy_struct_x";
/// `copy_shallow_x(block, words, ...)`, by which a term comes out of ETS.
const COPY_BLOCK: &str = "copy_shallow_x";
/// Each with the arguments that are the receiver and the message. The last two send to aliases, up to OTP 27 and from 28.
const SENDS: [(&str, [u64; 2]); 3] =
    [("erts_send_message", [1, 3]), ("erts_proc_sig_send_to_alias", [2, 3]), ("erts_proc_sig_send_altact_msg", [2, 3])];

pub(super) fn probes(probe: &Probe, code: Code) -> Result<Vec<Probed>> {
    let at = |name: &str, function: Range<u64>, point| Probed { address: function.start, name: name.into(), point };
    let point = |action, arguments, scale| Point { arguments, scale, ..Point::new(action, 0) };
    Ok(match probe {
        Probe::Copies => {
            let copy = |name| Ok(at(name, needed(code, name)?, point(action::EVENT, [1, NO_ARGUMENT], WORD_BYTES)));
            [COPY, COPY_BLOCK].into_iter().map(copy).collect::<Result<_>>()?
        }
        Probe::Sends => {
            needed(code, SENDS[0].0)?;
            let sends = SENDS
                .iter()
                .filter_map(|&(name, arguments)| Some(at(name, code.find(name)?, point(action::SEND, arguments, 1))));
            sends.chain([at(COPY, needed(code, COPY)?, point(action::COPY_MESSAGE, [0, 1], WORD_BYTES))]).collect()
        }
        Probe::Collections => {
            // By its exit the process no longer says that it is being collected.
            let exit = Point { flags: flag::COLLECTING.into(), ..Point::new(action::LEAVE, 0) };
            code.around(&[("garbage_collect".into(), collector(code)?)], Point::new(action::ENTER, 0), exit)?
        }
        // `erts_schedule(scheduler, last process, reductions)` returns the next process.
        Probe::Schedules => {
            let function = ("erts_schedule".into(), needed(code, "erts_schedule")?);
            code.around(&[function], point(action::YIELD, [1, NO_ARGUMENT], 1), Point::new(action::RUN, 0))?
        }
        Probe::Allocations => allocators(code)?,
        Probe::Calls(_) | Probe::NativeCalls(_) | Probe::Syscalls(_) => Vec::new(),
    })
}

fn needed(code: Code, name: &str) -> Result<Range<u64>> {
    let why = "a stripped OTP 29 exports no C names, so install its debug symbols or use a build that is not stripped";
    code.find(name).ok_or_else(|| code.missing(format!("its C function {name} has no symbol: {why}")))
}

/// It is static. In a stripped VM it is the one function with no name that all of these call.
fn collector(code: Code) -> Result<Range<u64>> {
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
fn allocators(code: Code) -> Result<Vec<Probed>> {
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
    let probed =
        |(name, function): (String, Range<u64>)| Some(Probed { address: function.start, point: point(&name)?, name });
    Ok(code.native.functions(&|name| point(name).is_some()).into_iter().filter_map(probed).collect())
}
