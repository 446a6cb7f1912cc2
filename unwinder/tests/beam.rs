//! The Erlang VM's walk, over synthetic memory.

use beamsight_unwinder::beam::record::{Pointer, SLOTS_BELOW, fingerprint, flag, role};
use beamsight_unwinder::beam::{Key, Pattern, Ranges, Scheduler, Structures};
use beamsight_unwinder::native::{Base, CHUNK_WORDS, Mapping, RULE_BITS, Rule, TableChunk, UNCHANGED};
use beamsight_unwinder::record::{Header, MAX_NATIVE_FRAMES, URGENT};
use beamsight_unwinder::registers::{FRAME, PROCESS, Registers, SPARE_A};
use beamsight_unwinder::{
    Fault, Fingerprints, MAX_PROGRAMS, Memory, Span, Stop, Walk, WalkConfig, WalkKind, Workspace,
};
use proptest::prelude::*;
use std::cell::Cell;

const GLOBALS: u64 = 0x1000;
const EPOCH: u64 = GLOBALS + 0x100;
const RANGES: u64 = GLOBALS + 0x200;
const PROCESS_AT: u64 = GLOBALS + 0x800;
const CURRENT_PROCESS: u64 = GLOBALS + 0x900;
const C_CODE: u64 = 0x2000;
const FRAGMENT: u64 = 0x3000;
const NORMAL_EXIT: u64 = 0x3800;
const MODULES: u64 = 0x4000;
const MODULE_BYTES: u64 = 0x1000;
const MODULE_COUNT: u64 = 5;
const C_STACK: Span = Span { start: 0x1_0000, end: 0x2_0000 };
const SCHEDULER_REGISTERS: u64 = C_STACK.end - 0x1000;
const HEAP: Span = Span { start: 0x2_0000, end: 0x40_0000 };

/// A small integer.
const TERM: u64 = 0x2f;
const LABEL_KEY: u64 = 7 << 6 | 11;
const USE_STOP: u32 = 0x5865_8b49;
const USE_REGISTER: u32 = 0x00ec_8948;

/// A VM with the native stack, five modules, one scheduler and one C function: `push rbp; sub rsp, 16`.
struct Machine {
    words: Vec<u64>,
    table: Box<TableChunk>,
    reads: Cell<usize>,
    /// What is not in memory.
    absent: Span,
}

impl Memory for Machine {
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        self.reads.set(self.reads.get() + 1);
        let from =
            self.words.get((address / 8) as usize..).filter(|_| address >= GLOBALS && !self.absent.contains(address));
        into.copy_from_slice(from.and_then(|words| words.get(..into.len())).ok_or(Fault)?);
        Ok(())
    }

    fn thread_pointer(&self) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn table_chunk(&self, index: u32) -> Option<&TableChunk> {
        (index == 0).then_some(&self.table)
    }
}

fn module(index: u64) -> u64 {
    MODULES + index % MODULE_COUNT * MODULE_BYTES
}

impl Machine {
    fn new() -> Self {
        let mut saved = [UNCHANGED; _];
        (saved[0], saved[FRAME]) = (1, 0);
        let rule = Rule { base: Base::Stack, offset: 32, addend: 0, span_start: -2, span_words: 2, saved };
        let mut table = Box::new([0; CHUNK_WORDS]);
        table[..4].copy_from_slice(&Rule::end(Base::Missing).pack());
        table[4..8].copy_from_slice(&rule.pack());
        table[8..12].copy_from_slice(&[10, 2, 1, 0x800 << RULE_BITS]);

        let mut machine =
            Self { words: vec![0; HEAP.end as usize / 8], table, reads: Cell::new(0), absent: Span::default() };
        machine.write(GLOBALS, &[1, 0, 0, 0, 0, RANGES, MODULE_COUNT]);
        machine.write(EPOCH, &[7]);
        machine.write(CURRENT_PROCESS, &[PROCESS_AT]);
        for index in 0..MODULE_COUNT {
            machine.write(RANGES + 16 * index, &[module(index), module(index) + MODULE_BYTES - 8]);
            machine.write(module(index), &[module(index) + 8, 0x1111 * (index + 1)]);
        }
        machine
    }

    fn write(&mut self, address: u64, words: &[u64]) {
        self.words[address as usize / 8..][..words.len()].copy_from_slice(words);
    }

