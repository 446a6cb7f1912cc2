//! One thing that is wrong.

use serde::{Serialize, Serializer};

/// Of findings that are equally severe, the earlier kind is the likelier cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Exit,
    Stopped,
    Deadlock,
    CpuThrottled,
    LongSchedule,
    Mailbox,
    Bottleneck,
    ProcessGrowth,
    AtomGrowth,
    PortGrowth,
    EtsGrowth,
    BinaryGrowth,
    HeapGrowth,
    MemoryGrowth,
    GcPressure,
    RunQueue,
    Limit,
    Fragmentation,
    BusyWait,
}

impl Kind {
    /// Scripts rely on these.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exit => "exit",
            Self::Stopped => "stopped",
            Self::Deadlock => "deadlock",
            Self::CpuThrottled => "cpu-throttled",
            Self::LongSchedule => "long-schedule",
            Self::Mailbox => "mailbox",
            Self::Bottleneck => "bottleneck",
            Self::ProcessGrowth => "process-growth",
            Self::AtomGrowth => "atom-growth",
            Self::PortGrowth => "port-growth",
            Self::EtsGrowth => "ets-growth",
            Self::BinaryGrowth => "binary-growth",
            Self::HeapGrowth => "heap-growth",
            Self::MemoryGrowth => "memory-growth",
            Self::GcPressure => "gc-pressure",
            Self::RunQueue => "run-queue",
            Self::Limit => "limit",
            Self::Fragmentation => "fragmentation",
            Self::BusyWait => "busy-wait",
        }
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The node is down or stuck, or soon will be.
    Critical,
    Warning,
    /// A healthy node may have this too.
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }

    pub(crate) fn warning_if(is_warning: bool) -> Self {
        if is_warning { Self::Warning } else { Self::Note }
    }
}

/// The field names are those of `--json`.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    /// The culprit.
    pub subject: String,
    pub summary: String,
    pub evidence: Vec<String>,
    pub next: String,
    #[serde(skip)]
    pub(crate) clues: Clues,
}

/// What ranking goes by.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clues {
    /// The names of the processes that it is about.
    pub names: Vec<String>,
    /// Of findings of one kind, the larger comes first. For long turns it is their share of all schedulers' time.
    pub size: f64,
    /// How many bytes it holds, or for the memory limit how many are in use.
    pub bytes: u64,
    /// How many bytes it adds in a second.
    pub bytes_rate: f64,
    /// The mailbox is mostly of calls.
    pub is_of_calls: bool,
    /// The process mostly waits for a scheduler.
    pub is_starved: bool,
    /// More and more processes wait on it.
    pub is_piling_up: bool,
}

impl Finding {
    pub(crate) fn new(kind: Kind, severity: Severity, subject: &str, summary: String, next: impl Into<String>) -> Self {
        let clues = Clues { names: vec![subject.into()], ..Clues::default() };
        Self { kind, severity, subject: subject.into(), summary, evidence: Vec::new(), next: next.into(), clues }
    }

    pub(crate) fn because(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    pub(crate) fn with(self, clues: Clues) -> Self {
        Self { clues: Clues { names: [self.clues.names, clues.names].concat(), ..clues }, ..self }
    }
}
