//! Frames, and the markers that stand for what is not a function.

use super::{Interned, Language};
use serde::{Deserialize, Serialize};
use std::fmt::Write;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Machine code that the JIT shares between functions.
    Fragment,
    Native,
    Kernel,
    /// `[gc]`
    Collection,
    /// Any other marker that belongs with the VM's frames.
    Marker,
    /// A marker for what is missing among native frames.
    NativeMarker,
    /// What `--group-by` puts at the root. No recording has it.
    Group,
    /// A function of the VM's language. That includes those that the VM implements in C, such as BIFs.
    #[serde(untagged)]
    Function(Language),
}

impl Kind {
    /// That of the functions of a language. See [`Language::new`].
    pub const fn function(language: &str) -> Self {
        Self::Function(Language::new(language).expect("a language's name is a short word in lower case"))
    }

    /// Whether `--frames vm` keeps it.
    pub fn is_vm(self) -> bool {
        self.is_function() || matches!(self, Kind::Collection | Kind::Marker | Kind::Group)
    }

    /// Whether it is a function of the VM's language.
    pub fn is_function(self) -> bool {
        matches!(self, Kind::Function(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Location {
    pub file: Arc<str>,
    /// 0 if it is not known.
    pub line: u32,
}

/// Its texts are [`printable`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub kind: Kind,
    pub name: Arc<str>,
    pub location: Option<Location>,
}

pub const UNKNOWN: &str = "[unknown]";
pub const TRUNCATED: &str = "[truncated]";
/// At the root of a traced call that was not seen to return, whose weight is a lower bound.
pub const UNFINISHED: &str = "[unfinished]";
pub const COLLECTION: &str = "[gc]";
/// A process's signals and system tasks, which a scheduler handles between the process's own turns.
pub const SIGNALS: &str = "[signals]";
pub const DIRTY_IO: &str = "[dirty-io]";
pub const SCHEDULER: &str = "[scheduler]";
pub const BUSY_WAIT: &str = "[busy-wait]";
pub const PORT: &str = "[port]";
/// The VM's other threads: those that poll for I/O, run async jobs, or belong to a NIF.
pub const RUNTIME: &str = "[runtime]";
/// A Ruby thread that could run, but for the GVL.
pub const GVL: &str = "[gvl]";

impl Frame {
    /// A frame with no location.
    pub fn named(kind: Kind, name: &str) -> Self {
        Self { kind, name: printable(name).into(), location: None }
    }

    /// As every output spells it.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameId(pub u32);

/// Each distinct frame, once.
#[derive(Clone, Default)]
pub struct Frames(pub Interned<Frame>);

impl Frames {
    pub fn intern(&mut self, frame: Frame) -> FrameId {
        FrameId(self.0.insert_full(frame).0 as u32)
    }

    pub fn named(&mut self, kind: Kind, name: &str) -> FrameId {
        self.intern(Frame::named(kind, name))
    }

    pub fn get(&self, id: FrameId) -> &Frame {
        &self.0[id.0 as usize]
    }
}

/// Text from the target, with whatever could end a line, steer a terminal or break XML as `\x{..}`.
pub fn printable(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        let separator = matches!(character, '\u{2028}' | '\u{2029}');
        let noncharacter = matches!(character, '\u{fdd0}'..='\u{fdef}' | '\u{fffe}' | '\u{ffff}');
        if character.is_control() || separator || noncharacter {
            let _ = write!(result, "\\x{{{:X}}}", u32::from(character));
        } else {
            result.push(character);
        }
    }
    result
}