    /// Builds a stack whose frames have these widths, leaf first. Returns its top and its return addresses.
    fn stack(&mut self, widths: &[usize], stop: Option<u64>) -> (u64, Vec<u64>) {
        let callers: Vec<u64> =
            (0..widths.len() as u64).map(|index| module(index / 3) + 0x100 + index % 512 * 4).collect();
        let frames =
            widths.iter().zip(&callers).flat_map(|(&width, &caller)| std::iter::repeat_n(TERM, width).chain([caller]));
        let words: Vec<u64> = frames.chain([NORMAL_EXIT]).collect();
        let top = HEAP.end - 8 * words.len() as u64;
        self.write(top, &words);
        self.write(PROCESS_AT, &[stop.unwrap_or(top), HEAP.start, HEAP.end]);
        (top, callers)
    }

    /// Builds `depth` C frames above a call from the fragment, which is followed by `code`.
    fn in_c(&mut self, depth: usize, saved_register: u64, code: u32) -> Registers {
        let frames = (1..=depth)
            .flat_map(|frame| if frame == depth { [0, 0, saved_register, FRAGMENT] } else { [0, 0, 1, C_CODE + 9] });
        let sp = SCHEDULER_REGISTERS - 32 * depth as u64;
        self.write(sp, &frames.collect::<Vec<_>>());
        self.write(FRAGMENT, &[0x9090_9090_9090_9090, u64::from(code) << 24]);
        let mut registers = in_module(sp);
        registers.pc = C_CODE + 5;
        registers
    }
}

fn in_module(sp: u64) -> Registers {
    let mut registers = Registers { pc: MODULES + 0x50, sp, tracked: [0; _] };
    (registers.tracked[PROCESS], registers.tracked[SPARE_A]) = (PROCESS_AT, SCHEDULER_REGISTERS + 64);
    registers
}

struct Kernel {
    config: Box<WalkConfig>,
    general_register: u64,
    ranges: Box<Ranges>,
    fingerprints: Fingerprints,
}

impl Kernel {
    fn new() -> Self {
        let mut config = Box::new(WalkConfig { kind: WalkKind::Beam, ..WalkConfig::default() });
        let vm = &mut config.vm.beam;
        vm.structures = Structures {
            active_code_index: GLOBALS,
            ranges: GLOBALS + 8,
            ranges_count: 8,
            ranges_size: 32,
            epoch: EPOCH,
            process_heap: 8,
            process_hend: 16,
            process_i: 24,
            process_current: 32,
            process_state: 44,
            process_dictionary: 48,
            process_bytes: 56,
            label_key: Key { atom: LABEL_KEY, hash: 7 },
            collecting_bit: 2,
            fragments: Span { start: FRAGMENT, end: NORMAL_EXIT },
            process_main: Span { start: FRAGMENT + 0x400, end: NORMAL_EXIT },
            normal_exit: NORMAL_EXIT,
            native_stack: 1,
            stack_register: FRAME as u64,
            stop_patterns: [Pattern { bits: USE_STOP, mask: u32::MAX }; 2],
            register_patterns: [Pattern { bits: USE_REGISTER, mask: 0xff_ffff }; 2],
            ..Structures::default()
        };
        vm.scheduler_count = 1;
        vm.schedulers[0] = Scheduler {
            stack: C_STACK,
            current_process: CURRENT_PROCESS,
            registers: SCHEDULER_REGISTERS,
            sleep_flags: 0,
            kind: flag::SCHEDULER.into(),
        };
        config.mappings.count = 1;
        config.mappings.items[0] =
            Mapping { start: C_CODE, end: C_CODE + 0x900, origin: C_CODE, table: 0, index: 8, pages: 1 };
        Self { config, general_register: 0, ranges: Box::new(Ranges::EMPTY), fingerprints: Fingerprints::EMPTY }
    }

    /// The record's header, and its pointers in order from the leaf.
    fn walk(&mut self, machine: &Machine, registers: Registers) -> Walk {
        let mut walk = Walk::new();
        walk.registers = registers;
        walk.general_registers[9] = self.general_register;
        let first = walk.begin::<Machine>(&self.config, 0, 0, 0);
        let Self { config, ranges, fingerprints, .. } = self;
        let programs = Workspace { walk: &mut walk, chunk: &mut [0; _], config, code_cache: ranges, fingerprints }
            .finish(first, machine);
        assert!(programs <= MAX_PROGRAMS, "{programs} programs");
        walk
    }

    fn sample(&mut self, machine: &Machine, registers: Registers) -> (Header, Vec<Pointer>) {
        let walk = self.walk(machine, registers);
        let header = walk.record.header;
        let words = &walk.record.words
            [header.vm_start() as usize..(header.vm_start() + header.vm.beam().pointer_words()) as usize];
        let mut pointers: Vec<_> = words.as_chunks().0.iter().map(|&pair| Pointer::unpack(pair)).collect();
        pointers[(header.vm.beam().pointers - header.vm.beam().root_pointers) as usize..]
            .sort_by_key(|pointer| pointer.slot);
        (header, pointers)
    }
}

