//! Each rule on facts that are made up: once on what it is to find, and once on the nearest thing that is healthy.

use crate::facts::*;
use crate::{Case, findings};
use beamsight_profile::{Kind as FrameKind, Measure, Profile};

const MIB: i64 = 1 << 20;

/// The values of 32 sweeps in ten seconds.
fn series(value: impl Fn(i64) -> i64) -> Series {
    (0..32).map(|sweep| (sweep as f64 / 3.1, value(sweep))).collect()
}

fn who(name: &str) -> Who {
    Who { pid: Some(format!("<0.{}.0>", name.len())), name: name.into(), function: None }
}

/// The kind, the severity and the subject of each finding.
fn found_with(facts: Facts, profiles: &[Profile]) -> String {
    let facts = Facts { seconds: 10.0, ..facts };
    let all = findings(&Case::new(&facts, profiles));
    Vec::from_iter(all.iter().map(|it| format!("{} {} {}", it.kind.name(), it.severity.name(), it.subject))).join("; ")
}

fn found(facts: Facts) -> String {
    found_with(facts, &[])
}

fn holding(holder: Holder) -> Facts {
    let processes = vec![Holder { who: who("cart"), ..holder }];
    Facts { memory: Some(Memory { processes, ..Memory::default() }), ..Facts::default() }
}

fn sweeps(calls: impl Fn(u64) -> Calls) -> Facts {
    Facts { calls: (0..10).map(calls).collect(), ..Facts::default() }
}

fn seen(name: &str, callers: u64, callee: Option<&str>) -> Seen {
    Seen {
        who: who(name),
        callers,
        waiters: callers,
        callee: callee.map(who),
        functions: vec!["recv/3".into()],
        ..Seen::default()
    }
}

/// A hundred samples of the process `cart`, of which `count` have `marker` on top.
fn profile(measure: Measure, kind: FrameKind, marker: &str, count: usize) -> Profile {
    let mut profile = Profile::default();
    profile.heading.measure = measure;
    let stack = [profile.frames.named(FrameKind::function("lua"), "f/0"), profile.frames.named(kind, marker)];
    (0..100).for_each(|index| profile.add_named(&stack[..if index < count { 2 } else { 1 }], Some("cart")));
    profile
}

#[test]
fn a_holder_that_grows_is_told_by_what_grows_in_it() {
    let (steady, flat) = (|| series(|sweep| sweep * MIB), || series(|_| 0));
    assert_eq!(
        found(holding(Holder { bytes: steady(), binaries: flat(), ..Holder::default() })),
        "heap-growth warning cart"
    );
    assert_eq!(
        found(holding(Holder { bytes: steady(), binaries: steady(), ..Holder::default() })),
        "binary-growth warning cart"
    );
    let counted = || series(|sweep| 100 * sweep + 2);
    assert_eq!(
        found(holding(Holder { bytes: steady(), queue: counted(), ..Holder::default() })),
        "mailbox warning cart"
    );
    assert_eq!(
        found(holding(Holder { bytes: steady(), members: counted(), ..Holder::default() })),
        "process-growth warning cart"
    );
    assert_eq!(found(holding(Holder { bytes: series(|sweep| sweep % 7 * MIB), ..Holder::default() })), "");
}

#[test]
fn a_table_that_levels_off_is_only_a_note() {
    let table = |bytes| {
        let tables = vec![Table { name: "cache".into(), owner: Some(who("cart")), bytes, ..Table::default() }];
        found(Facts { memory: Some(Memory { tables, ..Memory::default() }), ..Facts::default() })
    };
    assert_eq!(table(series(|sweep| sweep * MIB)), "ets-growth warning cache");
    assert_eq!(table(series(|sweep| sweep.min(25) * MIB)), "ets-growth note cache");
}

#[test]
fn a_long_mailbox_is_a_warning_unless_it_drains() {
    let queue = |queue| found(holding(Holder { queue, ..Holder::default() }));
    assert_eq!(queue(series(|_| 50_000)), "mailbox warning cart");
    assert_eq!(queue(series(|sweep| 50_000 - 1000 * sweep)), "mailbox note cart");
    assert_eq!(queue(series(|sweep| sweep % 5 * 4000)), "");
}

#[test]
fn atoms_that_are_alike_are_a_leak_and_come_before_their_limit() {
    let atoms = |start: i64, pattern: Option<&str>| {
        let counters =
            vec![Counter { name: "atoms".into(), count: series(|sweep| start + 30 * sweep), limit: 1 << 20 }];
        found(Facts {
            counters,
            memory: Some(Memory { atom_pattern: pattern.map(String::from), ..Memory::default() }),
            ..Facts::default()
        })
    };
    assert_eq!(atoms(0, Some("id_*")), "atom-growth warning id_*");
    assert_eq!(atoms(0, None), "atom-growth note atoms");
    assert_eq!(atoms(1_000_000, Some("id_*")), "atom-growth critical id_*; limit critical atoms");
}

