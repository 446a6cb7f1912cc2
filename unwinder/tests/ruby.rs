//! Ruby's walk, over synthetic memory.

use beamsight_unwinder::beam::Ranges;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::record::{Header, URGENT};
use beamsight_unwinder::ruby::{Code, Config, Frame, LEAF_FRAMES, Locks, ROOT_FRAMES, flag};
use beamsight_unwinder::{
    Fault, Fingerprints, MAX_PROGRAMS, Memory, Span, Stop, VmConfig, Walk, WalkConfig, WalkKind, Workspace,
};
use proptest::prelude::*;
use std::cell::Cell;

const THREAD_POINTER: u64 = 0x1100;
const CONTEXT: u64 = 0x1200;
const THREAD: u64 = 0x1300;
const COLLECTOR: u64 = 0x1400;
const TEXT: u64 = 0x1500;
/// Three entries of a line, a node and events.
const LINES: u64 = 0x1600;
const RACTOR: u64 = 0x1700;
/// The count of Ractors, and the one that holds the VM's lock.
const VM: u64 = 0x1800;
/// Each method's entry, definition, iseq and body, 64 bytes apart, and then a block's iseq and body.
const METHODS: u64 = 0x2000;
const METHOD_COUNT: u64 = 50;
const ESCAPED: u64 = 0x9000;
const STACK: Span = Span { start: 0x1_0000, end: 0x8_0000 };
const INTERPRETER: u64 = 0x10_0000;
const FRAME_BYTES: u64 = 56;

const OLD: u64 = 0x20;
const METHOD_FLAGS: u64 = 0x1111_0003;
const BLOCK_FLAGS: u64 = 0x2222_0001;
const C_BLOCK_FLAGS: u64 = 0x6666_0081;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Method,
    /// Of the last method, and within the last block of that.
    Block,
    CBlock,
}

struct Machine {
    words: Vec<u64>,
    reads: Cell<usize>,
}

impl Memory for Machine {
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        self.reads.set(self.reads.get() + 1);
        let from = self.words.get((address / 8) as usize..).filter(|_| address >= 0x1000);
        into.copy_from_slice(from.and_then(|words| words.get(..into.len())).ok_or(Fault)?);
        Ok(())
    }

    fn table_chunk(&self, _: u32) -> Option<&TableChunk> {
        None
    }

    fn thread_pointer(&self) -> Result<u64, Fault> {
        Ok(THREAD_POINTER)
    }
}

fn entry(index: u64) -> u64 {
    METHODS + index % METHOD_COUNT * 0x200
}

impl Machine {
    /// Returns it, and each shown frame's iseq and method from the leaf. `kinds` are from the root.
    fn new(kinds: &[Kind]) -> (Self, Vec<(u64, u64)>) {
        let mut machine = Self { words: vec![0; STACK.end as usize / 8], reads: Cell::new(0) };
        machine.write(THREAD_POINTER - 8, &[CONTEXT]);
        machine.write(TEXT, &[5, 0, 8, u64::from_le_bytes(*b"block in")]);
        for at in (0..METHOD_COUNT).map(entry) {
            machine.write(at, &[0x601a, 0, at + 0x40, 0, 0x40]);
            machine.write(at + 0x40, &[at + 0x80, at, at]);
            for (iseq, kind) in [(at + 0x80, 1), (at + 0x100, 2)] {
                machine.write(iseq, &[0x701a, 0, iseq + 0x40]);
                machine.write(iseq + 0x40, &[kind, iseq, TEXT, TEXT, LINES, 3]);
            }
        }
        let (mut frame, mut environment, mut outer, mut method) = (STACK.end - FRAME_BYTES, STACK.start, 0, 0);
        let mut shown = Vec::new();
        for (index, kind) in (0..).zip([Kind::Method].iter().chain(kinds)) {
            (frame, environment) = (frame - FRAME_BYTES, environment + 40);
            let (iseq, words) = match kind {
                Kind::Method => {
                    method = entry(index);
                    (method + 0x80, [method, 0, METHOD_FLAGS])
                }
                Kind::Block => (method + 0x100, [0, outer | 1, BLOCK_FLAGS]),
                Kind::CBlock => (1, [0, 0, C_BLOCK_FLAGS]),
            };
            machine.write(frame, &[index, 0, iseq, 0, environment]);
            machine.write(environment - 16, &words);
            if !matches!(kind, Kind::CBlock) {
                shown.insert(0, (iseq, method));
                outer = environment;
            }
        }
        machine.write(CONTEXT, &[STACK.start, (STACK.end - STACK.start) / 8, frame, THREAD]);
        (machine, shown)
    }