fn callers(pointers: &[Pointer]) -> Vec<u64> {
    let on_stack = pointers.iter().skip(role::COUNT + usize::from(SLOTS_BELOW));
    on_stack.filter(|pointer| pointer.module != 0).map(|pointer| pointer.address).collect()
}

/// These types are too large for a test thread's usual stack in a build without optimisation.
fn with_room(test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        drop(std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, test).unwrap())
    });
}

fn check<T: Strategy + Send>(strategy: T, test: impl Fn(T::Value) + Send) {
    let config = ProptestConfig::with_cases(48);
    with_room(move || {
        proptest::test_runner::TestRunner::new(config)
            .run(&strategy, |value| {
                test(value);
                Ok(())
            })
            .unwrap()
    });
}

#[test]
fn every_caller_is_found_at_its_slot_and_placed_in_its_module() {
    check(prop::collection::vec(prop_oneof![9 => 0..6usize, 1 => 0..300usize], 0..1100), |widths| {
        let mut machine = Machine::new();
        let (top, expected) = machine.stack(&widths, Some(0));
        let (header, pointers) = Kernel::new().sample(&machine, in_module(top));
        assert_eq!((header.vm_stop, header.vm.beam().epoch, callers(&pointers)), (0, 7, expected));
        for pointer in pointers[role::COUNT..pointers.len() - header.vm.beam().root_pointers as usize]
            .iter()
            .filter(|pointer| pointer.module != 0)
        {
            assert_eq!(machine.read_word(top + 8 * u64::from(pointer.slot - SLOTS_BELOW)), Ok(pointer.address));
            let md5 = machine.read_word(pointer.module + 8).unwrap();
            assert_eq!(
                (pointer.module, pointer.fingerprint),
                (pointer.address & !0xfff, fingerprint(md5, MODULE_BYTES - 8))
            );
        }
    });
}

#[test]
fn a_deeper_stack_keeps_both_ends() {
    check((0..150usize, 1300..2500usize), |(width, depth)| {
        let mut machine = Machine::new();
        let (top, expected) = machine.stack(&vec![width; depth], None);
        let (header, pointers) = Kernel::new().sample(&machine, in_module(top));
        let (leaf, root) = pointers.split_at(pointers.len() - header.vm.beam().root_pointers as usize);
        let root: Vec<u64> = root.iter().filter(|pointer| pointer.module != 0).map(|pointer| pointer.address).collect();
        assert_eq!(header.vm_stop, Stop::ErlangTooDeep.code());
        assert!(root.len() >= 64 && expected.ends_with(&root));
        assert!(callers(leaf).len() >= 64 && expected.starts_with(&callers(leaf)));
    });
}

#[test]
fn under_the_deepest_c_stack_1024_wide_frames_are_whole() {
    with_room(|| {
        let mut machine = Machine::new();
        let (_, expected) = machine.stack(&[41; 1024], None);
        let registers = machine.in_c(MAX_NATIVE_FRAMES + 5, 0, USE_STOP);
        let (header, pointers) = Kernel::new().sample(&machine, registers);
        assert_eq!((header.native_stop, header.vm_stop, callers(&pointers)), (Stop::NativeTooDeep.code(), 0, expected));
        assert_eq!(pointers[role::JIT_PC].address, FRAGMENT);
    });
}

#[test]
fn in_c_the_code_ahead_chooses_between_stop_and_the_unwound_register() {
    check((1..100usize, any::<bool>()), |(depth, stop_is_stale)| {
        let mut machine = Machine::new();
        let stale = HEAP.end - 24;
        let (top, expected) = machine.stack(&[2; 9], stop_is_stale.then_some(stale));
        let registers =
            if stop_is_stale { machine.in_c(depth, top, USE_REGISTER) } else { machine.in_c(depth, stale, USE_STOP) };
        let (header, pointers) = Kernel::new().sample(&machine, registers);
        assert_eq!(
            (header.native_frames as usize, header.has(flag::FROM_REGISTER), callers(&pointers)),
            (depth, stop_is_stale, expected)
        );
    });
}

