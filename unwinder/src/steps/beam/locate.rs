//! [`Step::Locate`]: from a thread's registers to its Erlang process and the top of that process's stack.
//!
//! "With the native stack" means a JIT that runs Erlang code with rsp as the Erlang stack pointer. A process's `stop`
//! is its saved stack pointer, and its heap and stack share the block from `heap` to `hend`.

use crate::beam::record::{flag, role};
use crate::beam::shrunk::Heap;
use crate::beam::{Config, Pattern, Ranges, Scheduler, Structures};
use crate::memory::{WORD, array_at, read_prefix};
use crate::registers::{self, TRACKED};
use crate::steps::native::push_frame;
use crate::walk::field;
use crate::{Fault, Memory, Span, Step, Stop, Walk};

/// The position of the bit `ERTS_PSFLG_FREE` in a process's state.
const FREE_BIT: u32 = 10;

/// How far past a call to C the walk looks for the code that takes the Erlang stack back.
const LOOKAHEAD_WORDS: usize = 16;

/// A scheduler's sleep flags when it has no work but is not yet asleep: `ERTS_SSI_FLG_SLEEPING | ERTS_SSI_FLG_WAITING`,
/// with no flag that says how it sleeps.
const WAITING_AWAKE: u32 = 9;

/// The positions of `ERTS_PSFLG_RUNNING_SYS` and `ERTS_PSFLG_DIRTY_RUNNING_SYS` in a process's state.
const RUNNING_SYS_BIT: u32 = 21;
const DIRTY_RUNNING_SYS_BIT: u32 = 30;

/// Finds what the sampled thread was doing, and prepares the scan of its process's stack if it has one.
#[inline(always)]
pub(crate) fn locate<M: Memory>(walk: &mut Walk, vm: &Config, ranges: &mut Ranges, memory: &M) -> Step {
    let result = find_stack(walk, vm, ranges, memory);
    next_step(walk, result)
}

/// Like [`locate`], for the process at the address `process`, which is not running and has all its state saved.
#[inline(always)]
pub(crate) fn locate_suspended<M: Memory>(
    walk: &mut Walk,
    vm: &Structures,
    ranges: &mut Ranges,
    process: u64,
    memory: &M,
) -> Step {
    let result = enter_suspended(walk, vm, ranges, process, memory);
    next_step(walk, result)
}

#[inline(always)]
fn enter_suspended<M: Memory>(
    walk: &mut Walk,
    vm: &Structures,
    ranges: &mut Ranges,
    process: u64,
    memory: &M,
) -> Result<Step, Stop> {
    note_roles(walk, vm, &Scheduler::default(), memory)?;
    copy_process(walk, vm, process, memory)?;
    enter_process(walk, vm, ranges, true, memory)
}

/// The next step. After an error, the record is sent as far as it got, with the reason.
#[inline(always)]
fn next_step(walk: &mut Walk, result: Result<Step, Stop>) -> Step {
    match result {
        Ok(step) => step,
        Err(stop) => {
            walk.record.header.vm_stop = stop.code();
            Step::Emit
        }
    }
}

#[inline(always)]
fn find_stack<M: Memory>(walk: &mut Walk, vm: &Config, ranges: &mut Ranges, memory: &M) -> Result<Step, Stop> {
    let structures = &vm.structures;
    if walk.native.left_native_code != 0 {
        check_for_jit_code(walk, structures, ranges, memory)?;
    }

    // While rsp is the Erlang stack pointer, only rbx leads to the thread's C stack.
    let in_jit_code = walk.record.header.has(flag::REACHED_JIT) && walk.record.header.native_frames == 0;
    let on_c_stack = if in_jit_code && structures.native_stack != 0 {
        walk.registers.tracked[registers::SPARE_A]
    } else {
        walk.first_sp
    };
    let Some(scheduler) = vm.scheduler::<M>(on_c_stack) else {
        return Ok(Step::Emit);
    };
    walk.record.header.flags |= scheduler.kind as u32;
    note_roles(walk, structures, scheduler, memory)?;

    let jit_pc = role_value::<M>(walk, role::JIT_PC);
    let scheduling = structures.process_main.contains(jit_pc);
    // The JIT's register for the process is preferred. It is right even where the scheduler's `current_process` is not:
    // in ETS match programs, and in exits.
    let mut process = walk.registers.tracked[registers::PROCESS];
    if scheduling || process == 0 || !walk.record.header.has(flag::REACHED_JIT) {
        process = match scheduler.current_process {
            0 => 0,
            field => memory.read_word(field).map_err(|Fault| Stop::ProcessUnreadable)?,
        };
    }
    if process == 0 {
        note_other_work(walk, structures, scheduler, memory);
        return Ok(Step::Place);
    }

    copy_process(walk, structures, process, memory)?;
    // Time in `process_main` is the scheduler's own, unless it is collecting the process or handling its signals.
    if scheduling && !walk.record.header.has(flag::COLLECTING | flag::SIGNALS) {
        return Ok(Step::Place);
    }
    let [bifs, nifs] = &structures.uses_current;
    let uses_current = scheduler.registers == 0 || bifs.contains(jit_pc) || nifs.contains(jit_pc);
    enter_process(walk, structures, ranges, uses_current, memory)
}

