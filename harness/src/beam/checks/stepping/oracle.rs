//! Steps a stopped thread to where its callers are plain to see, and compares.

use super::NAME;
use super::tracee::Tracee;
use crate::beam::replay::Replay;
use crate::checks::{Check, Fault};
use crate::inspector::Inspector;
use anyhow::{Context, Result};
use beamsight_profile::Frame;
use beamsight_unwinder::registers::Registers;
use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const SAMPLES: u64 = 600;
const PATIENCE: Duration = Duration::from_secs(40);
const MAX_STEPS: usize = 20_000;

/// What the oracle knows of the VM, all of it from its mappings and from watching it run.
struct Oracle {
    memory: File,
    jit: Vec<Range<u64>>,
    /// The fragments and stubs, which precede the first module. `None` until a call to C has been seen.
    shared_code: Option<Range<u64>>,
    /// For each thread, where its calls from JIT code to C leave their return address.
    return_slots: HashMap<u32, u64>,
}

/// What the sample's stack must have been.
struct Truth {
    /// Leaf first.
    callers: Vec<u64>,
    /// The running function's addresses that were passed. Empty if control never came back to it.
    passed: Vec<u64>,
}

impl Truth {
    /// Whether `functions`, root first, are exactly the callers with their lines, then the running function, and then
    /// at most a BIF.
    fn agrees_with(&self, functions: &[Frame], inspector: &mut Inspector) -> bool {
        let callers = self.callers.iter().rev().map(|&address| inspector.frame_at(address - 1));
        let Some(callers) = callers.collect::<Option<Vec<_>>>() else { return false };
        let mut was_passed = |frame: &Frame| {
            self.passed.iter().any(|&address| inspector.frame_at(address).is_some_and(|it| it.name == frame.name))
        };
        let above = match functions.strip_prefix(&callers[..]) {
            Some(above) if self.passed.is_empty() => above,
            Some([running, above @ ..]) if was_passed(running) => above,
            _ => return false,
        };
        matches!(above, [] | [Frame { location: None, .. }])
    }
}

pub(super) fn check(pid: u32, fault: Option<Fault>) -> Result<Check> {
    let mut inspector = Inspector::attach(pid, fault)?;
    let mut oracle = Oracle::new(pid)?;
    let (start, mut good, mut total, mut wrong) = (Instant::now(), 0, 0, Vec::new());
    while total < SAMPLES && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(700));
        let Some(thread) = running_scheduler(pid, total as usize) else { continue };
        let tracee = Tracee::stop(thread)?;
        let (mut functions, stop) = inspector.walk(registers(&tracee)?);
        functions.retain(|frame| frame.kind.is_function());
        let Some(truth) = oracle.truth(thread, &tracee)? else { continue };
        let agrees = truth.agrees_with(&functions, &mut inspector);
        // Past its limit a stack is cut by design.
        if truth.callers.len() <= 1024 {
            (good, total) = (good + u64::from(agrees), total + 1);
        }
        if !agrees && wrong.len() < 5 {
            let leaf = Vec::from_iter(functions.iter().rev().take(5).map(|frame| frame.label(true)));
            let (found, callers) = (functions.len(), truth.callers.len());
            wrong.push(format!("{leaf:?}, {found} functions, against {callers} callers; {stop:?}"));
        }
    }
    Ok(Check::ratio(NAME, good, total, 0.995, wrong))
}

/// Steps the VM's running process, and takes a sample at each of `count` instructions in JIT code.
pub fn snapshot(pid: u32, count: usize) -> Result<Replay> {
    let (inspector, oracle) = (Inspector::attach(pid, None)?, Oracle::new(pid)?);
    let mut snapshot = Replay::new(&inspector);
    let tracee = Tracee::stop(running_scheduler(pid, 0).context("no scheduler is running")?)?;
    for _ in 0..count {
        tracee.step()?;
        while !oracle.in_jit(registers(&tracee)?.pc) {
            tracee.step()?;
        }
        snapshot.add(&inspector, registers(&tracee)?).context("the VM cannot be read")?;
    }
    Ok(snapshot)
}

fn registers(tracee: &Tracee) -> Result<Registers> {
    tracee.registers().map(|words| Registers::from_x86_64(|index| words[index]))
}

fn running_scheduler(pid: u32, turn: usize) -> Option<u32> {
    let is_running = |thread: &u32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/task/{thread}/stat")).unwrap_or_default();
        stat.contains("_scheduler) R") || (stat.contains("(erts_sched_") && stat.contains(") R"))
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    let running: Vec<u32> =
        threads.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_running).collect();
    running.get(turn % running.len().max(1)).copied()
}

/// Every function starts with a jump over the call that tracing would switch on.
fn is_prologue(code: &[u8]) -> bool {
    matches!(code, [0xeb, 6, _, 0xe8, ..])
}

/// `call rel32` or `call r/m`, perhaps after a REX prefix.
fn is_call(code: &[u8]) -> bool {
    match code {
        [0x40..=0x4f, rest @ ..] => is_call(rest),
        [0xe8, ..] => true,
        [0xff, operand, ..] => operand >> 3 & 7 == 2,
        _ => false,
    }
}

