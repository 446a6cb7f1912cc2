//! From a raw record to its stack in user space: the VM's frames, and then native ones.

use crate::native::{Libraries, NativeCode};
use crate::profile::{FrameId, Frames, Kind, TRUNCATED};
use crate::runtime::{Context, Runtime, Thread};
use crate::sample::{Raw, Walker};
use crate::target::{Mappings, RestingThread, Source};
use beamsight_unwinder::registers::FRAME;
use beamsight_unwinder::{Span, Stop, Subject};

pub(crate) struct Resolver {
    pub runtime: Box<dyn Runtime>,
    pub native: NativeCode,
    pub mappings: Mappings,
}

#[derive(Clone)]
pub(crate) struct Stack {
    /// Root first.
    pub frames: Vec<FrameId>,
    pub stop: Option<Stop>,
    /// Whether it is the work of an Erlang process or a Ruby thread.
    pub in_process: bool,
    /// The addresses behind the frames of Erlang functions, leaf first.
    #[cfg_attr(not(feature = "proof"), expect(dead_code, reason = "only oracles compare addresses"))]
    pub addresses: Vec<u64>,
}

impl Resolver {
    pub fn new(runtime: Box<dyn Runtime>, mappings: Mappings) -> Self {
        Self { runtime, native: NativeCode::default(), mappings }
    }

    /// All that the walk needs to know.
    pub fn describe(&self) -> Box<Subject> {
        let mut subject = Box::<Subject>::default();
        subject.runtime = self.runtime.kind();
        self.native.describe(&mut subject.mappings);
        self.runtime.describe(&mut subject, &self.native);
        let first = Some(subject.beam.structures.fragments.start).filter(|&address| self.mappings.is_jit_code(address));
        let region = first.and_then(|address| self.mappings.find(address));
        subject.compiled = region.map_or(Span::default(), |region| Span { start: region.start, end: region.end });
        subject
    }

    /// The record of a thread that is blocked or stopped.
    ///
    /// `/proc` shows only its program counter and stack pointer. The unwind rules of code that is built with
    /// frame pointers also need the frame pointer, so the walk ends at the first such function, unless one that
    /// it called saved the register. That function's code then gives the value, and the walk is run again.
    pub fn resting_record(
        &self,
        walker: &mut Walker,
        memory: &dyn Source,
        libraries: &Libraries,
        thread: &RestingThread,
    ) -> Raw {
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

    pub fn resolve(&mut self, raw: &Raw, memory: &dyn Source, frames: &mut Frames) -> Stack {
        let context = &mut Context { memory, mappings: &self.mappings, native: &self.native, frames };
        let Thread { frames: mut stack, native_frames, stop, in_process, addresses } =
            self.runtime.resolve(raw, context);
        stack.reverse();
        // A gap among the frames that only start the thread is no loss.
        let native_stop = Stop::from_code(raw.header.native_stop).filter(|_| native_frames == raw.native.len());
        if native_stop.is_some() && stack.last().is_none_or(|&last| &*frames.get(last).name != TRUNCATED) {
            stack.push(frames.named(Kind::NativeMarker, TRUNCATED));
        }
        stack.extend(raw.native[..native_frames].iter().rev().map(|&address| self.native.frame(address, frames)));
        // Failing to unwind C is the cause when the Erlang stack is lost too.
        let stop = if stop == Some(Stop::StackPointerUnproved) { native_stop.or(stop) } else { stop.or(native_stop) };
        Stack { frames: stack, stop, in_process, addresses }
    }
}