#[test]
fn the_scheduler_loop_has_no_process_unless_one_is_being_collected_or_has_signals() {
    with_room(|| {
        let mut machine = Machine::new();
        let (_, expected) = machine.stack(&[2; 3], None);
        let registers = machine.in_c(1, 0, USE_STOP);
        machine.write(SCHEDULER_REGISTERS - 8, &[FRAGMENT + 0x500]);
        assert!(!Kernel::new().sample(&machine, registers).0.has(flag::PROCESS));
        machine.write(PROCESS_AT + 40, &[2 << 32]);
        let (header, pointers) = Kernel::new().sample(&machine, registers);
        assert_eq!((header.has(flag::COLLECTING), callers(&pointers)), (true, expected.clone()));

        // `ERTS_PSFLG_RUNNING_SYS`, and then its counterpart on dirty schedulers.
        machine.write(PROCESS_AT + 40, &[1 << 21 << 32]);
        let (header, pointers) = Kernel::new().sample(&machine, registers);
        assert_eq!((header.has(flag::SIGNALS), callers(&pointers)), (true, expected));
        machine.write(PROCESS_AT + 40, &[1 << 30 << 32]);
        assert!(!Kernel::new().sample(&machine, registers).0.has(flag::PROCESS | flag::SIGNALS));
    });
}

#[test]
fn a_stack_whose_heap_is_being_shrunk_is_found_at_the_new_end() {
    // Sizes that heaps have, in words.
    check(prop::sample::select(vec![233, 2586, 28690, 318_187]), |size: u64| {
        let (mut machine, mut kernel) = (Machine::new(), Kernel::new());
        let (top, expected) = machine.stack(&[3; 20], None);
        let stack = machine.words[top as usize / 8..].to_vec();
        let end = HEAP.start + 8 * size;
        machine.write(end - 8 * stack.len() as u64, &stack);
        machine.absent = Span { start: end.next_multiple_of(4096), end: HEAP.end };
        // It is being collected, and its `htop` and `stop` are the last two words.
        (kernel.config.vm.beam.structures.process_stop, kernel.config.vm.beam.structures.process_bytes) = (64, 72);
        machine.write(PROCESS_AT + 40, &[2 << 32, 0, HEAP.start + 80, top]);
        let registers = machine.in_c(2, 0, USE_STOP);
        let (header, pointers) = kernel.sample(&machine, registers);
        assert_eq!((header.has(flag::RELOCATED), header.vm_stop, callers(&pointers)), (true, 0, expected));

        machine.write(HEAP.start + 8 * 375, &[NORMAL_EXIT]);
        let (header, pointers) = kernel.sample(&machine, registers);
        assert_eq!((header.vm_stop, callers(&pointers)), (Stop::ErlangStackUnreadable.code(), vec![]), "two ends");
    });
}

#[test]
fn a_stack_that_has_moved_ahead_of_its_bounds_ends_at_its_root() {
    with_room(|| {
        let mut machine = Machine::new();
        let (top, expected) = machine.stack(&[3; 200], None);
        let moved = [&machine.words[top as usize / 8..], &[module(1) + 0x100; 9]].concat();
        machine.write(HEAP.start + 0xff0, &moved);
        machine.write(PROCESS_AT, &[HEAP.start + 0xff0, top - 800, HEAP.end]);
        let registers = machine.in_c(2, 0, USE_STOP);
        let (header, pointers) = Kernel::new().sample(&machine, registers);
        assert_eq!((header.has(flag::OPEN_ENDED), callers(&pointers)), (true, expected));
    });
}

#[test]
fn ranges_and_fingerprints_are_read_once_in_each_epoch() {
    with_room(|| {
        let (mut machine, mut kernel) = (Machine::new(), Kernel::new());
        let (top, _) = machine.stack(&[1; 500], None);
        let (_, first) = kernel.sample(&machine, in_module(top));
        machine.reads.set(0);
        assert!(!kernel.sample(&machine, in_module(top)).0.has(URGENT));
        // The epoch, the index, its table, the process and the stack.
        assert_eq!(machine.reads.get(), 5);

        machine.write(EPOCH, &[8]);
        assert!(!kernel.sample(&machine, in_module(top)).0.has(URGENT), "the modules are the same");

        machine.write(MODULES + 8, &[0x9999]);
        machine.write(EPOCH, &[9]);
        let (header, second) = kernel.sample(&machine, in_module(top));
        assert!(header.has(URGENT) && second[role::JIT_PC].fingerprint != first[role::JIT_PC].fingerprint);
    });
}

#[test]
fn corrupt_memory_ends_a_walk_within_its_programs() {
    let word = || prop_oneof![0..HEAP.end, any::<u64>(), Just(0), Just(u64::MAX)];
    let place = prop_oneof![
        GLOBALS..GLOBALS + 64,
        PROCESS_AT..PROCESS_AT + 48,
        RANGES..RANGES + 80,
        SCHEDULER_REGISTERS - 96..SCHEDULER_REGISTERS
    ];
    check(prop::collection::vec((place, word()), 1..6), |damage| {
        let mut machine = Machine::new();
        let (top, _) = machine.stack(&[2; 50], None);
        let registers = machine.in_c(3, top, USE_REGISTER);
        damage.into_iter().for_each(|(address, word)| machine.write(address, &[word]));
        let (header, pointers) = Kernel::new().sample(&machine, registers);
        assert!(header.native_frames > 0 && pointers.iter().all(|pointer| pointer.module <= pointer.address));
    });
}