    fn write(&mut self, address: u64, words: &[u64]) {
        self.words[address as usize / 8..][..words.len()].copy_from_slice(words);
    }

    /// Where the frame at this depth has its environment's address.
    fn environment_field(&self, depth: u64) -> u64 {
        self.words[CONTEXT as usize / 8 + 2] + depth * FRAME_BYTES + 32
    }
}

struct Kernel(Box<WalkConfig>, Box<Ranges>, Box<Fingerprints>);

impl Kernel {
    fn new() -> Self {
        let code = Code {
            old_flags: OLD,
            definition_name: 8,
            iseq_body: 16,
            body_code: 8,
            body_path: 16,
            body_label: 24,
            body_lines: 32,
            body_line_count: 40,
            body_parent: 48,
            line_entry_size: 12,
            entry_definition: 16,
            entry_owner: 32,
            definition_serial: 16,
            string_length: 16,
            string_pointer: 24,
            string_embedded: 24,
            ..Code::default()
        };
        let ruby = Config {
            context_slot: 8u64.wrapping_neg(),
            interpreter: Span { start: INTERPRETER, end: INTERPRETER + 1 },
            collector_flags: COLLECTOR,
            collector_count: COLLECTOR + 8,
            collector_majors: COLLECTOR + 16,
            context_stack_size: 8,
            context_frame: 16,
            context_thread: 24,
            thread_status: 9,
            thread_bytes: 16,
            frame_size: FRAME_BYTES,
            frame_iseq: 16,
            frame_environment: 32,
            code,
            ..Config::default()
        };
        let config = WalkConfig {
            kind: WalkKind::Ruby,
            vm_code: ruby.interpreter,
            vm: VmConfig { ruby, ..VmConfig::default() },
            ..WalkConfig::default()
        };
        Self(config.into(), Box::new(Ranges::EMPTY), Box::new(Fingerprints::EMPTY))
    }

    fn sample(&mut self, machine: &Machine) -> (Header, Vec<Frame>) {
        let (mut walk, Self(config, ranges, fingerprints)) = (Walk::new(), self);
        walk.registers.pc = INTERPRETER;
        machine.reads.set(0);
        let first = walk.begin::<Machine>(config, 0, 0, 0);
        let programs = Workspace { walk: &mut walk, chunk: &mut [0; _], config, code_cache: ranges, fingerprints }
            .finish(first, machine);
        assert!(programs <= MAX_PROGRAMS, "{programs} programs");
        let header = walk.record.header;
        let words = &walk.record.words[header.vm_start() as usize..header.words() as usize];
        (header, words.as_chunks().0.iter().map(|&words| Frame::unpack(words)).collect())
    }
}

fn code(frames: &[Frame]) -> Vec<(u64, u64)> {
    frames.iter().map(|frame| (frame.iseq, frame.method)).collect()
}

