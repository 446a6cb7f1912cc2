//! Each fuzz target on its seeds, which must read rightly, and on the same changes to them in every run.

use beamsight_harness::fuzz::{add_snapshot, add_vm, entry, scene_names};
use beamsight_harness::fuzz::{seeds, snapshots, vms};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// All that one input may allocate, freed or not. It bounds the work too.
const MAX_BYTES: usize = 1 << 30;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: each call is passed on to the system's allocator, and the count allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are those that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had the block from there.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn read(target: &str, input: &[u8]) -> String {
    ALLOCATED.set(0);
    let found = entry(target).unwrap()(input);
    assert!(ALLOCATED.get() <= MAX_BYTES, "{} bytes for {input:?}", ALLOCATED.get());
    found.join("\n")
}

/// xorshift64
fn numbers() -> impl FnMut() -> usize {
    let mut state = 0x9e37_79b9_7f4a_7c15_usize;
    move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    }
}

fn assert_has(found: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(found.contains(part), "no `{part}` in:\n{found}"));
}

/// Returns what each seed reads as, after trying `count` changed copies of each.
fn read_seeds(target: &str, count: usize) -> Vec<String> {
    let (mut next, mut noticed) = (numbers(), 0);
    let sound = seeds(target).unwrap().into_iter().map(|seed| {
        let sound = read(target, &seed);
        for _ in 0..count {
            let mut input = seed.clone();
            for _ in 0..=next() % 4 {
                let (at, run) = (next() % seed.len(), 1 << (next() % 4));
                let byte = [0, 0xff, b'9', next() as u8][next() % 4];
                input[at..].iter_mut().take(run).for_each(|own| *own = byte);
            }
            noticed += usize::from(read(target, &input) != sound);
        }
        sound
    });
    let sound = Vec::from_iter(sound);
    assert!(noticed * 10 > count * sound.len(), "only {noticed} changes were noticed");
    sound
}

/// Returns what all scenes of one VM read as, after disturbing each. Attaching takes longest.
fn play_scenes(target: &str, vm: usize) -> String {
    let node = vms(target).nth(vm).unwrap().unwrap();
    add_vm(node.pid()).unwrap();
    snapshots(target).iter().take(1).for_each(|path| add_snapshot(path).unwrap());
    let (mut next, mut noticed, mut all) = (numbers(), 0, String::new());
    for (scene, name) in (0..).zip(scene_names()) {
        let sound = read(target, &[scene]);
        for _ in 0..if ["attach", "table", "memory"].iter().any(|slow| name.starts_with(slow)) { 2 } else { 6 } {
            let edits = (0..2 << (next() % 4)).flat_map(|_| next().to_le_bytes());
            noticed += usize::from(read(target, &Vec::from_iter([scene].into_iter().chain(edits))) != sound);
        }
        all += &format!("{name}: {sound}\n");
    }
    assert!(noticed >= 5, "only {noticed} changes were noticed");
    all
}

#[test]
#[ignore = "needs root and downloads"]
fn elf() {
    for found in read_seeds("elf", 30) {
        let names = ["leaf unwinds", "grows unwinds", "through_table unwinds", "::add unwinds", "Cart>::total unwinds"];
        assert_has(&found, &[&names[..], &["Erlang VM", "accessors", "1 banners", "probe in realigns"]].concat());
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn cores() {
    let parts =
        ["sh 7 Some(Crash { signal: 11, thread: Some(8), address: Some(16) })", "9000: [Some(abc), None, Some(def)]"];
    assert_has(
        &read_seeds("cores", 300)[0],
        &[&parts[..], &["8 at 9008", "2000: [Some(", "1 segments of code", "is not an"]].concat(),
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn code() {
    let found = read_seeds("code", 200);
    assert_has(&found[0], &["Some(2)", "x86_64 exits at [1015] and loads Some(103b)"]);
    assert_has(&found[1], &["Some(2)\nx86_64", "aarch64 exits at [1014] and loads Some(1020)"]);
}

#[test]
#[ignore = "needs root and downloads"]
fn maps() {
    let found = read_seeds("maps", 100);
    assert_has(&found[0], &["1000 File { path: \"/opt/beam.smp\"", "2000 Anonymous", "3000 Jitdump", "7ffd0000 Vdso"]);
    assert_eq!(found[1..], ["JS:*f a.js:1\ntabbed\n$lists:map/2", "moved"]);
}

#[test]
#[ignore = "needs root and downloads"]
fn tables() {
    assert_has(&read_seeds("tables", 20).join("\n"), &["otp-24-x86_64\n", "ruby-4.0\n", "15.2.7\n", "3.1.2\n"]);
}

#[test]
#[ignore = "needs root and downloads"]
fn captures() {
    let found = read_seeds("captures", 20);
    assert_eq!(found[0], "m:f/1 1\nm:f/1;a\\x{3B}<b>_[k] 2");
    assert_eq!(found[4], "beam.smp (pid 7, node n);m:f/1;a\\x{3B}<b>_[k] 2000\nruby (pid 9, container c);m:f/1 1000");
}

#[test]
#[ignore = "needs root and downloads"]
fn beam() {
    let parts = [
        "attach of OTP 27: OTP 27",
        "table of OTP 27: OTP 27",
        "large;waiting:outer/2",
        "Some(12300) messages",
        "[scheduler]",
        "driver:answer/1 has 2 callers",
        "wide:outer/1",
    ];
    assert_has(&play_scenes("beam", 0), &parts);
}

#[test]
#[ignore = "needs root and downloads"]
fn memory() {
    let parts = [
        "Totals { classes: Ok(",
        "%Shop.Event{body => ",
        "pinning Some(HeldBinaries { references: 20",
        "pinned: 2048000",
    ];
    assert_has(&play_scenes("beam", 1), &parts);
}

#[test]
#[ignore = "needs root and downloads"]
fn ruby() {
    let parts = ["attach of Ruby 4.0: Ruby 4.0", "table of Ruby 4.0: Ruby 4.0", "5 listed", "Parked.sleeping"];
    assert_has(&play_scenes("ruby", 0), &parts);
}