/// Sets the flag that says what a scheduler with no process is doing.
#[inline(always)]
fn note_other_work<M: Memory>(walk: &mut Walk, vm: &Structures, scheduler: &Scheduler, memory: &M) {
    let flags = &mut walk.record.header.flags;
    if scheduler.sleep_flags != 0 && memory.read_word(scheduler.sleep_flags).unwrap_or(0) as u32 == WAITING_AWAKE {
        *flags |= flag::WAITING_AWAKE;
    } else if vm.port_distance != 0 && memory.read_word(scheduler.current_process + vm.port_distance).unwrap_or(0) != 0
    {
        *flags |= flag::PORT;
    }
}

/// Copies the `Process` into the window, and sets the flags that follow from its state.
#[inline(always)]
fn copy_process<M: Memory>(walk: &mut Walk, vm: &Structures, process: u64, memory: &M) -> Result<(), Stop> {
    read_prefix(memory, process, &mut walk.window, vm.process_bytes / WORD).map_err(|Fault| Stop::ProcessUnreadable)?;
    walk.record.header.vm.beam_mut().identity.address = process;
    let state = field::<M>(walk, vm.process_state) >> (vm.process_state % WORD * 8);
    if state & vm.collecting_bit != 0 {
        walk.record.header.flags |= flag::COLLECTING;
    }
    // Normal and dirty schedulers use different bits of the state. The bit's position is computed from `is_dirty`,
    // which is 1 or 0, since a branch here would double the verifier's paths.
    let is_dirty = M::opaque(u64::from(walk.record.header.flags / flag::DIRTY_SCHEDULER % 2)) as u32;
    let running_sys = state.wrapping_shr(RUNNING_SYS_BIT + is_dirty * (DIRTY_RUNNING_SYS_BIT - RUNNING_SYS_BIT));
    walk.record.header.flags |= M::opaque(running_sys % 2) as u32 * flag::SIGNALS;
    Ok(())
}

/// Takes what the other steps need from the copied `Process`.
#[inline(always)]
fn enter_process<M: Memory>(
    walk: &mut Walk,
    vm: &Structures,
    ranges: &mut Ranges,
    uses_current: bool,
    memory: &M,
) -> Result<Step, Stop> {
    if uses_current {
        // If this read fails, `current` stays zeros, which name no function.
        let _ = memory.read_words(field::<M>(walk, vm.process_current), &mut walk.record.header.vm.beam_mut().current);
    }
    walk.record.header.flags |= flag::PROCESS;
    set_role::<M>(walk, role::SAVED_PC, field::<M>(walk, vm.process_i));
    note_identity::<M>(walk, vm);
    if walk.record.header.vm.beam().epoch == 0 {
        read_code_index(walk, vm, ranges, memory)?;
    }
    choose_stack_pointer(walk, vm, memory);
    Ok(if walk.cursors.beam.identity.registration | walk.cursors.beam.identity.dictionary == 0 {
        Step::Scan
    } else {
        Step::Identify
    })
}

/// Copies what the `Process` in the window says about its identity, and the pointers that [`Step::Identify`] follows.
#[inline(always)]
fn note_identity<M: Memory>(walk: &mut Walk, vm: &Structures) {
    // A mask that clears a field whose offset is 0, which means not known. A branch here would double the verifier's
    // paths.
    let known = |offset: u64| (M::opaque(offset.wrapping_neg()) as i64 >> 63) as u64;
    walk.record.header.vm.beam_mut().reductions =
        field::<M>(walk, vm.process_reductions) & known(vm.process_reductions);
    walk.cursors.beam.identity.registration =
        field::<M>(walk, vm.process_registration) & known(vm.process_registration);
    // At the end of an exit the heap is freed before the dictionary that points into it. `has_heap` is a mask that
    // drops the dictionary of such a process.
    let state = field::<M>(walk, vm.process_state) >> (vm.process_state % WORD * 8);
    let has_heap = M::opaque(state >> FREE_BIT & 1).wrapping_sub(1);
    walk.cursors.beam.identity.dictionary =
        field::<M>(walk, vm.process_dictionary) & known(vm.process_dictionary) & has_heap;
    for index in 0..3 {
        walk.record.header.vm.beam_mut().identity.initial[index] =
            field::<M>(walk, vm.process_initial + index as u64 * WORD);
    }
    let (identity, zero) = (&mut walk.record.header.vm.beam_mut().identity, M::opaque(0));
    identity.id = walk.window[0];
    (identity.name, identity.dictionary_call[0], identity.label) = (zero, zero, zero);
}