#[test]
fn known_code_costs_no_read_until_a_collection_that_could_free_it() {
    let ((mut machine, _), mut kernel) = (Machine::new(&[Kind::Method; 49]), Kernel::new());
    (0..40).for_each(|index| machine.write(entry(index), &[0x601a | OLD]));
    assert!(kernel.sample(&machine).0.has(URGENT));
    // How many methods are read, with the collector's flags and its two counts at these values.
    let mut examined = |collector: [u64; 3]| {
        machine.write(COLLECTOR, &collector);
        assert!(!kernel.sample(&machine).0.has(URGENT));
        (machine.reads.get() - 8) / 2
    };
    assert_eq!([[0, 0, 0], [2, 1, 0], [0, 1, 0]].map(&mut examined), [0, 10, 0], "a minor collection");
    assert_eq!(
        [[1, 2, 1], [1, 2, 1], [2, 2, 1], [2, 2, 1]].map(&mut examined),
        [50, 0, 50, 0],
        "a major one, in steps"
    );
}

#[test]
fn other_code_at_the_same_addresses_has_another_fingerprint() {
    let ((mut machine, _), mut kernel) = (Machine::new(&[Kind::Method, Kind::Block]), Kernel::new());
    let mut changed = |machine: &mut Machine, address, word| {
        let before = kernel.sample(machine).1;
        machine.write(address, &[word]);
        machine.write(COLLECTOR + 8, &[address, address]);
        Vec::from_iter(before.iter().zip(kernel.sample(machine).1).map(|(old, new)| *old != new))
    };
    assert_eq!(changed(&mut machine, entry(1) + 0x50, 7), [true, true, false], "a serial number");
    assert_eq!(changed(&mut machine, TEXT + 24, u64::from_le_bytes(*b"other.rb")), [true, false, false], "a path");
    assert_eq!(changed(&mut machine, LINES + 24, 200), [true, false, false], "a line");
    assert_eq!(changed(&mut machine, LINES + 8, 0x1_0000), [false; 3], "an event that coverage clears");
}

#[test]
fn only_a_runnable_thread_is_collecting() {
    let ((mut machine, _), mut kernel) = (Machine::new(&[]), Kernel::new());
    let mut collects = |flags, status: u64| {
        machine.write(COLLECTOR, &[flags]);
        machine.write(THREAD + 8, &[status << 8]);
        kernel.sample(&machine).0.has(flag::COLLECTING)
    };
    assert_eq!([collects(0x22, 0x50), collects(0x22, 0x51), collects(0x02, 0x50)], [true, false, false]);
}

/// A thread of `RACTOR`, which has the holder of its GVL in its second word.
fn with_locks(thread_unblock: u64) -> (Machine, Kernel) {
    let ((mut machine, _), mut kernel) = (Machine::new(&[]), Kernel::new());
    let (ractor_count, vm_lock_holder) = (VM, VM + 8);
    kernel.0.vm.ruby.locks =
        Locks { thread_ractor: 16, gvl_holder: 8, thread_queue: 24, thread_unblock, ractor_count, vm_lock_holder };
    kernel.0.vm.ruby.thread_bytes = 40;
    machine.write(THREAD + 16, &[RACTOR]);
    (machine, kernel)
}

#[test]
fn a_collection_is_that_of_the_thread_that_holds_the_locks() {
    let (mut machine, mut kernel) = with_locks(0);
    machine.write(COLLECTOR, &[0x22]);
    let mut collects = |gvl_holder, ractors, vm_lock_holder| {
        machine.write(RACTOR + 8, &[gvl_holder]);
        machine.write(VM, &[ractors, vm_lock_holder]);
        kernel.sample(&machine).0.has(flag::COLLECTING)
    };
    assert!(collects(THREAD, 1, 0) && collects(THREAD, 2, RACTOR));
    assert!(!collects(THREAD + 0x80, 1, 0) && !collects(THREAD, 2, RACTOR + 0x80) && !collects(THREAD, 2, 0));
}

