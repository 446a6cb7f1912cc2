//! The oracles of `trace sends` and `trace copies`: what `messages.erl` and `copying.erl` print, against the events.

use crate::tracing::Line;

/// Up to this many binaries in a message, its referenced bytes must be exact.
const EXACT_BINARIES: u64 = 128;

/// One message, as its receiver saw it.
#[derive(Debug)]
pub struct Sent<'a> {
    pub name: &'a str,
    /// `None` if no process sent it.
    pub sender: Option<&'a str>,
    pub receiver: &'a str,
    /// What the trace must call the receiver.
    pub address: &'a str,
    pub via: &'a str,
    pub bytes: u64,
    pub referenced_bytes: u64,
    pub binaries: u64,
}

impl<'a> Sent<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let [name, sender, receiver, address, via, bytes, referenced_bytes, binaries] =
            Vec::from_iter(line.split(' ')).try_into().ok()?;
        Some(Self {
            name,
            sender: (sender != "none").then_some(sender),
            receiver,
            address,
            via,
            bytes: bytes.parse().ok()?,
            referenced_bytes: referenced_bytes.parse().ok()?,
            binaries: binaries.parse().ok()?,
        })
    }

    /// All that its sender sent and all that its receiver got, which should be one event.
    pub fn events<'b>(&self, all: &'b [Line]) -> Vec<&'b Line> {
        let is_from_sender = |event: &Line| self.sender.is_some() && event.process.as_deref() == self.sender;
        all.iter().filter(|event| is_from_sender(event) || event.to == self.receiver).collect()
    }

    pub fn has_parties_of(&self, event: &Line) -> bool {
        event.process.as_deref() == self.sender && event.to == self.address && event.via == self.via
    }

    pub fn has_sizes_of(&self, event: &Line) -> bool {
        let (bytes, referenced) = (event.bytes, event.referenced_bytes);
        match event.inexact.as_deref() {
            None => (bytes, referenced) == (self.bytes, self.referenced_bytes),
            Some("estimate") => {
                let is_close = referenced.abs_diff(self.referenced_bytes) <= self.referenced_bytes / 100;
                self.binaries > EXACT_BINARIES && bytes == self.bytes && is_close
            }
            Some(_) => {
                // These two are measured by a visit of the term, which ends after a few dozen objects.
                let may_be_partial = self.via == "port" || self.name.starts_with("{priority_to_pid,");
                may_be_partial && self.bytes > 1000 && bytes <= self.bytes && referenced <= self.referenced_bytes
            }
        }
    }
}

/// A description of each message that is not exactly one event, with the right parties and sizes.
pub fn wrong_sends(events: &[Line], printed: &[String]) -> Vec<String> {
    let wrong = |line: &String| {
        let Some(sent) = Sent::parse(line) else { return Some(format!("cannot parse `{line}`")) };
        let own = sent.events(events);
        let is_right = matches!(own[..], [event] if sent.has_parties_of(event) && sent.has_sizes_of(event));
        (!is_right).then(|| format!("{sent:?} gave {own:?}"))
    };
    printed.iter().filter_map(wrong).collect()
}

/// A description of each process whose events do not add up to the bytes that it copied.
pub fn wrong_copies(events: &[Line], printed: &[String]) -> Vec<String> {
    let wrong = |line: &String| {
        let [name, process, bytes] = Vec::from_iter(line.split(' '))[..] else {
            return Some(format!("cannot parse `{line}`"));
        };
        let own = events.iter().filter(|event| event.process.as_deref() == Some(process));
        let sizes = Vec::from_iter(own.map(|event| event.bytes));
        (bytes.parse() != Ok(sizes.iter().sum::<u64>())).then(|| format!("{name} copied {bytes}, and gave {sizes:?}"))
    };
    printed.iter().filter_map(wrong).collect()
}
