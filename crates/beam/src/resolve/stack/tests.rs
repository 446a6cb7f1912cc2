//! Resolves hand-built records against the memory of a small made-up VM.
//!
//! The functions and fragments are what the x86_64 JIT of OTP 27 emits for the module below. The checks for reductions
//! and for heap space are left out, as is the error path of `plus_body_shared`, and call targets are relocated.
//!
//! ```erlang
//! -module(m).
//! main() -> outer(1), ok.
//! outer(X) -> Y = leaf(X), inner(Y), X.
//! inner(X) -> Y = leaf(X), X + Y.
//! leaf(X) -> X.
//! ```

use crate::BeamVm;
use crate::attach::SavedVm;
use crate::structures::{NIL, atom_term};
use beamsight_native::NativeCode;
use beamsight_offsets::{Field, Offsets, Table};
use beamsight_process::{Backing, Image, Mappings, Region};
use beamsight_profile::Frames;
use beamsight_runtime::{Context, RawSample, Symbolize};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{Pointer, SLOTS_BELOW, fingerprint, flag, role};
use std::ops::Range;

// The VM's data.
const ACTIVE_CODE_INDEX: u64 = 0x100;
const EPOCH: u64 = 0x108;
const RANGES: u64 = 0x110;
const RANGE_ARRAY: u64 = 0x180;
const ATOM_SEGMENTS: u64 = 0x200;
const ATOM_SEGMENT: u64 = 0x208;
const ATOM_STRUCTURES: u64 = 0x400;
const ATOMS: [&str; 9] = ["m", "lib", "other", "main", "outer", "inner", "leaf", "erlang", "hibernate"];

// Its global code.
const JIT_CODE: Range<u64> = 0x1000..0x4000;
const GUARD_FRAGMENT: u64 = 0x1000;
const PLUS_FRAGMENT: u64 = 0x1100;
const NORMAL_EXIT: u64 = 0x1200;

// Its modules. Both have the same code, and these are offsets in either.
const M: u64 = 0x2000;
const LIB: u64 = 0x3000;
const MAIN: u64 = 0x100;
const OUTER: u64 = 0x200;
const INNER: u64 = 0x300;
const LEAF: u64 = 0x400;
const FOOTER: u64 = 0x480;
const MODULE_BYTES: u64 = 0x500;

// The return addresses of the calls.
const MAIN_AFTER_OUTER: u64 = MAIN + 0x14;
const OUTER_AFTER_LEAF: u64 = OUTER + 0x18;
const OUTER_AFTER_INNER: u64 = OUTER + 0x20;
const INNER_AFTER_LEAF: u64 = INNER + 0x18;
const INNER_AFTER_PLUS: u64 = INNER + 0x37;

// Instructions of `inner/1`, and of `plus_body_shared`.
const AT_ALLOCATE: u64 = INNER + 0x08;
const AFTER_ALLOCATE: u64 = INNER + 0x0c;
const AT_DEALLOCATE: u64 = INNER + 0x3a;
const AFTER_DEALLOCATE: u64 = INNER + 0x3e;
const PLUS_AFTER_C: u64 = PLUS_FRAGMENT + 0x1b;

/// The small integer 1.
const TERM: u64 = 0x1f;
/// The frame of `outer/1` while it calls `inner/1`, and all that is under it.
const UNDER_INNER: [u64; 4] = [M + OUTER_AFTER_INNER, TERM, M + MAIN_AFTER_OUTER, NORMAL_EXIT];
const IN_INNER: [&str; 3] = ["m:inner/1", "m:outer/1", "m:main/0"];

/// Every function starts with a jump over the call to the breakpoint's fragment.
const PROLOGUE: &[u8] = &[0xeb, 0x06, 0x90, 0xe8, 0, 0, 0, 0];

/// A `call` that returns to `return_address`.
fn call(target: u64, return_address: u64) -> Vec<u8> {
    [&[0xe8], &(target.wrapping_sub(return_address) as u32).to_le_bytes()[..]].concat()
}