#[test]
fn a_bottleneck_is_the_end_of_its_chain_and_a_burst_or_a_pool_of_idle_workers_is_none() {
    let with = |seen: &dyn Fn(u64) -> Vec<Seen>| found(sweeps(|sweep| Calls { seen: seen(sweep), ..Calls::default() }));
    assert_eq!(with(&|_| vec![seen("cart", 299, Some("db")), seen("db", 1, None)]), "bottleneck warning db");
    assert_eq!(with(&|sweep| vec![seen("cart", sweep % 2 * 299, None)]), "");
    assert_eq!(with(&|_| vec![seen("task", 1, None); 50]), "");
    assert_eq!(with(&|_| vec![Seen { is_at_rest: true, ..seen("jobs", 50, None) }]), "bottleneck note jobs");
}

#[test]
fn those_that_queue_at_a_deadlock_are_no_bottleneck() {
    let members = vec![seen("a", 30, Some("bb")), seen("bb", 1, Some("a"))];
    let ring = Deadlock { members: members.clone(), size: 2, behind: 29 };
    assert_eq!(
        found(sweeps(|_| Calls { seen: members.clone(), deadlocks: vec![ring.clone()], ..Calls::default() })),
        "deadlock critical a, bb"
    );
}

#[test]
fn a_run_queue_follows_from_what_keeps_the_schedulers_from_it() {
    let queue = |runnable, total, throttled_periods| {
        let holds = vec![Holds { who: who("hash"), total, ..Holds::default() }];
        found(Facts {
            schedulers: Some(Schedulers { used: 2, busy: 2.0, holds }),
            cpu: Some(Cpu {
                quota: Some(Quota { throttled_periods, throttled: throttled_periods, ..Quota::default() }),
                ..Cpu::default()
            }),
            ..sweeps(|_| Calls { runnable, runnable_name: Some("job".into()), ..Calls::default() })
        })
    };
    assert_eq!([queue(5, 0.1, 0.01), queue(50, 0.0, 0.0)], ["", "run-queue warning job"]);
    assert_eq!(queue(50, 5.0, 0.0), "long-schedule warning hash; run-queue warning job");
    assert_eq!(queue(50, 0.0, 0.9), "cpu-throttled warning CPU quota; run-queue warning job");
}

#[test]
fn samples_tell_of_collections_spinning_and_the_global_lock() {
    let facts = |has_global_lock| Facts { has_global_lock, ..Facts::default() };
    let collecting =
        |count, is_global| found_with(facts(is_global), &[profile(Measure::Cpu, FrameKind::Collection, "[gc]", count)]);
    assert_eq!([collecting(40, false), collecting(10, true)], ["", ""]);
    assert_eq!([collecting(80, false), collecting(40, true)], ["gc-pressure warning cart"; 2]);
    let marked =
        |measure, marker, count| found_with(facts(true), &[profile(measure, FrameKind::Marker, marker, count)]);
    assert_eq!(
        [marked(Measure::Cpu, "[busy-wait]", 80), marked(Measure::Cpu, "[busy-wait]", 30)],
        ["busy-wait note schedulers", ""]
    );
    assert_eq!(
        [marked(Measure::Wall, "[gvl]", 100), marked(Measure::Wall, "[gvl]", 20)],
        ["bottleneck warning GVL", ""]
    );
}

#[test]
fn only_memory_that_stays_unused_is_fragmentation() {
    let unused = |unused| {
        let memory = Memory {
            parts: vec![("unused".into(), unused)],
            most_unused: Some(("binary_alloc".into(), 1)),
            ..Memory::default()
        };
        found(Facts { memory: Some(memory), resident: series(|_| 400 * MIB), ..Facts::default() })
    };
    assert_eq!(
        [unused(series(|_| 300 * MIB)), unused(series(|sweep| sweep % 4 * 100 * MIB))],
        ["fragmentation warning binary_alloc", ""]
    );
}

#[test]
fn a_kill_for_lack_of_memory_names_what_grew_however_suddenly() {
    let ended = |oom_kill| Facts {
        ending: Some(Ending { signal: Some("SIGKILL".into()), oom_kill: Some(oom_kill), ..Ending::default() }),
        resident: series(|_| 300 * MIB),
        ..holding(Holder { bytes: series(|sweep| (sweep - 29).max(0) * 100 * MIB), ..Holder::default() })
    };
    assert_eq!(
        [found(ended(true)), found(ended(false))],
        ["exit critical cart; heap-growth critical cart", "exit critical the VM"]
    );
}

