//! Figures and names, as findings put them.

use crate::facts::{Facts, Source, Who};
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use std::time::Duration;

pub(crate) fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

pub(crate) fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

/// A rate of things that are counted.
pub(crate) fn amount(rate: f64) -> String {
    if rate < 10.0 { format!("{rate:.1}") } else { count(rate.round() as u64) }
}

/// `share` is from 0 to 1.
pub(crate) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Such as `about 3 hours`.
pub(crate) fn roughly(seconds: f64) -> String {
    format!("about {}", HumanDuration(Duration::from_secs((seconds as u64).clamp(1, 1 << 32))))
}

impl Who {
    /// The best name that it has.
    pub(crate) fn title(&self) -> &str {
        self.function.as_ref().unwrap_or(&self.name)
    }
}

impl std::fmt::Display for Who {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.pid {
            Some(pid) if pid != self.title() => write!(out, "{} {pid}", self.title()),
            _ => out.write_str(self.title()),
        }
    }
}

impl Facts {
    /// A sentence that starts with beamsight's `command` for this VM, or nothing if that can no longer be run.
    pub(crate) fn suggest(&self, command: &str, what: &str) -> String {
        let target = match self.source {
            Source::Core if ["dump", "memory"].iter().any(|it| command.starts_with(it)) => "--core FILE".into(),
            Source::Core => return String::new(),
            _ if self.ending.is_some() => return String::new(),
            _ => format!("--pid {}", self.vm.pid),
        };
        format!(" `beamsight {command} {target}` {what}.")
    }

    /// The suggestion to look at one process.
    pub(crate) fn suggest_dump(&self, who: &Who) -> String {
        // Digits and dots need no quotes in a shell.
        let is_plain = |pid: &&str| pid.chars().all(|it| it.is_ascii_alphanumeric() || it == '.');
        let pid = who.pid.as_deref().map(|pid| pid.trim_matches(['<', '>'])).filter(is_plain);
        pid.map_or(String::new(), |pid| {
            self.suggest(&format!("dump --process {pid}"), "shows its stack and its callers")
        })
    }
}
