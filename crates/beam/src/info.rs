//! What the shared code must know about every Erlang VM, before it has attached to one.

use beamsight_profile::Kind;
use beamsight_runtime::RuntimeInfo;
use beamsight_unwinder::WalkKind;

/// The frame of an Erlang function, a BIF or a NIF.
pub(crate) const FUNCTION: Kind = Kind::function("erlang");

pub(crate) static INFO: RuntimeInfo = RuntimeInfo {
    name: "Erlang VM",
    article: "an",
    function_kind: FUNCTION,
    walk: WalkKind::Beam,
    // A VM exports the NIF interface, unless it is linked statically.
    symbols: &[b"\0enif_make_atom\0"],
    program_prefix: "beam.",
    may_be_in_library: false,
    is_multithreaded: true,
    forks_workers: false,
    names_are_constants: true,
    anonymous_call: Some("erlang:apply/2"),
    has_global_lock: false,
    guess_package: crate::packages::guess,
    is_own_perf_map_entry: Some(is_own_perf_map_entry),
};

/// Whether the VM wrote this entry of a perf map or a jitdump, as it does with `+JPperf`, and not another JIT in the
/// same process. The VM's entries are never used, because they keep a purged module's names for its successor.
fn is_own_perf_map_entry(name: &str) -> bool {
    let name = name.trim_end_matches("-CodeInfoPrologue");
    let has_arity = name.rsplit_once('/').is_some_and(|(mfa, arity)| mfa.contains(':') && arity.parse::<u8>().is_ok());
    has_arity
        || name.trim_start_matches('$').starts_with("global::")
        || name.contains("::code") && name.starts_with('$')
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_vms_perf_map_entries_are_told_from_those_of_another_jit() {
        let names = ["$lists:map/2", "lists:map/2-CodeInfoPrologue", "$global::call_nif", "JS:*f a.js:1", "tabbed"];
        assert_eq!(names.map(super::is_own_perf_map_entry), [true, true, true, false, false]);
    }
}
