//! The analysis of short functions, whose machine code is written out.

use super::*;
use beamsight_process::Image;
use beamsight_unwinder::beam::record::role;
use proptest::prelude::*;

const START: u64 = 0x1000;
/// Fragments: one that returns, one that raises, and the one through which BIFs are called.
const RETURNS: u64 = 0x800;
const RAISES: u64 = 0x810;
const BIF: u64 = 0x820;
const NATIVE: Flavour = Flavour::Native { saved_in: FRAME };

/// `data` follows the function, in the same module.
fn analyse(flavour: Flavour, code: &[u8], data: &[u64]) -> Option<Analysis> {
    let mut bytes = code.to_vec();
    bytes.resize(0x100.max(code.len()), 0);
    bytes.extend(data.iter().flat_map(|word| word.to_le_bytes()));
    Analysis::new(&Unit {
        fetches_message: None,
        flavour,
        code: &Image { start: START, bytes },
        span: START..START + code.len() as u64,
        fragment_returns: &|address| [RETURNS, RAISES, BIF].contains(&address).then_some(address != RAISES),
        raises: &|fragment, export| fragment == BIF && export == 0xee,
    })
}

/// Each line is an instruction, and the depth expected before it.
fn check(flavour: Flavour, lines: &[(&[u8], Option<i32>)], data: &[u64]) -> Analysis {
    let analysis =
        analyse(flavour, &lines.iter().flat_map(|(code, _)| *code).copied().collect::<Vec<_>>(), data).unwrap();
    let addresses =
        lines.iter().scan(START, |next, (code, _)| Some(std::mem::replace(next, *next + code.len() as u64)));
    let depths: Vec<_> = addresses.map(|address| analysis.at(address).map(|state| state.depth)).collect();
    assert_eq!(depths, lines.iter().map(|&(_, depth)| depth).collect::<Vec<_>>());
    analysis
}

/// `call` or `jmp`, at `offset` in the function.
fn far(opcode: u8, offset: u64, target: u64) -> [u8; 5] {
    let [a, b, c, d] = (target.wrapping_sub(START + offset + 5) as u32).to_le_bytes();
    [opcode, a, b, c, d]
}

const ALLOCATE_2: &[u8] = &[0x48, 0x83, 0xec, 0x10];
const RELEASE_2: &[u8] = &[0x48, 0x83, 0xc4, 0x10];
const RET: &[u8] = &[0xc3];

#[test]
fn a_block_after_a_call_that_raises_has_its_own_depth() {
    let lines: &[(&[u8], _)] = &[
        (&[0x74, 9], Some(0)), // je 1f
        (ALLOCATE_2, Some(0)),
        (&far(0xe8, 6, RAISES), Some(2)),
        (RET, Some(0)), // 1:
    ];
    assert_eq!(check(NATIVE, lines, &[]).during_call(START + 11).unwrap().depth, 2);
}

#[test]
fn a_trampoline_after_a_bif_that_raises_leads_to_its_function() {
    let lines: &[(&[u8], _)] = &[
        (ALLOCATE_2, Some(0)),
        (&[0xb9, 0xee, 0, 0, 0], Some(2)), // mov ecx, export
        (&far(0xe8, 9, BIF), Some(2)),
        (&[0x48, 0x89, 0x03], Some(0)), // mov [rbx], rax
        (&far(0xe9, 17, START), Some(0)),
    ];
    let analysis = check(NATIVE, lines, &[]);
    assert_eq!(
        (analysis.argument(START + 14), analysis.detour(START + 14), analysis.detour(START + 4)),
        (Some(0xee), Some(START), None)
    );
}

#[test]
fn a_handler_gets_its_depth_from_its_return() {
    let lines: &[(&[u8], _)] =
        &[(RET, Some(0)), (&far(0xe8, 1, RETURNS), Some(2)), (RELEASE_2, Some(2)), (RET, Some(0))];
    check(NATIVE, lines, &[]);
}

#[test]
fn a_block_shared_by_frames_of_two_sizes_has_no_depth() {
    let lines: &[(&[u8], _)] = &[(&[0x74, 4], Some(0)), (ALLOCATE_2, Some(0)), (&far(0xe8, 6, RAISES), None)];
    check(NATIVE, lines, &[]);
}

#[test]
fn a_jump_table_is_followed_only_to_its_bound() {
    let lines: &[(&[u8], _)] = &[
        (ALLOCATE_2, Some(0)),
        (&[0x48, 0x83, 0xff, 1], Some(2)),             // cmp rdi, 1
        (&[0x48, 0x8d, 0x05, 0xf1, 0, 0, 0], Some(2)), // lea rax, [table]
        (&[0xff, 0x24, 0xf8], Some(2)),                // jmp [rax + rdi * 8]
        (&far(0xe8, 18, RAISES), Some(2)),
        (&far(0xe8, 23, RAISES), None),
    ];
    check(NATIVE, lines, &[START + 18, START + 23]);
}

