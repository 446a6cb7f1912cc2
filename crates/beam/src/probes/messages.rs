//! Chooses where the probes of `trace sends` and `trace copies` go. `beamsight_unwinder::messages` says what each probe
//! does.
//!
//! Only functions that OTP 24 to 28 export are named, so that a stripped VM will do.

use super::no_symbol;
use crate::attach::Attached;
use crate::structures::atom_term;
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Result};
use beamsight_runtime::{ProbeTarget, Uprobe};
use beamsight_unwinder::messages::{Site, role};
use beamsight_unwinder::probe::{NO_ARGUMENT, Point, action};
use std::collections::HashMap;
use std::ops::Range;

const WORD_BYTES: u64 = 8;
/// The C function that copies a term from one heap to another.
const COPY: &str = "copy_struct_x";
const TIMER_BIFS: [&str; 4] = ["send_after_3", "send_after_4", "start_timer_3", "start_timer_4"];

/// Before this release a row goes into ETS with one call of [`COPY`].
const FIRST_RELEASE_TO_COPY_BY_ELEMENT: u32 = 26;
const FIRST_RELEASE_WITH_BIN_REFS: u32 = 27;
/// From this release a send to an alias is one kind of "alternate action" message, and its function has another name.
const FIRST_RELEASE_WITH_ALTACT: u32 = 28;
/// The atoms that the VM's C code uses come first, and number about a thousand.
const PREDEFINED_ATOMS: u64 = 4096;

/// The probes of one trace, as they are chosen.
struct Plan<'a> {
    code: ProbeTarget<'a>,
    /// Every C function that has a name. Searching for one takes as long as listing them all, and many are needed.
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

    /// Adds a probe at the entry of a function, and returns the function's addresses.
    fn entry(&mut self, name: &str, point: Point) -> Result<Range<u64>> {
        let function = self.function(name)?;
        self.probes.push(Uprobe { address: function.start, name: name.into(), point });
        Ok(function)
    }

    /// Like [`Self::entry`], with [`action::MESSAGE_START`]. The events of such a probe are right only once the probes
    /// with [`action::MESSAGE_STEP`] are in place.
    fn start(&mut self, name: &str, role: u64) -> Result<Range<u64>> {
        self.entry(name, self.point(action::MESSAGE_START, role))
    }

    /// Adds probes at the entry and at each exit of a function.
    fn around(&mut self, name: &str, entry_role: u64, exit_role: u64) -> Result<()> {
        let entry = self.point(action::MESSAGE_START, entry_role);
        let exit = self.point(action::MESSAGE_STEP, exit_role);
        self.probes.extend(self.code.around(&[(name.into(), self.function(name)?)], entry, exit)?);
        Ok(())
    }

    /// Adds a probe after each call of `callee` in `caller`, or if there is none, in the functions that `caller` calls.
    fn after_calls(&mut self, caller: &str, callee: &str, role: u64) -> Result<()> {
        let code = self.code;
        let function = self.function(caller)?;
        let target = self.function(callee)?.start;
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

    /// Returns the probes, with only one for each address. Functions may share their exits or their callees.
    fn finish(mut self) -> Vec<Uprobe> {
        self.probes.sort_by_key(|uprobe| uprobe.address);
        self.probes.dedup_by_key(|uprobe| uprobe.address);
        self.probes
    }
}

/// The probes of `trace sends`: on each way in which a message or a signal is sent, and on the copy that it takes.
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
    // `erts_send_message` is in the same C file as that function, so a compiler may have inlined its call. A send then
    // takes a third probe.
    if !code.callees(&plan.function("erts_send_message")?).contains(&queue.start) {
        plan.start("erts_send_message", role::SEND)?;
        plan.after_calls("erts_send_message", COPY, role::COPIED)?;
    }

    let to_alias = if release >= FIRST_RELEASE_WITH_ALTACT {
        "erts_proc_sig_send_altact_msg"
    } else {
        "erts_proc_sig_send_to_alias"
    };
    plan.start(to_alias, role::SEND_TO_ALIAS)?;

    plan.start("erts_proc_sig_send_exit", role::EXIT)?;
    plan.start("erts_proc_sig_send_link_exit", role::LINK_EXIT)?;
    let monitor_down = if release == 24 { role::MONITOR_DOWN_OTP_24 } else { role::MONITOR_DOWN };
    plan.start("erts_proc_sig_send_monitor_down", monitor_down)?;
    // All three of these leave the copy to the static `send_gen_exit_signal`.
    plan.after_calls("erts_proc_sig_send_exit", COPY, role::COPIED)?;

    for name in TIMER_BIFS {
        plan.around(name, role::START_TIMER, role::TIMER_STARTED)?;
    }
    Ok(plan.finish())
}

/// The probes of `trace copies`: on each way in which the VM copies a term, including into and out of ETS.
pub(super) fn copies(vm: &Attached, code: ProbeTarget) -> Result<Vec<Uprobe>> {
    let mut plan = Plan::new(code, Site::NONE);
    plan.entry(COPY, plan.point(action::MESSAGE_STEP, role::COPY_TERM))?;
    // The first of these takes a row out of ETS, and the second makes a persistent term. Each is given the size in
    // words as its second argument.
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

/// The atom `clock_service`, which the VM gives as the sender of a timer's message.
fn clock_service(vm: &Attached, code: ProbeTarget) -> Result<u64> {
    let memory = &CachedMemory::small(code.target);
    let is_wanted = |&term: &u64| vm.validated.atoms.text(memory, term).is_some_and(|text| text == "clock_service");
    (0..PREDEFINED_ATOMS).map(atom_term).find(is_wanted).ok_or_else(|| code.missing("its atom table cannot be read"))
}
