//! The frames that stacks are made of. A frame is a function, or a *marker* such as `[gc]`, which says what kind of
//! work a sample was, or that something is missing.

use super::{Interned, Language};
use serde::{Deserialize, Serialize};
use std::fmt::Write;
use std::sync::Arc;

/// What a frame stands for. Captures store it by the names that docs/formats.md lists, so those must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Machine code that the JIT shares between functions.
    Fragment,
    /// A function in machine code in user space: of the VM itself, a library or an extension.
    Native,
    /// A function of the kernel.
    Kernel,
    /// The marker `[gc]`.
    Collection,
    /// Any other marker that belongs with the VM's frames.
    Marker,
    /// A marker for missing native frames.
    NativeMarker,
    /// The frame that `--group-by` puts at the root. It exists only while an output is written, never in a profile.
    Group,
    /// A function of the VM's language. That includes those that the VM implements in C, such as BIFs.
    /// It is serialized as the bare name of the language.
    #[serde(untagged)]
    Function(Language),
}

impl Kind {
    /// The kind of a language's functions. It panics on a name that [`Language::new`] refuses, so call it in a `const`.
    pub const fn function(language: &str) -> Self {
        Self::Function(Language::new(language).expect("a language's name is a short word in lower case"))
    }

    /// Whether `--frames vm` keeps frames of this kind.
    pub fn is_vm(self) -> bool {
        self.is_function() || matches!(self, Kind::Collection | Kind::Marker | Kind::Group)
    }

    /// Whether it is a function of the VM's language.
    pub fn is_function(self) -> bool {
        matches!(self, Kind::Function(_))
    }
}

/// A position in source code.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Location {
    pub file: Arc<str>,
    /// 0 if the line is not known.
    pub line: u32,
}

/// One entry of a stack. Whoever makes a frame passes its name and file through [`printable`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub kind: Kind,
    pub name: Arc<str>,
    pub location: Option<Location>,
}

/// Stands for a frame that could not be named.
pub const UNKNOWN: &str = "[unknown]";
/// Stands for frames that are missing from a stack.
pub const TRUNCATED: &str = "[truncated]";
/// At the root of a traced call that was not seen to return. The weight of that call is a lower bound.
pub const UNFINISHED: &str = "[unfinished]";
/// Garbage collection.
pub const COLLECTION: &str = "[gc]";
/// A process's signals and system tasks, which a scheduler handles between the process's own turns.
pub const SIGNALS: &str = "[signals]";
/// Work on a dirty I/O scheduler.
pub const DIRTY_IO: &str = "[dirty-io]";
/// A scheduler's own work, outside any process.
pub const SCHEDULER: &str = "[scheduler]";
/// A scheduler that spins while it waits for work.
pub const BUSY_WAIT: &str = "[busy-wait]";
/// A scheduler that runs a port.
pub const PORT: &str = "[port]";
/// The VM's other threads: those that poll for I/O, run async jobs, or belong to a NIF.
pub const RUNTIME: &str = "[runtime]";
/// A Ruby thread that could run, but for the GVL.
pub const GVL: &str = "[gvl]";
/// A process that is on a CPU, passing over messages that its `receive` does not match.
pub const MAILBOX_SCAN: &str = "[mailbox scan]";

// The markers of a wall-clock profile.
/// A process that waits for a message, or sleeps, and is in no call.
pub const RECEIVE: &str = "[receive]";
/// A process that waits for a scheduler.
pub const RUNNABLE: &str = "[runnable]";
/// A process that the VM holds back, as it does one that sends to a busy port or node.
pub const SUSPENDED: &str = "[suspended]";
/// A process that was running, where no sample of the timer is shown to be of the same moment.
pub const RUNNING: &str = "[running]";
/// A process that has a scheduler, whose thread the kernel has preempted or blocked.
pub const OFF_CPU: &str = "[off-cpu]";
/// A chain of calls has come back to a process that is in it.
pub const DEADLOCK: &str = "[deadlock]";
/// How the marker starts of a process that is in a call. The callee's own stack follows the marker.
const WAITING_ON: &str = "[waiting on ";

/// The marker of a process that is in a call to `callee`.
pub fn waiting_on(callee: &str) -> String {
    format!("{WAITING_ON}{callee}]")
}

impl Frame {
    /// A frame with no location.
    pub fn named(kind: Kind, name: &str) -> Self {
        Self { kind, name: printable(name).into(), location: None }
    }

    /// The callee's name, if this is a marker that [`waiting_on`] has made.
    pub fn callee(&self) -> Option<&str> {
        (self.kind == Kind::Marker).then_some(&self.name)?.strip_prefix(WAITING_ON)?.strip_suffix(']')
    }

    /// The frame as every output spells it. With `lines`, a known file and line follow the name.
    pub fn label(&self, lines: bool) -> String {
        match &self.location {
            Some(location) if lines && location.line != 0 => {
                format!("{} ({}:{})", self.name, location.file, location.line)
            }
            _ if self.kind == Kind::Kernel => format!("{}_[k]", self.name),
            _ => self.name.to_string(),
        }
    }
}

/// The index of a frame in [`Frames`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameId(pub u32);

/// A key that hashes as the [`Frame`] with the same fields does.
#[derive(Hash)]
struct Named<'a> {
    kind: Kind,
    name: &'a str,
    location: Option<Location>,
}

impl indexmap::Equivalent<Frame> for Named<'_> {
    fn equivalent(&self, frame: &Frame) -> bool {
        (self.kind, self.name, &self.location) == (frame.kind, &*frame.name, &frame.location)
    }
}

/// Each distinct frame, once.
#[derive(Clone, Default)]
pub struct Frames(pub Interned<Frame>);

impl Frames {
    /// The id of `frame`, which is added if it is new.
    pub fn intern(&mut self, frame: Frame) -> FrameId {
        FrameId(self.0.insert_full(frame).0 as u32)
    }

    /// Interns a frame with no location.
    pub fn named(&mut self, kind: Kind, name: &str) -> FrameId {
        // Markers are asked for at every sample, and this finds them with no allocation.
        let known = self.0.get_index_of(&Named { kind, name, location: None });
        known.map_or_else(|| self.intern(Frame::named(kind, name)), |index| FrameId(index as u32))
    }

    pub fn get(&self, id: FrameId) -> &Frame {
        &self.0[id.0 as usize]
    }
}

/// Makes text from the target safe to show. Each character that could end a line, steer a terminal, reorder the text
/// after it or break XML is written as `\x{..}`.
pub fn printable(text: &str) -> String {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return text.into();
    }
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        let separator = matches!(character, '\u{2028}' | '\u{2029}');
        let noncharacter = matches!(character, '\u{fdd0}'..='\u{fdef}' | '\u{fffe}' | '\u{ffff}');
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders || separator || noncharacter {
            let _ = write!(result, "\\x{{{:X}}}", u32::from(character));
        } else {
            result.push(character);
        }
    }
    result
}