#[test]
fn code_whose_jump_tables_add_up_to_too_much_is_not_analysed() {
    // cmp rdi, 0x10000; lea rax, [rip + 0x100000]; jmp [rax + rdi * 8]
    let jump = [0x48, 0x81, 0xff, 0, 0, 1, 0, 0x48, 0x8d, 0x05, 0, 0, 0x10, 0, 0xff, 0x24, 0xf8];
    assert_eq!([8, 600].map(|count| analyse(NATIVE, &jump.repeat(count), &[]).is_some()), [true, false]);
}

#[test]
fn a_call_to_c_says_where_the_stack_pointer_went() {
    let enter: &[u8] = &[0x48, 0x8d, 0x63, 0xc0]; // lea rsp, [rbx - 64]
    let lines: &[(&[u8], _)] = &[
        (&[0x48, 0x89, 0xe5], Some(0)), // mov rbp, rsp
        (enter, Some(0)),
        (&[0x50], Some(0)),             // push rax, on the C stack
        (&[0x48, 0x89, 0xec], Some(0)), // mov rsp, rbp
        (enter, Some(0)),
        (&[0x49, 0x8b, 0x65, 0x58], Some(0)), // mov rsp, [r13 + 88]
        (RET, Some(0)),
    ];
    let analysis = check(NATIVE, lines, &[]);
    let saved = [3, 7, 11, 15, 19].map(|offset| analysis.at(START + offset).unwrap().in_runtime);
    assert_eq!(saved, [None, Some(SavedIn::Register), None, Some(SavedIn::Process), None]);
}

#[test]
fn without_the_native_stack_a_return_goes_through_rdx() {
    let lines: &[(&[u8], _)] = &[
        (&[0x48, 0x83, 0xed, 0x10], Some(0)),           // sub rbp, 16
        (&[0x48, 0x83, 0xc5, 0x10], Some(2)),           // add rbp, 16
        (&[0x48, 0x8b, 0x55, 0], Some(0)),              // mov rdx, [rbp]
        (&[0x48, 0xc7, 0x45, 0, 59, 0, 0, 0], Some(0)), // mov [rbp], NIL
        (&[0xff, 0xe2], Some(0)),                       // jmp rdx
    ];
    let analysis = check(Flavour::Separate, lines, &[]);
    assert_eq!(
        [8, 20].map(|offset| analysis.at(START + offset).unwrap().return_address),
        [ReturnAddress::Stack, ReturnAddress::Register(role::LINK)]
    );
}

#[test]
fn on_aarch64_the_caller_is_only_in_x30_at_the_entry() {
    let words: [u32; 5] = [
        0xf81f_8e9e, // str x30, [x20, #-8]!
        0xd100_6294, // sub x20, x20, #24
        0x9100_4294, // add x20, x20, #16
        0xa8c1_7a99, // ldp x25, x30, [x20], #16
        0xd65f_03c0, // ret
    ];
    let code = words.map(u32::to_le_bytes);
    let lines: Vec<(&[u8], _)> =
        code.iter().zip([0, 1, 4, 2, 0]).map(|(code, depth)| (&code[..], Some(depth))).collect();
    let analysis = check(Flavour::Aarch64, &lines, &[]);
    assert_eq!(
        [0, 4].map(|offset| analysis.at(START + offset).unwrap().return_address),
        [ReturnAddress::Register(role::LINK), ReturnAddress::Stack]
    );
}

#[test]
fn aarch64_veneers_are_followed_from_any_of_their_instructions() {
    let words: [u32; 5] = [
        0x1400_0001, // b 1f
        0xd282_468e, // 1: movz x14, #0x1234
        0xf2aa_cf0e, // movk x14, #0x5678, lsl #16
        0xd61f_01c0, // br x14
        0xd65f_03c0, // ret
    ];
    let image = Image { start: START, bytes: words.map(u32::to_le_bytes).concat() };
    let targets = [0, 4, 8, 12, 16].map(|offset| Flavour::Aarch64.veneer_target(&image, START + offset));
    assert_eq!(targets, [Some(0x5678_1234), Some(0x5678_1234), Some(0x5678_1234), Some(0x5678_1234), None]);
}

#[test]
fn on_aarch64_a_reload_past_a_return_is_not_this_calls() {
    let StackPointerPatterns { in_stop, in_register } = Flavour::Aarch64.stack_pointer_patterns(88);
    let matches =
        |patterns: [Pattern; 2], word: u32| patterns.iter().any(|pattern| word & pattern.mask == pattern.bits);
    // ldp x23, x20, [x21, #80]; the same stp; ret
    let verdicts =
        [0xa945_52b7, 0xa905_52b7, 0xd65f_03c0].map(|word| (matches(in_stop, word), matches(in_register, word)));
    assert_eq!(verdicts, [(true, false), (false, true), (false, true)]);
}

proptest! {
    #[test]
    fn in_any_bytes_the_entry_has_no_frame(code in prop::collection::vec(any::<u8>(), 80..600), flavour in 0..4usize) {
        let flavour = [NATIVE, Flavour::FramePointers, Flavour::Separate, Flavour::Aarch64][flavour];
        prop_assert_eq!(analyse(flavour, &code, &[]).unwrap().at(START).map(|state| state.depth), Some(0));
    }
}
