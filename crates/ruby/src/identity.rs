//! Says which Ruby thread a sample is from. In a profile, a Ruby thread has the place of an Erlang process.

use crate::objects::decode;
use crate::resolve::{RubyVm, control_frames};
use crate::threads::thread_pid;
use beamsight_process::Memory;
use beamsight_profile::{Process, printable};
use beamsight_runtime::RawSample;
use beamsight_unwinder::ruby::{Head, flag};

impl RubyVm {
    /// The thread's initial call is the file and first line of its oldest Ruby code. That is how `Thread#inspect` tells
    /// apart threads that have no name.
    pub(crate) fn identify_thread(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process {
        let head = raw.header.vm.ruby();
        let oldest_frame = control_frames(raw).rev().find(|frame| frame.iseq != 0);
        let oldest_code = oldest_frame.and_then(|frame| self.code_of(frame, raw, memory));
        let label = raw.header.has(flag::MAIN_THREAD).then(|| "main".into());
        Process {
            pid: raw.header.has(flag::THREAD).then(|| thread_pid(head.thread)),
            name: thread_name(head).map(|name| printable(&decode(name)).into()),
            label: label.clone(),
            label_shape: label,
            initial_call: oldest_code
                .and_then(|code| Some(format!("{}:{}", code.path.as_ref()?, code.lines.first()?).into())),
        }
    }
}

/// The bytes of the thread's name, if it has one. The record has room only for the start of a long name, so a last
/// character that was cut in two is dropped.
pub(crate) fn thread_name(head: &Head) -> Option<&[u8]> {
    let buffer = object::pod::bytes_of_slice(&head.name);
    let name = buffer.get(..head.name_length as usize).filter(|name| !name.is_empty())?;
    Some(match str::from_utf8(name) {
        Err(error) if error.error_len().is_none() && name.len() == buffer.len() => &name[..error.valid_up_to()],
        _ => name,
    })
}