/// Sets [`flag::REACHED_JIT`] if the native walk ended in the JIT's code. Any other address becomes a last native
/// frame, in an unknown mapping.
#[inline(always)]
fn check_for_jit_code<M: Memory>(
    walk: &mut Walk,
    vm: &Structures,
    ranges: &mut Ranges,
    memory: &M,
) -> Result<(), Stop> {
    let pc = walk.registers.pc;
    if !vm.fragments.contains(pc) && !vm.stubs.contains(pc) {
        read_code_index(walk, vm, ranges, memory)?;
        if ranges.find::<M>(pc).is_none() {
            ranges.invalidate();
            push_frame::<M>(&mut walk.record, pc);
            walk.record.header.native_stop = Stop::UnknownMapping.code();
            return Ok(());
        }
    }
    walk.record.header.flags |= flag::REACHED_JIT;
    Ok(())
}

/// Refreshes the copy of the module ranges, and puts the purge epoch in the record.
#[inline(always)]
fn read_code_index<M: Memory>(walk: &mut Walk, vm: &Structures, ranges: &mut Ranges, memory: &M) -> Result<(), Stop> {
    let header = &mut walk.record.header;
    let epoch = ranges.refresh(vm, header.serial, header.time_ns, memory);
    header.vm.beam_mut().epoch = epoch.map_err(|Fault| Stop::CodeIndexUnreadable)?;
    Ok(())
}

/// Starts the record's pointers with the code addresses that are not on the Erlang stack: one for each [`role`].
#[inline(always)]
fn note_roles<M: Memory>(walk: &mut Walk, vm: &Structures, scheduler: &Scheduler, memory: &M) -> Result<(), Stop> {
    let reached = walk.record.header.has(flag::REACHED_JIT);
    let depth = scheduler.registers.wrapping_sub(walk.registers.sp);
    // Three words around the start of the scheduler's registers: the oldest word on JIT code's C stack, and then the
    // fields `runtime_stack` and `TMP_MEM[0]`.
    let mut around = [M::opaque(0); 3];
    let is_needed = !reached
        || (depth != 0 && scheduler.stack.contains(walk.registers.sp))
        || vm.breakpoint.contains(walk.registers.pc);
    if scheduler.registers != 0 && is_needed {
        memory.read_words(scheduler.registers - WORD, &mut around).map_err(|Fault| Stop::NativeStackUnreadable)?;
        walk.record.header.vm.beam_mut().machine_depth = depth;
        walk.record.header.vm.beam_mut().saved_machine_depth = scheduler.registers.wrapping_sub(around[1]);
    }
    // With the native stack every call to C starts from the same rsp, so its return address is
    // known even when unwinding failed.
    let jit_pc = match (reached, vm.native_stack) {
        (true, _) => walk.registers.pc,
        (false, 0) => 0,
        (false, _) => around[0],
    };
    walk.record.header.vm.beam_mut().pointers = role::COUNT as u32;
    walk.cursors.beam.place.reset(M::opaque(0));
    set_role::<M>(walk, role::JIT_PC, jit_pc);
    set_role::<M>(walk, role::OUTERMOST_RETURN, around[0]);
    set_role::<M>(walk, role::SAVED_PC, 0);
    // A mask: all ones without the native stack, where these registers may hold return addresses. With it the mask is
    // 0, and `SPARE_A` gets `TMP_MEM[0]` instead, which is `role::TRACED`.
    let register_mask = vm.native_stack.wrapping_sub(1);
    set_role::<M>(walk, role::LINK, walk.registers.tracked[registers::LINK] & register_mask);
    set_role::<M>(
        walk,
        role::SPARE_A,
        walk.registers.tracked[registers::SPARE_A] & register_mask | around[2] & !register_mask,
    );
    set_role::<M>(walk, role::SPARE_B, walk.registers.tracked[registers::SPARE_B] & register_mask);
    Ok(())
}

