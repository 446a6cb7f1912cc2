//! From a raw record to its stack in user space: the VM's frames, and then native ones.

use crate::{Context, Vm, VmStack};
use crate::{RawSample, Walker};
use beamsight_native::{Libraries, NativeCode};
use beamsight_process::{BlockedThread, Mappings, Memory};
use beamsight_profile::{FrameId, Frames, Kind, TRUNCATED};
use beamsight_unwinder::registers::FRAME;
use beamsight_unwinder::{Stop, WalkConfig};

pub struct Symbolizer {
    pub vm: Box<dyn Vm>,
    pub native: NativeCode,
    pub mappings: Mappings,
}

#[derive(Clone)]
pub struct Stack {
    /// Root first.
    pub frames: Vec<FrameId>,
    pub stop: Option<Stop>,
    /// Whether it is the work of an Erlang process or a Ruby thread.
    pub in_process: bool,
}

impl Symbolizer {
    pub fn new(vm: Box<dyn Vm>, mappings: Mappings) -> Self {
        let mut native = NativeCode::default();
        native.foreign.is_vms_own = vm.info().is_own_perf_map_entry;
        Self { vm, native, mappings }
    }

    /// All that the walk needs to know.
    pub fn walk_config(&self) -> Box<WalkConfig> {
        let mut config = Box::<WalkConfig>::default();
        config.kind = self.vm.info().walk;
        config.follows_forks = self.vm.info().forks_workers.into();
        self.native.describe(&mut config.mappings);
        self.vm.configure(&mut config, &self.native, &self.mappings);
        config
    }

    /// The record of a thread that is blocked or stopped.
    ///
    /// `/proc` shows only its program counter and stack pointer. The unwind rules of code that is built with
    /// frame pointers also need the frame pointer, so the walk ends at the first such function, unless one that
    /// it called saved the register. That function's code then gives the value, and the walk is run again.
    pub fn blocked_sample(
        &self,
        walker: &mut Walker,
        memory: &dyn Memory,
        libraries: &Libraries,
        thread: &BlockedThread,
    ) -> RawSample {
        let mut raw = walker.thread(memory, libraries, thread.registers, thread.thread_pointer);
        let last = walker.last_registers();
        // On aarch64 a function that calls nothing keeps its return address in a register, and nowhere else.
        let lacks_link = raw.native.len() == 1 && last.pc == 0;
        let lacks_frame = raw.header.native_stop == Stop::UnsupportedRule.code() && last.tracked[FRAME] == 0;
        // Every frame but the first is at a return address, whose call is one byte before.
        let address = last.pc.wrapping_sub(u64::from(raw.native.len() > 1));
        if lacks_frame && let Some(frame_pointer) = self.native.frame_pointer(memory, address, last.sp) {
            let mut registers = thread.registers;
            registers.tracked[FRAME] = frame_pointer;
            let again = walker.thread(memory, libraries, registers, thread.thread_pointer);
            // A value that leads nowhere may be wrong, and so may the frames that it gave.
            if again.header.native_stop == 0 {
                return again;
            }
        }
        if lacks_link || lacks_frame {
            raw.header.native_stop = Stop::RestingRegisters.code();
        }
        raw
    }

    pub fn resolve(&mut self, raw: &RawSample, memory: &dyn Memory, frames: &mut Frames) -> Stack {
        let context = &mut Context { memory, mappings: &self.mappings, native: &self.native, frames };
        let VmStack { frames: mut stack, native_frames, stop, in_process } = self.vm.resolve(raw, context);
        stack.reverse();
        // A gap among the frames that only start the thread is no loss.
        let native_stop = Stop::from_code(raw.header.native_stop).filter(|_| native_frames == raw.native.len());
        if native_stop.is_some() && stack.last().is_none_or(|&last| &*frames.get(last).name != TRUNCATED) {
            stack.push(frames.named(Kind::NativeMarker, TRUNCATED));
        }
        stack.extend(raw.native[..native_frames].iter().rev().map(|&address| self.native.frame(address, frames)));
        // Failing to unwind C is the cause when the Erlang stack is lost too.
        let stop = if stop == Some(Stop::StackPointerUnproved) { native_stop.or(stop) } else { stop.or(native_stop) };
        Stack { frames: stack, stop, in_process }
    }
}