#[test]
fn a_label_is_found_along_its_chain_even_while_a_collection_moves_it() {
    with_room(|| {
        let mut machine = Machine::new();
        let (top, _) = machine.stack(&[1], None);
        let at = |word: u64| HEAP.start + 8 * word;
        let (list, boxed, pair) = (|word| at(word) + 1, |word| at(word) + 2, 2 << 6);
        machine.write(PROCESS_AT + 48, &[at(0)]);
        // Five of eight slots are in use, so the key's hash of 7 leads to slot 3.
        machine.write(at(0), &[7 | 5 << 32, 8, 2, 0, 0, 0, list(10)]);
        machine.write(at(10), &[boxed(20), list(12), boxed(30), 0x3b]);
        machine.write(at(20), &[pair, 11, TERM]);
        machine.write(at(30), &[pair, LABEL_KEY, boxed(40)]);
        machine.write(at(40), &[pair, 11, TERM]);
        let label = |machine: &Machine| {
            let record = Kernel::new().walk(machine, in_module(top)).record;
            let header = record.header;
            let words =
                &record.words[(header.vm_start() + header.vm.beam().pointer_words()) as usize..header.words() as usize];
            (words.to_vec(), header.has(flag::PARTLY_IDENTIFIED))
        };
        assert_eq!(label(&machine), (vec![8 + 2, pair, 11, TERM], false));

        machine.write(at(50), &[boxed(30), 0x3b, pair, 11, TERM]);
        machine.write(at(12), &[0, list(50)]);
        machine.write(at(40), &[boxed(52), 0, 0]);
        assert_eq!(label(&machine), (vec![8 + 2, pair, 11, TERM], false));

        // A list that has been moved and is its own tail fills the copy, and no more.
        machine.write(at(54), &[list(60), 0, 0, 0, 0, 0, 0, list(62), TERM, list(62)]);
        let (copy, _) = label(&machine);
        assert_eq!((&copy[3..8], copy.len()), (&[4 * 8 + 1, TERM, 6 * 8 + 1, TERM, 8 * 8 + 1][..], 512));

        machine.write(at(11), &[list(10)]);
        assert_eq!(label(&machine), (vec![], true), "a chain that never ends");
    });
}

#[test]
fn a_term_that_a_register_points_into_during_a_collection_is_in_flight() {
    with_room(|| {
        let mut machine = Machine::new();
        let (top, _) = machine.stack(&[1], None);
        let at = |word: u64| HEAP.start + 8 * word;
        let pair = 2 << 6;
        machine.write(PROCESS_AT + 48, &[at(0)]);
        machine.write(at(0), &[7 | 5 << 32, 8, 2, 0, 0, 0, at(30) + 2]);
        machine.write(at(30), &[pair, LABEL_KEY, at(40) + 2]);
        machine.write(at(40), &[pair, 11, TERM]);
        let doubts = |machine: &Machine, register| {
            let mut kernel = Kernel::new();
            kernel.general_register = register;
            let header = kernel.walk(machine, in_module(top)).record.header;
            (header.has(flag::ENTRY_IN_FLIGHT), header.has(flag::LABEL_IN_FLIGHT))
        };
        assert_eq!(doubts(&machine, at(41)), (false, false), "with no collection");

        machine.write(PROCESS_AT + 40, &[2 << 32]);
        assert_eq!([at(39), at(44)].map(|outside| doubts(&machine, outside)), [(false, false); 2]);
        assert_eq!([at(40) + 2, at(41), at(43)].map(|inside| doubts(&machine, inside)), [(false, true); 3]);
        assert_eq!(doubts(&machine, at(31)), (true, false), "the dictionary's own entry");
    });
}

#[test]
fn a_stack_that_ends_just_above_an_untouched_page_is_whole() {
    check(508..511usize, |width| {
        let mut machine = Machine::new();
        let (top, expected) = machine.stack(&[width], None);
        machine.absent = Span { start: HEAP.start, end: HEAP.end - 4096 };
        let (header, pointers) = Kernel::new().sample(&machine, in_module(top));
        assert_eq!((header.vm_stop, callers(&pointers)), (0, expected));
    });
}