#[test]
fn a_thread_waits_for_the_gvl_in_its_queue_or_after_its_time_slice() {
    let (unlinked, linked, runnable, stopped) = (THREAD + 24, RACTOR + 16, 0, 1 << 8);
    let waits = |thread_unblock, status, next_in_queue, unblock| {
        let (mut machine, mut kernel) = with_locks(thread_unblock);
        machine.write(THREAD + 8, &[status, RACTOR, next_in_queue, unblock]);
        kernel.sample(&machine).0.has(flag::WAITS_FOR_GVL)
    };
    // Up to 3.2, where a thread that is being interrupted has the same node in another list.
    assert!(waits(32, stopped, linked, 0) && waits(32, runnable, unlinked, 0));
    assert!(!waits(32, stopped, unlinked, 0) && !waits(32, stopped, linked, INTERPRETER));
    // From 3.3, where an M:N thread stays runnable while it waits for input.
    assert!(waits(0, stopped, linked, INTERPRETER) && !waits(0, runnable, unlinked, 0) && !waits(0, stopped, 0, 0));
}

#[test]
fn an_environment_on_the_heap_is_followed_and_a_lost_one_costs_only_its_frame() {
    let (mut machine, mut shown) = Machine::new(&[Kind::Method; 4]);
    // Special variables have taken the method's place.
    machine.write(ESCAPED, &[ESCAPED + 0x40, 0, METHOD_FLAGS]);
    machine.write(ESCAPED + 0x40, &[0x201a, shown[1].1]);
    machine.write(machine.environment_field(1), &[ESCAPED + 16]);
    machine.write(machine.environment_field(2), &[0x18]);
    machine.write(machine.environment_field(3), &[0]);
    (shown[2], shown[3]) = ((0, 0), (0, 0));
    assert_eq!(code(&Kernel::new().sample(&machine).1), shown);
}

#[test]
fn an_environment_at_the_end_of_the_address_space_costs_only_its_frame() {
    let (mut machine, shown) = Machine::new(&[Kind::Method]);
    let (field, top) = (machine.environment_field(0), machine.words[CONTEXT as usize / 8 + 2]);
    machine.write(CONTEXT, &[STACK.start, (u64::MAX - STACK.start) / 8 + FRAME_BYTES / 8, top]);
    machine.write(field, &[u64::MAX]);
    machine.words.resize(2 * machine.words.len(), 0);
    let (_, frames) = Kernel::new().sample(&machine);
    assert_eq!(code(&frames[..2]), [(0, 0), shown[1]]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn a_stack_is_whole_or_has_both_ends(
        kinds in prop::collection::vec(prop_oneof![4 => Just(Kind::Method), 3 => Just(Kind::Block), 1 => Just(Kind::CBlock)], 0..2500),
    ) {
        let (machine, shown) = Machine::new(&kinds);
        let (header, frames) = Kernel::new().sample(&machine);
        if header.vm_stop == 0 {
            prop_assert_eq!(code(&frames), shown);
        } else {
            let (leaf, root) = frames.split_at(header.vm.ruby().leaf_frames as usize);
            prop_assert_eq!(header.vm_stop, Stop::RubyTooDeep.code());
            prop_assert!(leaf.len() as u64 == LEAF_FRAMES && root.len() as u64 >= ROOT_FRAMES / 2);
            prop_assert!(shown.starts_with(&code(leaf)) && shown.ends_with(&code(root)));
        }
    }

    #[test]
    fn damaged_memory_ends_the_walk_in_time(
        damage in prop::collection::vec((prop_oneof![0x1000..0x2400u64, STACK.start..STACK.start + 400, STACK.end - 600..STACK.end], prop_oneof![any::<u64>(), 0..STACK.end, Just(u64::MAX)]), 1..60),
    ) {
        let (mut machine, _) = Machine::new(&[Kind::Block, Kind::Method, Kind::Block, Kind::Block, Kind::CBlock, Kind::Method]);
        damage.iter().for_each(|&(address, word)| machine.write(address, &[word]));
        let (header, frames) = Kernel::new().sample(&machine);
        prop_assert_eq!(frames.len() as u64, header.vm.ruby().frames);
    }
}