/// The two words in the record of the pointer with this [`role`].
#[inline(always)]
fn role_words<M: Memory>(walk: &mut Walk, role: usize) -> Option<&mut [u64; 2]> {
    let record = &mut walk.record;
    array_at::<M, _, 2>(&mut record.words, record.header.vm_start() + 2 * role as u64)
}

#[inline(always)]
fn set_role<M: Memory>(walk: &mut Walk, role: usize, address: u64) {
    if let Some(words) = role_words::<M>(walk, role) {
        *words = [address, M::opaque(0)];
    }
}

#[inline(always)]
fn role_value<M: Memory>(walk: &mut Walk, role: usize) -> u64 {
    role_words::<M>(walk, role).map_or(0, |words| words[0])
}

/// Decides where the top of the Erlang stack is, and points the scan at it.
///
/// There are three candidates: rsp, the register in which the JIT keeps the stack pointer, and the process's `stop`.
/// Only one need be right, and each of the others may be left over from any earlier moment.
#[inline(always)]
fn choose_stack_pointer<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) {
    let stop = field::<M>(walk, vm.process_stop);
    // The JIT stores `htop` and `stop` as a pair, so one is just before the other.
    let heap_top = field::<M>(walk, vm.process_stop.wrapping_sub(WORD));
    let hend = field::<M>(walk, vm.process_hend);
    let block = Span { start: field::<M>(walk, vm.process_heap), end: hend.wrapping_add(1) };
    let header = &walk.record.header;
    let reached = header.has(flag::REACHED_JIT) && !vm.process_main.contains(walk.registers.pc);
    let in_jit_code = reached && header.native_frames == 0;
    let register = match walk.registers.tracked.get(M::opaque(vm.stack_register) as usize % TRACKED.next_power_of_two())
    {
        Some(&register) if reached => register,
        _ => 0,
    };

    let (top, source) = if in_jit_code && vm.native_stack != 0 && block.contains(walk.registers.sp) {
        (walk.registers.sp, flag::FROM_NATIVE_STACK)
    } else if register == stop {
        (stop, flag::FROM_STOP | flag::FROM_REGISTER)
    } else if block.contains(register) && ((in_jit_code && vm.native_stack == 0) || register_is_right(walk, vm, memory))
    {
        (register, flag::FROM_REGISTER)
    } else {
        (stop, flag::FROM_STOP)
    };
    // `REGISTER_LOST` if `register` is 0, without a branch.
    let lost = (M::opaque(register.wrapping_sub(1) & !register) >> 63) as u32 * flag::REGISTER_LOST;
    walk.record.header.flags |= source | lost;
    let stack_bytes = hend.wrapping_sub(top);
    walk.record.header.vm.beam_mut().stack_words = stack_bytes / WORD;
    let heap_bytes = heap_top.wrapping_sub(block.start);
    walk.cursors.beam.scan.heap =
        Heap { start: block.start, used: heap_bytes.wrapping_add(stack_bytes), root: vm.normal_exit };
    if block.contains(top) {
        walk.cursors.beam.scan.reset::<M>(top, hend);
    } else {
        // A collection stores the new `stop`, frees the old heap, and only then stores `hend`. So the stack's end is
        // not known, and the scan is given up to 1 MiB.
        walk.record.header.flags |= flag::OPEN_ENDED;
        walk.cursors.beam.scan.reset::<M>(top, top.wrapping_add(1 << 20));
    }
}

/// Whether the register, and not `stop`, is the true Erlang stack pointer during this call to C. The machine code after
/// the call shows which of the two the JIT will use. This overwrites the window.
#[inline(always)]
fn register_is_right<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> bool {
    let Some(code) = walk.window.first_chunk_mut::<LOOKAHEAD_WORDS>() else {
        return false;
    };
    if memory.read_words(walk.registers.pc, code).is_ok() {
        for index in 0..LOOKAHEAD_WORDS - 1 {
            let (mut ahead, mut next) = (code[index], code[index + 1]);
            for _ in 0..WORD {
                let matches = |[first, second]: &[Pattern; 2]| {
                    let differs = |pattern: &Pattern| u64::from((ahead as u32 & pattern.mask) ^ pattern.bits);
                    // The product is 0 if either pattern matches, which takes one branch and not two.
                    M::opaque(differs(first) * differs(second)) == 0
                };
                if matches(&vm.stop_patterns) {
                    return false;
                }
                if matches(&vm.register_patterns) {
                    return true;
                }
                (ahead, next) = (ahead >> 8 | next << 56, next >> 8);
            }
        }
    }
    // No pattern was found nearby. The long sequences are those that may collect garbage. With the native stack they
    // use `stop`; without it the register stays right unless a collection did move the stack.
    vm.native_stack == 0
}
