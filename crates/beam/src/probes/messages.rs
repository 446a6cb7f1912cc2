//! Where the probes of `trace sends` and `trace copies` go. `beamsight_unwinder::messages` says what each does.
//!
//! Only functions that OTP 24 to 28 export are named, so that a stripped VM will do.

use super::no_symbol;
use crate::attach::Attached;
use crate::structures::atom_term;
use beamsight_offsets::Field;
use beamsight_process::CachedMemory;
use beamsight_process::Result;
use beamsight_runtime::{ProbeTarget, Uprobe};
use beamsight_unwinder::messages::{Site, role};
use beamsight_unwinder::probe::{NO_ARGUMENT, Point, action};
use std::collections::HashMap;
use std::ops::Range;

const WORD_BYTES: u64 = 8;
const COPY: &str = "copy_struct_x";
const TIMER_BIFS: [&str; 4] = ["send_after_3", "send_after_4", "start_timer_3", "start_timer_4"];

/// Before it a row goes into ETS with one call of [`COPY`].
const FIRST_RELEASE_TO_COPY_BY_ELEMENT: u32 = 26;
const FIRST_RELEASE_WITH_BIN_REFS: u32 = 27;
/// The atoms that the VM's C code uses come first, and number about a thousand.
const PREDEFINED_ATOMS: u64 = 4096;

/// The probes of one trace, as they are chosen.
struct Plan<'a> {
    code: ProbeTarget<'a>,
    /// All that have a name. A search takes as long as listing them, and there are many to find.
    functions: HashMap<String, Range<u64>>,
    /// What all the probes have in common.
    site: Site,
    probes: Vec<Uprobe>,
}

impl<'a> Plan<'a> {
    fn new(code: ProbeTarget<'a>, site: Site) -> Self {
        Self { code, functions: code.native.functions(&|_| true).into_iter().collect(), site, probes: Vec::new() }
    }

    fn function(&self, name: &str) -> Result<Range<u64>> {
        self.functions.get(name).cloned().ok_or_else(|| no_symbol(self.code, name))
    }

    fn point(&self, action: u64, role: u64) -> Point {
        Point { site: Site { role, ..self.site }, ..Point::new(action, 0) }
    }

    /// A probe at the entry of a function, which is returned.
    fn entry(&mut self, name: &str, point: Point) -> Result<Range<u64>> {
        let function = self.function(name)?;
        self.probes.push(Uprobe { address: function.start, name: name.into(), point });
        Ok(function)
    }

    /// The same, for a probe whose events are right only if those of [`action::MESSAGE_STEP`] are in place.
    fn start(&mut self, name: &str, role: u64) -> Result<Range<u64>> {
        self.entry(name, self.point(action::MESSAGE_START, role))
    }

    fn around(&mut self, name: &str, entry_role: u64, exit_role: u64) -> Result<()> {
        let (entry, exit) =
            (self.point(action::MESSAGE_START, entry_role), self.point(action::MESSAGE_STEP, exit_role));
        self.probes.extend(self.code.around(&[(name.into(), self.function(name)?)], entry, exit)?);
        Ok(())
    }

    /// A probe after each call of `callee` that `caller` makes, by itself or in a function that it calls.
    fn after_calls(&mut self, caller: &str, callee: &str, role: u64) -> Result<()> {
        let (code, function, target) = (self.code, self.function(caller)?, self.function(callee)?.start);
        let mut addresses = code.return_addresses(&function, target);
        if addresses.is_empty() {
            let inner = code.callees(&function).into_iter().filter_map(|start| code.native.function(start));
            addresses = inner.flat_map(|inner| code.return_addresses(&inner, target)).collect();
        }
        if addresses.is_empty() {
            return Err(
                code.missing(format!("its C function {caller} does not call {callee}, as it does in known builds"))
            );
        }
        let point = self.point(action::MESSAGE_STEP, role);
        self.probes.extend(addresses.into_iter().map(|address| Uprobe { address, name: caller.into(), point }));
        Ok(())
    }

