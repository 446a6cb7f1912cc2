//! Runs the target that `$FUZZ_TARGET` names. `$FUZZ_VMS` has the pids of stopped VMs, and `$FUZZ_SNAPSHOTS`
//! the files of captured memory, each on a line.

#![no_main]

use beamsight_harness::fuzz::{self, Entry};
use std::sync::OnceLock;

static ENTRY: OnceLock<Entry> = OnceLock::new();

fn prepare() -> Entry {
    let variable = |name| std::env::var(name).unwrap_or_default();
    for pid in variable("FUZZ_VMS").lines() {
        fuzz::add_vm(pid.parse().expect("a pid is a number")).expect("the VM can be read");
    }
    for path in variable("FUZZ_SNAPSHOTS").lines() {
        fuzz::add_snapshot(path.as_ref()).expect("the snapshot can be read");
    }
    fuzz::entry(&variable("FUZZ_TARGET")).expect("`cargo xtask fuzz` names a target")
}

libfuzzer_sys::fuzz_target!(init: ENTRY.get_or_init(prepare), |input: &[u8]| {
    ENTRY.get_or_init(prepare)(input);
});
