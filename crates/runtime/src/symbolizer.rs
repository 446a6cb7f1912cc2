//! Turns a raw record into its stack in user space: the VM's frames at the root, and native frames on top of them.

use crate::{Context, RawSample, Vm, VmStack, Walker};
use beamsight_native::NativeCode;
use beamsight_process::{BlockedThread, Mappings, Memory};
use beamsight_profile::{FrameId, Frames, Kind, TRUNCATED};
use beamsight_unwinder::registers::FRAME;
use beamsight_unwinder::{Stop, WalkConfig};

/// All that it takes to name the user-space addresses of one VM.
pub struct Symbolizer {
    pub vm: Box<dyn Vm>,
    /// The files that the VM has mapped as code, with their symbols and unwind tables.
    pub native: NativeCode,
    /// The VM's address space, as it was last read.
    pub mappings: Mappings,
}

/// A sample's stack, with names.
#[derive(Clone)]
pub struct Stack {
    /// Root first.
    pub frames: Vec<FrameId>,
    /// Why the walk ended early, if it did.
    pub stop: Option<Stop>,
    /// See [`VmStack::in_process`].
    pub in_process: bool,
}

impl Symbolizer {
    /// The result knows no native code until [`NativeCode::update`] has been called.
    pub fn new(vm: Box<dyn Vm>, mappings: Mappings) -> Self {
        let mut native = NativeCode::default();
        native.jit_symbols.is_written_by_vm = vm.info().is_own_perf_map_entry;
        Self { vm, native, mappings }
    }

    /// What the walk needs to know of this VM. The caller fills in the serial number.
    pub fn walk_config(&self) -> Box<WalkConfig> {
        let mut config = Box::<WalkConfig>::default();
        config.kind = self.vm.info().walk;
        config.follows_forks = self.vm.info().forks_workers.into();
        self.native.describe(&mut config.mappings);
        self.vm.configure(&mut config, &self.native, &self.mappings);
        config
    }

    /// Walks the stack of a thread that is blocked or stopped.
    ///
    /// `/proc` shows only the thread's program counter and stack pointer. The unwind rules of code that is built with
    /// frame pointers also need the frame pointer, so the walk ends at the first such function, unless one of its
    /// callees saved that register. The frame pointer is then worked out from that function's code, and the walk is run
    /// again.
    pub fn blocked_sample(&self, walker: &mut Walker, memory: &dyn Memory, thread: &BlockedThread) -> RawSample {
        let mut raw = walker.thread(memory, &self.native, thread.registers, thread.thread_pointer);
        let last = walker.last_registers();
        // On aarch64 a function that calls nothing keeps its return address in a register, and nowhere else.
        let lacks_link = raw.native.len() == 1 && last.pc == 0;
        let lacks_frame = raw.header.native_stop == Stop::UnsupportedRule.code() && last.tracked[FRAME] == 0;
        // Every frame but the first is at a return address, whose call is one byte before.
        let address = last.pc.wrapping_sub(u64::from(raw.native.len() > 1));
        if lacks_frame && let Some(frame_pointer) = self.native.frame_pointer(memory, address, last.sp) {
            let mut registers = thread.registers;
            registers.tracked[FRAME] = frame_pointer;
            let again = walker.thread(memory, &self.native, registers, thread.thread_pointer);
            // If the second walk also ends early, the frame pointer may be wrong, and so may the frames that it gave.
            if again.header.native_stop == 0 {
                return again;
            }
        }
        if lacks_link || lacks_frame {
            raw.header.native_stop = Stop::RestingRegisters.code();
        }
        raw
    }

    /// Names the VM's frames and the native frames of `raw`, and interns them in `frames`. The caller adds the
    /// kernel's.
    pub fn resolve(&mut self, raw: &RawSample, memory: &dyn Memory, frames: &mut Frames) -> Stack {
        let context = &mut Context { memory, mappings: &self.mappings, native: &self.native, frames };
        let VmStack { frames: mut stack, native_frames, stop, in_process } = self.vm.resolve(raw, context);
        stack.reverse();
        // If the VM drops the outermost native frames anyway, it does not matter that the walk failed among them.
        let native_stop = Stop::from_code(raw.header.native_stop).filter(|_| native_frames == raw.native.len());
        if native_stop.is_some() && stack.last().is_none_or(|&last| &*frames.get(last).name != TRUNCATED) {
            stack.push(frames.named(Kind::NativeMarker, TRUNCATED));
        }
        for &address in raw.native[..native_frames].iter().rev() {
            self.native.push_frames(address, frames, &mut stack);
        }
        // The VM's stack pointer comes from unwinding C. So if both failed, the failure in C is the cause to report.
        let stop = if stop == Some(Stop::StackPointerUnproved) { native_stop.or(stop) } else { stop.or(native_stop) };
        Stack { frames: stack, stop, in_process }
    }
}