    /// An address takes one probe, and functions may share their exits or their callees.
    fn finish(mut self) -> Vec<Uprobe> {
        self.probes.sort_by_key(|uprobe| uprobe.address);
        self.probes.dedup_by_key(|uprobe| uprobe.address);
        self.probes
    }
}

pub(super) fn sends(vm: &Attached, code: ProbeTarget) -> Result<Vec<Uprobe>> {
    let release = vm.banner.release;
    let has_bin_refs = (release >= FIRST_RELEASE_WITH_BIN_REFS).into();
    let node_bytes = vm.validated.layout.get(Field::LinkSize);
    let node_bytes =
        node_bytes.ok_or_else(|| code.missing("the layout of its links and monitors is not known"))?.into();
    let site = Site { clock_service: clock_service(vm, code)?, has_bin_refs, node_bytes, ..Site::NONE };
    let mut plan = Plan::new(code, site);
    plan.entry(COPY, plan.point(action::MESSAGE_STEP, role::COPY_MESSAGE))?;

    plan.start("erts_queue_message", role::QUEUE_FROM_VM)?;
    let queue = plan.start("erts_queue_proc_message", role::QUEUE_FROM_PROCESS)?;
    // The two are in one C file, so a compiler may have inlined the call. A send then takes a third probe.
    if !code.callees(&plan.function("erts_send_message")?).contains(&queue.start) {
        plan.start("erts_send_message", role::SEND)?;
        plan.after_calls("erts_send_message", COPY, role::COPIED)?;
    }

    let to_alias = if release >= 28 { "erts_proc_sig_send_altact_msg" } else { "erts_proc_sig_send_to_alias" };
    plan.start(to_alias, role::SEND_TO_ALIAS)?;

    plan.start("erts_proc_sig_send_exit", role::EXIT)?;
    plan.start("erts_proc_sig_send_link_exit", role::LINK_EXIT)?;
    let monitor_down = if release == 24 { role::MONITOR_DOWN_OTP_24 } else { role::MONITOR_DOWN };
    plan.start("erts_proc_sig_send_monitor_down", monitor_down)?;
    // All three leave the copy to the static `send_gen_exit_signal`.
    plan.after_calls("erts_proc_sig_send_exit", COPY, role::COPIED)?;

    TIMER_BIFS.into_iter().try_for_each(|name| plan.around(name, role::START_TIMER, role::TIMER_STARTED))?;
    Ok(plan.finish())
}

pub(super) fn copies(vm: &Attached, code: ProbeTarget) -> Result<Vec<Uprobe>> {
    let mut plan = Plan::new(code, Site::NONE);
    plan.entry(COPY, plan.point(action::MESSAGE_STEP, role::COPY_TERM))?;
    // Each is told the words as its second argument. One takes a row out of ETS, and one makes a persistent term.
    for name in ["copy_shallow_x", "copy_shared_perform_x"] {
        plan.entry(name, Point { arguments: [1, NO_ARGUMENT], scale: WORD_BYTES, ..Point::new(action::EVENT, 0) })?;
    }

    if vm.banner.release >= FIRST_RELEASE_TO_COPY_BY_ELEMENT {
        plan.around("db_store_term", role::STORE_ROW, role::ROW_STORED)?;
        plan.around("db_finalize_resize", role::RESIZE_ROW, role::ROW_RESIZED)?;
    } else {
        plan.start("db_finalize_resize", role::RESIZE_ROW_IN_ONE_COPY)?;
    }
    plan.around("db_store_term_comp", role::STORE_COMPRESSED_ROW, role::ROW_STORED)?;
    plan.start("db_copy_from_comp", role::DECODE_ROW)?;
    plan.after_calls("db_copy_element_from_ets", "erts_decode_ext_size_ets", role::ELEMENT_SIZED)?;
    Ok(plan.finish())
}

fn clock_service(vm: &Attached, code: ProbeTarget) -> Result<u64> {
    let memory = &CachedMemory::small(code.target);
    let is_it = |&term: &u64| vm.validated.atoms.text(memory, term).is_some_and(|text| text == "clock_service");
    (0..PREDEFINED_ATOMS).map(atom_term).find(is_it).ok_or_else(|| code.missing("its atom table cannot be read"))
}
