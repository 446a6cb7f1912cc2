//! `dump --json`. Each process is written as soon as it has been put into words, since there may be millions.

use super::{Listing, Order};
use beamsight_engine::dump::{CrashSite, Row};
use beamsight_process::signal_name;
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::{GvlUse, Peer, Relations};
use serde::{Serialize, Serializer};
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

const BUFFER_BYTES: usize = 48 << 10;

#[derive(Serialize)]
struct Document<'a> {
    os_pid: u32,
    runtime: &'a str,
    node: &'a Option<String>,
    /// The pids of each ring.
    deadlocks: Vec<Vec<Option<Arc<str>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    crash: Option<Crash<'a>>,
    processes: Entries<'a>,
}

/// The signal that a core was written for.
#[derive(Serialize)]
struct Crash<'a> {
    signal: String,
    address: Option<u64>,
    thread: Option<u32>,
    process: &'a Option<Process>,
    stack: Vec<&'a str>,
}

impl<'a> Crash<'a> {
    fn of(listing: &'a Listing) -> Option<Self> {
        let CrashSite { crash, process, stack } = listing.dump.crash.as_ref()?;
        let stack = stack.iter().map(|frame| &*listing.labels[frame.0 as usize]).collect();
        Some(Self { signal: signal_name(crash.signal), address: crash.address, thread: crash.thread, process, stack })
    }
}

/// The selected processes, or if there are none, all in this order.
struct Entries<'a>(&'a Listing<'a>, Order);

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(listing, order) = *self;
        let in_full = |(index, relations): &(usize, Option<Relations>)| {
            let row = &listing.dump.rows[*index];
            Entry { ties: Some(Ties::new(listing, row, relations.as_ref())), ..Entry::new(listing, row) }
        };
        match &listing.dump.selected[..] {
            [] => serializer.collect_seq(listing.sorted(order).map(|row| Entry::new(listing, row))),
            selected => serializer.collect_seq(selected.iter().map(in_full)),
        }
    }
}

/// One Erlang process or Ruby thread.
#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    process: Process,
    state: &'a str,
    message_queue_len: Option<u64>,
    memory: Option<u64>,
    memory_is_estimate: bool,
    binary_bytes: Option<u64>,
    waiting_on: Option<Who>,
    /// `holds` or `waits`, for a Ruby thread that does either.
    #[serde(skip_serializing_if = "Option::is_none")]
    gvl: Option<&'static str>,
    /// For a thread that waits, the thread that holds the GVL.
    #[serde(skip_serializing_if = "Option::is_none")]
    gvl_holder: Option<Process>,
    stack: Vec<&'a str>,
    /// The stack of each of a thread's parked fibers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    fibers: Vec<Vec<&'a str>>,
    #[serde(flatten)]
    ties: Option<Ties>,
}

impl<'a> Entry<'a> {
    fn new(listing: &'a Listing, row: &Row) -> Self {
        let dump = listing.dump;
        let (sizes, gvl) = (row.sizes(), dump.rows.gvl(row));
        let labels = |stack: &[FrameId]| stack.iter().map(|frame| &*listing.labels[frame.0 as usize]).collect();
        let holder = if let Some(GvlUse::Waits(Some(id))) = gvl { dump.index_of(id) } else { None };
        Self {
            process: dump.process(row),
            state: dump.rows.state(row),
            message_queue_len: sizes.message_queue_len,
            memory: sizes.memory,
            memory_is_estimate: sizes.memory_is_estimate,
            binary_bytes: sizes.binary_bytes,
            waiting_on: dump.rows.callee(row).map(|callee| Who::new(listing, callee)),
            gvl: gvl.map(|gvl| if gvl == GvlUse::Holds { "holds" } else { "waits" }),
            gvl_holder: holder.map(|index| dump.process(&dump.rows[index])),
            stack: labels(dump.rows.stack(row)),
            fibers: dump.parked_stacks.get(&row.id).into_iter().flatten().map(|stack| labels(stack)).collect(),
            ties: None,
        }
    }
}

/// What only `--process` gives. A list is `None` if it could not be read.
#[derive(Serialize)]
struct Ties {
    callers: Vec<Who>,
    links: Option<Vec<Who>>,
    monitors: Option<Vec<Who>>,
    monitored_by: Option<Vec<Who>>,
}

impl Ties {
    fn new(listing: &Listing, row: &Row, relations: Option<&Relations>) -> Self {
        let all = |peers: &[Peer]| peers.iter().map(|peer| Who::new(listing, peer)).collect();
        let caller = |row| {
            let Process { pid, name, .. } = listing.dump.process(row);
            Who { pid, name, node: None }
        };
        Self {
            callers: listing.callers(row.id).map(caller).collect(),
            links: relations.map(|it| all(&it.links)),
            monitors: relations.map(|it| all(&it.monitors)),
            monitored_by: relations.map(|it| all(&it.monitored_by)),
        }
    }
}

/// A process or a port.
#[derive(Serialize)]
struct Who {
    pid: Option<Arc<str>>,
    name: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<Arc<str>>,
}

impl Who {
    fn new(Listing { dump, .. }: &Listing, peer: &Peer) -> Self {
        match peer.clone() {
            Peer::Process { id, .. } => {
                let name = dump.index_of(id).and_then(|index| dump.rows.names(&dump.rows[index]).name);
                Self { pid: dump.pid(id), name, node: None }
            }
            Peer::Port(port) => Self { pid: port, name: None, node: None },
            Peer::Remote { node, pid, name } => Self { pid, name, node: Some(node) },
        }
    }
}

pub(super) fn write(listing: &Listing, order: Order, out: &mut dyn Write) -> io::Result<()> {
    let dump = listing.dump;
    let pids = |ring: &Vec<usize>| ring.iter().map(|&index| dump.pid(dump.rows[index].id)).collect();
    let document = Document {
        os_pid: dump.os_process.pid,
        runtime: &dump.os_process.runtime,
        node: &dump.os_process.node,
        deadlocks: dump.deadlocks.iter().map(pids).collect(),
        crash: Crash::of(listing),
        processes: Entries(listing, order),
    };
    // Small writes through `dyn` would take longer than reading the VM did.
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
    serde_json::to_writer(&mut out, &document)?;
    writeln!(out)?;
    out.flush()
}