impl Oracle {
    fn new(pid: u32) -> Result<Self> {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let range = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
        };
        let jit =
            maps.lines().filter(|line| line.contains(" r-xs ") || line.contains(" rwxp ")).filter_map(range).collect();
        Ok(Self {
            memory: File::open(format!("/proc/{pid}/mem"))?,
            jit,
            shared_code: None,
            return_slots: HashMap::new(),
        })
    }

    fn bytes(&self, address: u64) -> Result<[u8; 8]> {
        let mut bytes = [0; 8];
        self.memory.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    fn in_jit(&self, address: u64) -> bool {
        self.jit.iter().any(|range| range.contains(&address))
    }

    /// Steps from JIT code into C, to see where the return address goes.
    fn learn(&mut self, thread: u32, tracee: &Tracee) -> Result<()> {
        let mut now = registers(tracee)?;
        for _ in 0..MAX_STEPS * usize::from(self.in_jit(now.pc)) {
            tracee.step()?;
            now = registers(tracee)?;
            if !self.in_jit(now.pc) {
                // The JIT aligns the C stack to 64 bytes, and the call has pushed 8 more. Any other rsp means that a
                // fragment has words of its own there, so the slot is left for this thread's next sample to learn.
                self.return_slots.extend((now.sp % 64 == 56).then_some((thread, now.sp)));
                break;
            }
        }
        // A module starts with its number of functions. The block that does not starts with the shared code.
        for block in &self.jit {
            let mut words =
                (block.start..block.end).step_by(8).take(8192).filter_map(|at| Some((at, self.bytes(at).ok()?)));
            let start =
                words.find(|(_, word)| *word != [0; 8]).filter(|(_, word)| u64::from_le_bytes(*word) >> 20 != 0);
            if let Some((first, _)) = start.and_then(|_| words.find(|(_, code)| is_prologue(code))) {
                self.shared_code = Some(block.start..first);
            }
        }
        Ok(())
    }

    /// `None` if the thread was not running a process, or the process yields or raises first.
    fn truth(&mut self, thread: u32, tracee: &Tracee) -> Result<Option<Truth>> {
        let (Some(&return_slot), Some(shared)) = (self.return_slots.get(&thread), self.shared_code.clone()) else {
            return self.learn(thread, tracee).map(|()| None);
        };
        let in_module = |address| self.in_jit(address) && !shared.contains(&address);
        // The address of the last instruction, and whether the running function is in a call.
        let (mut previous, mut calling, mut passed) = (None, false, Vec::new());
        for step in 0..MAX_STEPS {
            let now = registers(tracee)?;
            if !self.in_jit(now.pc) {
                let back = u64::from_le_bytes(self.bytes(return_slot)?);
                if !self.in_jit(back) || !tracee.run_to(back)? {
                    return Ok(None);
                }
                previous = None;
                continue;
            }
            let code = self.bytes(now.pc)?;
            let last = previous.map(|address| self.bytes(address)).transpose()?;
            let from_module = previous.is_some_and(in_module);
            if in_module(now.pc) {
                // A fragment that does not return, but jumps into a module, is resuming or catching.
                if !from_module && last.is_some_and(|last| last[0] != 0xc3) {
                    return Ok(None);
                }
                passed.push(now.pc);
                calling &= from_module;
                let at_entry = step > 0 && now.pc % 8 == 0 && is_prologue(&code);
                if at_entry || code[0] == 0xc3 {
                    let mut callers = self.scan(now.sp, &shared)?;
                    // The call that entered this function is the sampled function's own.
                    callers.drain(..usize::from(at_entry && calling));
                    return Ok(Some(Truth { callers, passed }));
                }
                // A call may go on through a veneer or a fun's trampoline, and so may one that the sample caught.
                let is_veneer =
                    matches!(code, [0xe9, ..] | [0x40, 0xe9, ..]) && !in_module(self.jump_target(now.pc, &code));
                calling |= is_call(&code) || (step == 0 && is_veneer);
            } else if from_module && !calling {
                return Ok(None);
            }
            previous = Some(now.pc);
            tracee.step()?;
        }
        Ok(None)
    }

    fn jump_target(&self, pc: u64, code: &[u8; 8]) -> u64 {
        let start = 1 + usize::from(code[0] == 0x40);
        let distance = i32::from_le_bytes(code[start..start + 4].try_into().unwrap_or_default());
        (pc + start as u64 + 4).wrapping_add_signed(distance.into())
    }

    /// The code addresses from `top` to the one that ends every stack, which is in the shared code.
    fn scan(&self, top: u64, shared: &Range<u64>) -> Result<Vec<u64>> {
        let mut callers = Vec::new();
        for address in (top..).step_by(8) {
            let word = u64::from_le_bytes(self.bytes(address).context("the stack has no end")?);
            if word % 4 == 0 && shared.contains(&word) {
                break;
            }
            callers.extend((word % 4 == 0 && self.in_jit(word)).then_some(word));
        }
        Ok(callers)
    }
}
