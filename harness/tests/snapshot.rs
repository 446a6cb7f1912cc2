//! `dump` on a copy of a VM's memory, after the VM has gone.

use beamsight_engine::dump::{self, Dump};
use beamsight_harness::fuzz::vms;
use beamsight_process::{LiveProcess, Snapshot};

fn rows(dump: &Dump) -> Vec<String> {
    let row = |row: &dump::Row| {
        let stack = Vec::from_iter(dump.rows.stack(row).iter().map(|&frame| dump.frames.get(frame).label(true)));
        let (state, callee) = (dump.rows.state(row), dump.rows.callee(row));
        format!("{:?} {state} {:?} {callee:?} {}", dump.process(row), row.sizes(), stack.join(";"))
    };
    dump.rows.iter().map(row).collect()
}

#[test]
#[ignore = "needs root and downloads"]
fn a_snapshot_gives_the_dump_that_its_stopped_vm_gave() {
    for (runtime, frame) in [("beam", "waiting:outer/2 (waiting.erl:"), ("ruby", "Parked.sleeping (")] {
        let node = vms(runtime).next().unwrap().unwrap();
        let pid = node.pid();
        let of_live = rows(&dump::of_process(pid, &beamsight::runtimes(), None).unwrap());
        let snapshot = Snapshot::of(&LiveProcess::open(pid).unwrap()).unwrap();
        drop(node);
        assert!(LiveProcess::open(pid).is_err());

        let of_snapshot = rows(&dump::of_snapshot(snapshot, &beamsight::runtimes(), None).unwrap());
        assert!(of_snapshot.iter().any(|row| row.contains(frame)), "{of_snapshot:#?}");
        assert_eq!(of_snapshot, of_live);
    }
}
