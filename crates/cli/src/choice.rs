//! Chooses a VM that the user has not given the pid of: by its node name, or because it is the only one.

use crate::console::{Outcome, say};
use crate::ps;
use beamsight_engine::listing::{ListedVm, running_vms};
use beamsight_engine::registry::Registry;
use beamsight_profile::printable;

/// Returns the VM's pid. Unless exactly one fits, this lists the VMs and fails.
pub(crate) fn choose(node: Option<&str>, registry: &Registry) -> Outcome<u32> {
    let vms = running_vms(registry);
    let fitting = node.map_or_else(|| Vec::from_iter(&vms), |typed| named(&vms, typed));
    let error = match (&fitting[..], node.map(printable)) {
        ([only], _) => return Ok(only.pid),
        _ if vms.is_empty() => return Err(ps::none_found(registry).into()),
        (_, None) => format!("{} VMs are running: choose one with --node or --pid", vms.len()),
        ([], Some(typed)) if vms.iter().any(|vm| vm.refusal.is_some()) => {
            format!("no VM that can be read has the node name `{typed}`")
        }
        ([], Some(typed)) => format!("no VM has the node name `{typed}`"),
        (several, Some(typed)) => {
            format!("{} VMs have the node name `{typed}`: give it with its host, or use --pid", several.len())
        }
    };
    ps::table(&vms).iter().for_each(say);
    Err(error.into())
}

/// The VMs whose node is `typed`, with or without its host, and with or without an atom's quotes.
fn named<'a>(vms: &'a [ListedVm], typed: &str) -> Vec<&'a ListedVm> {
    let typed = typed.trim().trim_start_matches(':').trim_matches(['\'', '"']);
    let fits = |node: &str| node == typed || node.split('@').next() == Some(typed);
    vms.iter().filter(|vm| vm.node.as_deref().is_some_and(fits)).collect()
}
