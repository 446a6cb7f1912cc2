//! A message that was sent, made from what the probe recorded of it.
//!
//! The sender and the receiver arrive as terms of one word: pids, or a registered name. A pid's text follows from its
//! bits, and an atom's text never changes, so nothing is read here that could have passed to another process since the
//! send.

use beamsight_profile::{Origin, Process};
use beamsight_unwinder::messages::{accuracy, is_pid, via};
use beamsight_unwinder::probe::Event;
use serde::Serialize;

/// Why a size is not exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Inexact {
    /// The referenced bytes are scaled up from a part of the binaries.
    Estimate,
    /// Only a part of the message was measured.
    LowerBound,
}

/// One message of `trace sends`. The field names are those of `--json`.
#[derive(Clone, Debug, Serialize)]
pub struct Message {
    /// The bytes that the send copied.
    pub bytes: u64,
    /// The bytes of the off-heap binaries that the message refers to, which are not copied.
    pub referenced_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inexact: Option<Inexact>,
    /// The receiver, if it can be named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// Its registered name, else its label, else its initial call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_name: Option<String>,
    /// What caused the message: [`Self::PLAIN`], or a word such as `timer` or `monitor`.
    pub via: &'static str,
}

impl Message {
    /// The `via` of a message that a process sent itself.
    pub const PLAIN: &str = "send";

    /// `text` prints a pid or an atom. `origin` starts as the process that the thread was running, and is changed to
    /// the sender, which can differ: a port, for example, may send while it runs on behalf of a process.
    pub(super) fn new(event: &Event, origin: &mut Origin, text: impl Fn(u64) -> Option<String>) -> Self {
        let details = event.message;
        if !is_pid(details.sender) {
            origin.process = None;
        } else if let Some(pid) = text(details.sender)
            && origin.process.as_ref().and_then(|process| process.pid.as_deref()) != Some(&pid)
        {
            origin.process = Some(Process { pid: Some(pid.into()), ..Process::default() });
        }
        Self {
            bytes: event.value,
            referenced_bytes: details.referenced,
            inexact: match details.accuracy {
                accuracy::EXACT => None,
                accuracy::ESTIMATE => Some(Inexact::Estimate),
                _ => Some(Inexact::LowerBound),
            },
            to: text(event.other),
            to_name: None,
            via: match details.via {
                via::SEND => Self::PLAIN,
                via::TIMER => "timer",
                via::EXIT => "exit",
                via::LINK => "link",
                via::MONITOR => "monitor",
                via::PORT => "port",
                _ => "vm",
            },
        }
    }

    /// The message's weight in a profile.
    pub(super) fn total_bytes(&self) -> u64 {
        self.bytes.saturating_add(self.referenced_bytes)
    }

    /// The copied and the referenced bytes for a table, each with a mark if it is not exact.
    pub fn sizes(&self) -> [String; 2] {
        let [copied_mark, referenced_mark] = match self.inexact {
            None => ["", ""],
            Some(Inexact::Estimate) => ["", "~"],
            Some(Inexact::LowerBound) => [">=", ">="],
        };
        [format!("{copied_mark}{}", self.bytes), format!("{referenced_mark}{}", self.referenced_bytes)]
    }

    /// The receiver and the cause as text, such as `to <0.84.0> cart` or `by timer to logger`.
    pub fn route(&self) -> String {
        let mut to = self.to.as_deref().unwrap_or(beamsight_profile::UNKNOWN).to_owned();
        to.extend(self.to_name.as_ref().map(|name| format!(" {name}")));
        if self.via == Self::PLAIN { format!("to {to}") } else { format!("by {} to {to}", self.via) }
    }
}