/// The entry, name, arity and code of each function, for a module that is loaded at `start`.
#[rustfmt::skip]
fn functions(start: u64) -> [(u64, &'static str, u64, Vec<u8>); 4] {
    let main = [
        PROLOGUE,
        &[0x48, 0xc7, 0x03, 0x1f, 0, 0, 0],     // 08  mov [rbx], 0x1f
        &call(OUTER, MAIN_AFTER_OUTER),         // 0f  call outer/1
        &[0x48, 0xc7, 0x03, 0x0b, 0x7d, 0, 0],  // 14  mov [rbx], ok
        &[0xc3],                                // 1b  ret
    ].concat();
    let outer = [
        PROLOGUE,
        &[0x48, 0x83, 0xec, 0x08],              // 08  sub rsp, 8        allocate 1
        &[0x4c, 0x8b, 0x13],                    // 0c  mov r10, [rbx]
        &[0x4c, 0x89, 0x14, 0x24],              // 0f  mov [rsp], r10    y0 = x0
        &call(LEAF, OUTER_AFTER_LEAF),          // 13  call leaf/1
        &[0x0f, 0x1f, 0x00],                    // 18  nop               aligns the next return address
        &call(INNER, OUTER_AFTER_INNER),        // 1b  call inner/1
        &[0x4c, 0x8b, 0x14, 0x24],              // 20  mov r10, [rsp]
        &[0x4c, 0x89, 0x13],                    // 24  mov [rbx], r10    x0 = y0
        &[0x48, 0x83, 0xc4, 0x08],              // 27  add rsp, 8        deallocate 1
        &[0xc3],                                // 2b  ret
    ].concat();
    let inner = [
        PROLOGUE,
        &[0x48, 0x83, 0xec, 0x08],              // 08  sub rsp, 8        allocate 1
        &[0x4c, 0x8b, 0x13],                    // 0c  mov r10, [rbx]
        &[0x4c, 0x89, 0x14, 0x24],              // 0f  mov [rsp], r10    y0 = x0
        &call(LEAF, INNER_AFTER_LEAF),          // 13  call leaf/1
        &[0x48, 0x8b, 0x34, 0x24],              // 18  mov rsi, [rsp]
        &[0x48, 0x8b, 0x13],                    // 1c  mov rdx, [rbx]
        &[0x89, 0xf0, 0x21, 0xd0],              // 1f  mov eax, esi; and eax, edx
        &[0x24, 0x0f, 0x3c, 0x0f],              // 23  and al, 15; cmp al, 15
        &[0x75, 0x09],                          // 27  jne 32            unless both are small integers
        &[0x48, 0x8d, 0x46, 0xf1],              // 29  lea rax, [rsi - 15]
        &[0x48, 0x01, 0xd0],                    // 2d  add rax, rdx
        &[0x71, 0x05],                          // 30  jno 37
        &call(PLUS_FRAGMENT, start + INNER_AFTER_PLUS), // 32  call plus_body_shared, with no alignment
        &[0x48, 0x89, 0x03],                    // 37  mov [rbx], rax
        &[0x48, 0x83, 0xc4, 0x08],              // 3a  add rsp, 8        deallocate 1
        &[0xc3],                                // 3e  ret
    ].concat();
    let leaf = [PROLOGUE, &[0xc3]].concat();
    [(MAIN, "main", 0, main), (OUTER, "outer", 1, outer), (INNER, "inner", 1, inner), (LEAF, "leaf", 1, leaf)]
}

/// The address, name and code of each fragment. The first shows the VM's flavour.
#[rustfmt::skip]
fn fragments() -> [(u64, &'static str, Vec<u8>); 2] {
    let guard = [
        &[0x48, 0x89, 0xe5][..],                // 00  mov rbp, rsp
        &[0x48, 0x8d, 0x63, 0xc0],              // 03  lea rsp, [rbx - 64]
        &[0xff, 0xd1],                          // 07  call rcx
        &[0x48, 0x89, 0xec],                    // 09  mov rsp, rbp
        &[0xc3],                                // 0c  ret
    ].concat();
    let plus = [
        &[0x48, 0x89, 0xe5][..],                // 00  mov rbp, rsp      the process's `stop` stays stale
        &[0x48, 0x8d, 0x63, 0xc0],              // 03  lea rsp, [rbx - 64]   to the C stack
        &[0xc5, 0xf8, 0x77],                    // 07  vzeroupper
        &[0x48, 0x89, 0x73, 0xc8],              // 0a  mov [rbx - 56], rsi
        &[0x48, 0x89, 0x53, 0xd0],              // 0e  mov [rbx - 48], rdx
        &[0x4c, 0x89, 0xef],                    // 12  mov rdi, r13
        &[0xff, 0x15, 0x65, 0x06, 0, 0],        // 15  call [rip + 0x665]    to C
        &[0x48, 0x89, 0xec],                    // 1b  mov rsp, rbp
        &[0xc3],                                // 1e  ret
    ].concat();
    [(GUARD_FRAGMENT, "i_bif_guard_shared", guard), (PLUS_FRAGMENT, "plus_body_shared", plus)]
}

fn atom(text: &str) -> u64 {
    atom_term(ATOMS.iter().position(|&atom| atom == text).unwrap() as u64)
}

/// The memory of the made-up VM, laid out by the offset table of OTP 27.
struct FakeVm {
    memory: Image,
    offsets: Offsets,
    epoch: u64,
    /// The MD5 of each loaded module, by its start.
    md5s: std::collections::BTreeMap<u64, u64>,
}

impl FakeVm {
    /// A VM with the modules `m` and `lib`.
    fn new() -> Self {
        let table = Table::built_in().into_iter().find(|table| table.name() == "otp-27-x86_64").unwrap();
        let memory = Image { start: 0, bytes: vec![0; JIT_CODE.end as usize] };
        let mut vm = Self { memory, offsets: table.offsets, epoch: 0, md5s: Default::default() };

        vm.write_words(ATOM_SEGMENTS, &[ATOM_SEGMENT]);
        for (index, text) in (0..).zip(ATOMS) {
            let structure = ATOM_STRUCTURES + 64 * index;
            let bytes = structure + 48;
            vm.write_words(ATOM_SEGMENT + 8 * index, &[structure]);
            vm.write_field(structure, Field::AtomLength, &[text.len() as u64]);
            vm.write_field(structure, Field::AtomText, &[bytes]);
            vm.write(bytes, text.as_bytes());
        }
        for (address, _, code) in fragments() {
            vm.write(address, &code);
        }
        vm.write_words(RANGES, &[RANGE_ARRAY, 2]);
        vm.load("m", M);
        vm.load("lib", LIB);
        vm
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.memory.bytes[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn write_words(&mut self, address: u64, words: &[u64]) {
        self.write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    }

    fn write_field(&mut self, structure: u64, field: Field, words: &[u64]) {
        self.write_words(structure + u64::from(self.offsets[&field]), words);
    }

    fn set_range(&mut self, start: u64, end: u64) {
        let index = u64::from(start == LIB);
        self.write_words(RANGE_ARRAY + 16 * index, &[start, end]);
    }

    /// Loads the code as the module `name`, at [`M`] or [`LIB`].
    fn load(&mut self, name: &str, start: u64) {
        // The gaps between functions are no-ops.
        self.write(start + MAIN, &[0x90; (FOOTER - MAIN) as usize]);
        let mut code_infos = Vec::new();
        for (entry, function, arity, code) in functions(start) {
            let code_info = start + entry - u64::from(self.offsets[&Field::CodeInfoSize]);
            self.write_field(code_info, Field::CodeInfoMfa, &[atom(name), atom(function), arity]);
            self.write(start + entry, &code);
            code_infos.push(code_info);
        }
        self.write_field(start, Field::HeaderFunctionCount, &[code_infos.len() as u64]);
        code_infos.push(start + FOOTER);
        self.write_field(start, Field::HeaderFunctions, &code_infos);

        let md5 = 0x1234_5678_0000_0000 | atom(name);
        self.write_field(start, Field::HeaderMd5, &[start + FOOTER]);
        self.write_words(start + FOOTER, &[md5]);
        self.md5s.insert(start, md5);
        self.set_range(start, start + MODULE_BYTES);
    }

    /// As in a real VM, this empties the module's range and moves the epoch, and leaves the code where it is.
    fn purge(&mut self, start: u64) {
        self.md5s.remove(&start);
        self.set_range(start, start);
        self.epoch += 1;
        self.write_words(EPOCH, &[self.epoch]);
    }

    /// Attaches to this VM, with empty caches.
    fn attach(&self) -> BeamVm {
        let offset = |field| self.offsets[&field];
        let fragments = fragments().map(|(start, name, code)| (name, start..start + code.len() as u64));
        let saved = serde_json::json!({
            "release": 27,
            "arch": "x86_64",
            "offsets": self.offsets,
            "code_index": {
                "active": ACTIVE_CODE_INDEX,
                "ranges": RANGES,
                "count": offset(Field::RangesCount),
                "size": offset(Field::RangesSize),
            },
            "atoms": {
                "segments": ATOM_SEGMENTS,
                "length": offset(Field::AtomLength),
                "text": offset(Field::AtomText),
                "form": "Pointer",
            },
            "epoch": EPOCH,
            "normal_exit": NORMAL_EXIT,
            "schedulers": [],
            "fragments": fragments,
            "stubs": [("erts_beamasm:normal_exit/0", NORMAL_EXIT..NORMAL_EXIT + 80)],
        });
        let saved: SavedVm = serde_json::from_str(&saved.to_string()).unwrap();
        BeamVm::new(saved.restore(&self.memory).unwrap())
    }

    /// `address` as the eBPF program would send it now, with its module and that module's fingerprint.
    fn pointer(&self, address: u64, slot: u16) -> Pointer {
        match self.md5s.iter().find(|&(&start, _)| (start..start + MODULE_BYTES).contains(&address)) {
            Some((&module, &md5)) => Pointer { address, slot, module, fingerprint: fingerprint(md5, MODULE_BYTES) },
            None => Pointer { address, slot, ..Pointer::default() },
        }
    }

    /// A record with `pc` in the role `pc_role`. `stack` has every word from the stack pointer on.
    fn record(&self, flags: u32, pc_role: usize, pc: u64, stack: &[u64]) -> RawSample {
        let mut pointers = vec![Pointer::default(); role::COUNT];
        pointers[pc_role] = self.pointer(pc, 0);
        for (slot, &word) in (SLOTS_BELOW..).zip(stack) {
            // Like the scan, keep the words that are tagged as continuation pointers, and the top word in any case.
            if word % 4 == 0 || slot == SLOTS_BELOW {
                pointers.push(self.pointer(word, slot));
            }
        }
        let mut raw = RawSample { vm: pointers.into_iter().flat_map(Pointer::pack).collect(), ..RawSample::default() };
        raw.header.flags = flag::PROCESS | flags;
        raw.header.vm.beam_mut().epoch = self.epoch;
        raw.header.vm.beam_mut().stack_words = stack.len() as u64;
        raw
    }

    /// A sample of a process that is about to run the JIT code at `pc`.
    fn running(&self, pc: u64, stack: &[u64]) -> RawSample {
        self.record(flag::SCHEDULER | flag::REACHED_JIT | flag::FROM_NATIVE_STACK, role::JIT_PC, pc, stack)
    }

    /// A sample in C that will return to `return_address`. The flag `scanned_from` says where the stack pointer was.
    fn in_c(&self, return_address: u64, scanned_from: u32, stack: &[u64]) -> RawSample {
        let raw = self.record(flag::SCHEDULER | flag::REACHED_JIT | scanned_from, role::JIT_PC, return_address, stack);
        RawSample { native: vec![0x5555_0000], ..raw }
    }

    /// A record of a process that no thread is running, and that will resume at `pc`.
    fn parked(&self, pc: u64, stack: &[u64]) -> RawSample {
        self.record(flag::FROM_STOP, role::SAVED_PC, pc, stack)
    }

    /// Checks the frames of `raw`, leaf first, and the reason why they are not whole.
    #[track_caller]
    fn check_with(&self, attached: &mut BeamVm, raw: &RawSample, expected: &[&str], stop: Option<Stop>) {
        let Range { start, end } = JIT_CODE;
        let jit = Region { start, end, offset: 0, readable: true, executable: true, backing: Backing::Anonymous };
        let mappings = &Mappings(vec![jit]);
        let mut frames = Frames::default();
        attached.forget_frames();
        let mut context =
            Context { memory: &self.memory, mappings, native: &NativeCode::default(), frames: &mut frames };
        let stack = attached.resolve(raw, &mut context);
        let names: Vec<&str> = stack.frames.iter().map(|&frame| &*frames.get(frame).name).collect();
        assert_eq!((&names[..], stack.stop), (expected, stop));
    }

    #[track_caller]
    fn check(&self, raw: &RawSample, expected: &[&str], stop: Option<Stop>) {
        self.check_with(&mut self.attach(), raw, expected, stop);
    }
}

/// [`UNDER_INNER`], with `words` on top.
fn on_inner_stack(words: &[u64]) -> Vec<u64> {
    [words, &UNDER_INNER].concat()
}

#[test]
fn a_stale_return_address_in_an_unfilled_slot_is_dropped() {
    // An earlier call left a return address where y0 now is. `inner/1` has allocated that slot, and not yet filled it.
    let vm = FakeVm::new();
    let stack = on_inner_stack(&[LIB + INNER_AFTER_LEAF]);
    vm.check(&vm.running(M + AFTER_ALLOCATE, &stack), &IN_INNER, None);
}

#[test]
fn the_same_word_is_a_caller_where_the_function_has_no_frame() {
    let vm = FakeVm::new();
    let stack = [LIB + INNER_AFTER_LEAF, TERM, M + MAIN_AFTER_OUTER, NORMAL_EXIT];
    vm.check(&vm.running(M + AT_ALLOCATE, &stack), &["m:inner/1", "lib:inner/1", "m:main/0"], None);
}

#[test]
fn the_caller_is_found_before_during_and_after_the_frame() {
    let vm = FakeVm::new();
    for pc in [INNER, AT_ALLOCATE, AFTER_DEALLOCATE] {
        vm.check(&vm.running(M + pc, &UNDER_INNER), &IN_INNER, None);
    }
    for pc in [AFTER_ALLOCATE, INNER_AFTER_LEAF, AT_DEALLOCATE] {
        vm.check(&vm.running(M + pc, &on_inner_stack(&[TERM])), &IN_INNER, None);
    }
}

#[test]
fn a_caller_that_is_not_in_its_slot_is_not_looked_for_elsewhere() {
    let vm = FakeVm::new();
    let raw = vm.running(M + AFTER_ALLOCATE, &on_inner_stack(&[TERM, TERM]));
    vm.check(&raw, &["m:inner/1", "[truncated]"], Some(Stop::FrameSizeUnknown));
}

#[test]
fn a_fragment_leads_to_the_running_function_by_an_unaligned_return_address() {
    let vm = FakeVm::new();
    // The frame of the function that called the fragment may have a stale slot too.
    let stack = on_inner_stack(&[M + INNER_AFTER_PLUS, LIB + INNER_AFTER_LEAF]);
    let expected = ["global::plus_body_shared", "m:inner/1", "m:outer/1", "m:main/0"];
    vm.check(&vm.running(PLUS_FRAGMENT, &stack), &expected, None);
    vm.check(&vm.in_c(PLUS_AFTER_C, flag::FROM_REGISTER, &stack), &expected, None);
}

#[test]
fn a_stack_that_was_scanned_from_a_stale_stack_pointer_is_truncated() {
    // This fragment keeps the stack pointer in rbp, so what is found from `stop` is old, however right it looks.
    let vm = FakeVm::new();
    let raw = vm.in_c(PLUS_AFTER_C, flag::FROM_STOP, &on_inner_stack(&[M + INNER_AFTER_PLUS, TERM]));
    vm.check(&raw, &["global::plus_body_shared", "[truncated]"], Some(Stop::StackPointerUnproved));
}

/// A sample in `m:leaf/1`, which `lib:outer/1` called.
fn sample_under_lib(vm: &FakeVm) -> RawSample {
    vm.running(M + LEAF, &[LIB + OUTER_AFTER_LEAF, TERM, M + MAIN_AFTER_OUTER, NORMAL_EXIT])
}

#[test]
fn a_caller_whose_module_was_purged_or_replaced_is_unknown() {
    let mut vm = FakeVm::new();
    let raw = sample_under_lib(&vm);
    let expected = ["m:leaf/1", "[unknown]", "m:main/0"];
    vm.purge(LIB);
    vm.check(&raw, &expected, Some(Stop::CodeGone));
    // The new module has the same address and size, and a function at the same place.
    vm.load("other", LIB);
    vm.check(&raw, &expected, Some(Stop::CodeGone));
}

#[test]
fn a_module_that_was_copied_in_time_names_its_own_samples_and_no_others() {
    let mut vm = FakeVm::new();
    let mut attached = vm.attach();
    let before = sample_under_lib(&vm);
    vm.check_with(&mut attached, &before, &["m:leaf/1", "lib:outer/1", "m:main/0"], None);
    vm.purge(LIB);
    vm.load("other", LIB);
    vm.check_with(&mut attached, &sample_under_lib(&vm), &["m:leaf/1", "other:outer/1", "m:main/0"], None);
    vm.check_with(&mut attached, &before, &["m:leaf/1", "lib:outer/1", "m:main/0"], None);
}

#[test]
fn a_running_function_whose_module_is_gone_has_no_callers() {
    // Without its code, the size of its frame is not known.
    let mut vm = FakeVm::new();
    let raw = vm.running(LIB + AT_ALLOCATE, &UNDER_INNER);
    vm.purge(LIB);
    vm.check(&raw, &["[unknown]", "[truncated]"], Some(Stop::CodeGone));
}

#[test]
fn a_stack_that_does_not_reach_normal_exit_is_truncated() {
    let vm = FakeVm::new();
    let mut raw = vm.running(M + AT_ALLOCATE, &UNDER_INNER[..3]);
    let expected = ["m:inner/1", "m:outer/1", "m:main/0", "[truncated]"];
    vm.check(&raw, &expected, Some(Stop::RootNotReached));
    // If the eBPF program gave a reason, that is the cause.
    raw.header.vm_stop = Stop::ErlangStackUnreadable.code();
    vm.check(&raw, &expected, Some(Stop::ErlangStackUnreadable));
}

#[test]
fn a_stack_that_goes_on_past_normal_exit_is_truncated() {
    let vm = FakeVm::new();
    let raw = vm.running(M + AT_ALLOCATE, &[&UNDER_INNER[..], &[LIB + OUTER_AFTER_LEAF]].concat());
    vm.check(&raw, &["m:inner/1", "m:outer/1", "m:main/0", "[truncated]"], Some(Stop::RootNotReached));
}

#[test]
fn a_stack_that_a_collection_has_freed_counts_only_if_its_frames_fit() {
    let vm = FakeVm::new();
    let collecting = |stack: &[u64]| {
        let mut raw = vm.running(M + AT_ALLOCATE, stack);
        raw.header.flags |= flag::COLLECTING;
        raw
    };
    // The allocator has put the block's size where `normal_exit` was.
    let freed = collecting(&[M + OUTER_AFTER_INNER, TERM, M + MAIN_AFTER_OUTER, 0x748]);
    vm.check(&freed, &["[gc]", "m:inner/1", "m:outer/1", "m:main/0"], None);
    // `outer/1` has one slot, and not two.
    let misfit = collecting(&[M + OUTER_AFTER_INNER, TERM, TERM, M + MAIN_AFTER_OUTER, 0x748]);
    vm.check(&misfit, &["[gc]", "m:inner/1", "[truncated]"], Some(Stop::StackMoving));
}

#[test]
fn a_parked_process_starts_at_its_saved_instruction() {
    let vm = FakeVm::new();
    vm.check(&vm.parked(M + INNER, &UNDER_INNER), &IN_INNER, None);
    vm.check(&vm.parked(M + INNER_AFTER_LEAF, &on_inner_stack(&[NIL])), &IN_INNER, None);
}

#[test]
fn a_parked_process_that_resumes_outside_any_module_is_named_by_current() {
    let vm = FakeVm::new();
    let mut raw = vm.parked(0, &[NORMAL_EXIT]);
    raw.header.vm.beam_mut().current = [atom("erlang"), atom("hibernate"), 3];
    vm.check(&raw, &["erlang:hibernate/3"], None);
}
