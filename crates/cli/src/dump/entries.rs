//! The text of one process: a line that says who it is and what it waits on, and then its stack.

use super::{Listing, Order};
use beamsight_engine::dump::Row;
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::{GvlUse, Peer};
use indicatif::HumanBytes;
use std::io::{self, Write};

/// A process's pid, name and label, as far as it has them.
pub(super) fn names(process: &Process) -> String {
    Vec::from_iter([&process.pid, &process.name, &process.label].into_iter().flatten().map(|name| &**name)).join(" ")
}

impl Listing<'_> {
    /// Such as `OTP 27 (pid 7): 52 processes`.
    pub(super) fn heading(&self) -> String {
        let vm = &self.dump.os_process;
        format!("{} ({}): {} {}", vm.runtime, vm.details(), self.dump.rows.len(), self.dump.noun())
    }

    /// A process's names, or for one that has none, its pid and its initial call.
    pub(super) fn who(&self, row: &Row) -> String {
        match self.dump.process(row) {
            Process { pid: Some(pid), name: None, label: None, initial_call: Some(call), .. } => {
                format!("{pid} {call}")
            }
            process => names(&process),
        }
    }

    fn who_has(&self, id: u64) -> String {
        let pid = || self.dump.pid(id).as_deref().unwrap_or_default().into();
        self.dump.index_of(id).map_or_else(pid, |index| self.who(&self.dump.rows[index]))
    }

    pub(super) fn peer(&self, peer: &Peer) -> String {
        match peer {
            &Peer::Process { id, .. } => self.who_has(id),
            Peer::Port(port) => port.as_deref().unwrap_or("a port").into(),
            Peer::Remote { node, pid, name } => {
                format!("{} on {node}", pid.as_deref().or(name.as_deref()).unwrap_or("a process"))
            }
        }
    }

    /// The line that starts a process's entry.
    pub(super) fn line(&self, row: &Row) -> String {
        let (process, sizes) = (self.dump.process(row), row.sizes());
        let mut parts = vec![format!("{}: {}", names(&process), self.dump.rows.state(row))];
        let about = if sizes.memory_is_estimate { "about " } else { "" };
        parts.extend(sizes.memory.map(|bytes| format!("{about}{}", HumanBytes(bytes))));
        parts.extend(sizes.binary_bytes.filter(|&bytes| bytes > 0).map(|it| format!("{} of binaries", HumanBytes(it))));
        parts.extend(sizes.message_queue_len.map(|count| format!("{count} queued")));
        parts.extend(process.initial_call.map(|call| format!("started as {call}")));
        parts.extend(self.dump.rows.callee(row).map(|callee| format!("in a call to {}", self.peer(callee))));
        parts.extend(self.gvl(row));
        parts.join(", ")
    }

    pub(super) fn gvl(&self, row: &Row) -> Option<String> {
        let dump = self.dump;
        Some(match dump.rows.gvl(row)? {
            GvlUse::Holds => "holds the GVL".into(),
            GvlUse::Waits(holder) => match holder.and_then(|id| dump.index_of(id)) {
                Some(holder) => format!("waits for the GVL, held by {}", names(&dump.process(&dump.rows[holder]))),
                None => "waits for the GVL".into(),
            },
        })
    }

    /// Leaf first, with one line for each run of a recursive frame.
    pub(super) fn stack_lines(&self, stack: &[FrameId]) -> impl Iterator<Item = String> {
        stack.chunk_by(FrameId::eq).rev().map(|run| {
            let repeats = if run.len() > 1 { format!(", {} times", run.len()) } else { String::new() };
            format!("    {}{repeats}", self.labels[run[0].0 as usize])
        })
    }

    fn write_entry(&self, row: &Row, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\n{}", self.line(row))?;
        self.stack_lines(self.dump.rows.stack(row)).try_for_each(|line| writeln!(out, "{line}"))?;
        for stack in self.dump.parked_stacks.get(&row.id).into_iter().flatten() {
            writeln!(out, "  a parked fiber:")?;
            self.stack_lines(stack).try_for_each(|line| writeln!(out, "{line}"))?;
        }
        Ok(())
    }
}

pub(super) fn write_each(listing: &Listing, order: Order, out: &mut dyn Write) -> io::Result<()> {
    let first = match order {
        _ if listing.dump.rows.iter().all(|row| row.sizes() == Default::default()) => "oldest",
        Order::Memory => "largest",
        Order::Queue => "longest queue",
    };
    writeln!(out, "{}, {first} first", listing.heading())?;
    listing.sorted(order).try_for_each(|row| listing.write_entry(row, out))
}

/// The processes that `--process` names, each with all its ties to others.
pub(super) fn write_selected(listing: &Listing, out: &mut dyn Write) -> io::Result<()> {
    let dump = listing.dump;
    writeln!(out, "{}, {} shown", listing.heading(), dump.selected.len())?;
    for (index, relations) in &dump.selected {
        let row = &dump.rows[*index];
        listing.write_entry(row, out)?;
        if let Some(ring) = dump.deadlocks.iter().find(|ring| ring.contains(index)) {
            writeln!(out, "  It is in a deadlock of {} processes", ring.len())?;
        }
        let mut lists = vec![("Callers", Vec::from_iter(listing.callers(row.id).map(|caller| listing.who(caller))))];
        if let Some(it) = relations {
            let all = [("Links", &it.links), ("Monitors", &it.monitors), ("Monitored by", &it.monitored_by)];
            lists.extend(all.map(|(title, peers)| (title, peers.iter().map(|peer| listing.peer(peer)).collect())));
        } else if row.sizes().memory.is_some() {
            writeln!(out, "  Its links and monitors are unknown, since they changed while they were read")?;
        }
        for (title, lines) in lists.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(out, "  {title}: {}", lines.len())?;
            lines.iter().try_for_each(|line| writeln!(out, "    {line}"))?;
        }
    }
    Ok(())
}