fn killed(facts: Facts) -> Facts {
    let ending = Ending { signal: Some("SIGKILL".into()), oom_kill: Some(true), ..Ending::default() };
    Facts { ending: Some(ending), resident: series(|_| 2000 * MIB), ..facts }
}

#[test]
fn a_kill_after_a_slow_leak_names_it_only_if_it_holds_much() {
    let leak = |start: i64| {
        found(killed(holding(Holder { bytes: series(|sweep| start * MIB + 30_000 * sweep), ..Holder::default() })))
    };
    assert_eq!(
        [leak(1500), leak(10)],
        ["exit critical cart; heap-growth critical cart", "exit critical the VM; heap-growth note cart"]
    );
}

#[test]
fn a_few_messages_or_siblings_do_not_explain_a_sudden_gain() {
    let late = |step: i64| series(move |sweep| 1 + (sweep - 29).max(0) * step);
    let queued =
        |share| Holder { bytes: late(500 * MIB), queue: late(8), queued_share: Some(share), ..Holder::default() };
    assert_eq!(found(killed(holding(queued(0.9)))), "exit critical cart; mailbox critical cart");
    for holder in [queued(0.001), Holder { bytes: late(500 * MIB), members: late(1), ..Holder::default() }] {
        assert_eq!(found(killed(holding(holder))), "exit critical cart; heap-growth critical cart");
    }
}

#[test]
fn mailboxes_that_grow_together_are_one_finding_and_one_that_levels_off_is_a_note() {
    let (bytes, queue) = (series(|sweep| sweep * MIB), series(|sweep| 5000 * sweep));
    assert_eq!(
        found(holding(Holder { bytes, queue, members: series(|_| 5000), ..Holder::default() })),
        "mailbox warning cart"
    );
    assert_eq!(
        found(holding(Holder { queue: series(|sweep| 16 * sweep.min(25)), ..Holder::default() })),
        "mailbox note cart"
    );
}

#[test]
fn a_full_machine_is_not_a_small_vms_trouble_and_a_small_leak_is_not_the_cause_of_a_limit() {
    let full = |is_of_cgroup| Facts {
        memory_limit: Some(MemoryLimit { limit: 4000 << 20, used: 3700 << 20, is_of_cgroup }),
        resident: series(|_| 100 * MIB),
        ..holding(Holder { bytes: series(|sweep| 30_000 * sweep.min(25)), ..Holder::default() })
    };
    assert_eq!(found(full(false)), "heap-growth note cart");
    let facts = full(true);
    let limit = findings(&Case::new(&facts, &[])).into_iter().find(|it| it.subject == "memory").unwrap();
    assert!(!limit.evidence.concat().contains("follows from"), "{limit:?}");
}

#[test]
fn a_heap_that_swings_hides_no_leak_in_a_nif() {
    let mut facts = holding(Holder { bytes: series(|sweep| sweep % 8 * 20 * MIB), ..Holder::default() });
    facts.memory.as_mut().unwrap().parts.push(("malloc".into(), series(|sweep| sweep * MIB)));
    assert_eq!(found(facts), "memory-growth warning malloc");
}

#[test]
fn a_large_machine_may_have_some_long_turns_and_suspended_processes_are_no_run_queue() {
    let holds = vec![Holds { who: who("hash"), total: 1.0, longest: 0.025, ..Holds::default() }];
    let schedulers = Some(Schedulers { used: 64, busy: 3.0, holds });
    assert_eq!(
        found(Facts { schedulers, ..sweeps(|_| Calls { runnable: 2000, ..Calls::default() }) }),
        "long-schedule note hash"
    );
}

#[test]
fn a_large_heap_that_only_fills_is_a_note() {
    let heap = |resident: i64| {
        let holder =
            Holder { bytes: series(|_| 500 * MIB), surviving: series(|sweep| sweep * MIB), ..Holder::default() };
        found(Facts { resident: series(|_| resident * MIB), ..holding(holder) })
    };
    assert_eq!([heap(1000), heap(9000)], ["heap-growth note cart", ""]);
}

#[test]
fn a_heap_that_grows_by_garbage_alone_is_a_note() {
    let heap = |gain: i64| {
        let live = vec![(8.0, 20 * MIB), (10.0, (20 + gain) * MIB)];
        found(holding(Holder { bytes: series(|sweep| sweep * MIB), live, ..Holder::default() }))
    };
    assert_eq!([heap(0), heap(5)], ["heap-growth note cart", "heap-growth warning cart"]);
}
