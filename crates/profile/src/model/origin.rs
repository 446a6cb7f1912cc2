//! Where a sample came from: which VM, which thread of the operating system, and which process of the language.
//!
//! Every text in these types has been passed through [`super::printable`].

use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A VM, as the operating system knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OsProcess {
    pub pid: u32,
    /// The name of its program.
    pub name: String,
    /// Its runtime and release, such as `OTP 27` or `Ruby 3.4`.
    pub runtime: String,
    /// Its name as an Erlang node.
    pub node: Option<String>,
    /// The short form of its container's id.
    pub container: Option<String>,
    /// Whether the names of its [`Process`]es are constants of the program, as atoms are. If not, they may hold users'
    /// data. Captures do not keep this.
    #[serde(skip)]
    pub names_are_constants: bool,
}

impl OsProcess {
    /// Such as `beam.smp (pid 7, node shop@host)`.
    pub fn label(&self) -> String {
        format!("{} ({})", self.name, self.details())
    }

    /// What tells this VM from others: its pid, and its node and container if it has them.
    pub fn details(&self) -> String {
        let mut details = format!("pid {}", self.pid);
        if let Some(node) = &self.node {
            details += &format!(", node {node}");
        }
        if let Some(container) = &self.container {
            details += &format!(", container {container}");
        }
        details
    }
}

/// What the VM's language runs concurrently: an Erlang process, or a Ruby thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    /// Its id as the language prints it, such as `<0.84.0>`.
    pub pid: Option<Arc<str>>,
    /// Its registered name.
    pub name: Option<Arc<str>>,
    /// The label that the program gave it, as text. It may hold users' data.
    pub label: Option<Arc<str>>,
    /// The label with `_` in place of everything but its atoms, so that it holds no user's data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label_shape: Option<Arc<str>>,
    /// The function, or the file and line, at which it started.
    pub initial_call: Option<Arc<str>>,
}

impl Process {
    pub fn without_label(self) -> Self {
        Self { label: None, label_shape: None, ..self }
    }

    /// As [`Self::title`], with the label's shape in place of the label, and never the pid.
    pub fn title_without_data(&self) -> &str {
        let known = [&self.name, &self.label_shape, &self.initial_call].into_iter().flatten().next();
        known.map_or(super::UNKNOWN, |title| title)
    }

    /// Whether `typed` is its pid, name, label or initial call, in any of the ways that its language writes those.
    pub fn is_named(&self, typed: &str) -> bool {
        fn bare(text: &str) -> &str {
            let text = text.trim().trim_start_matches("#PID").trim_start_matches([':', '<']).trim_end_matches('>');
            text.trim_matches(['\'', '"']).trim_start_matches("Elixir.")
        }
        let names = [&self.pid, &self.name, &self.label, &self.initial_call];
        // A registry's name is `{REGISTRY,KEY}`.
        let key =
            self.name.as_ref().and_then(|name| Some(name.strip_prefix('{')?.strip_suffix('}')?.split_once(',')?.1));
        // The module of an initial call is written `module:function/1` or `Module.function/1`.
        let module = self.initial_call.as_ref().and_then(|call| Some(call.rsplit_once([':', '.'])?.0));
        names.into_iter().flatten().map(|name| &**name).chain(key).chain(module).any(|name| bare(name) == bare(typed))
    }

    /// The first that it has of its name, its label, its initial call and its pid.
    pub fn title(&self) -> &str {
        let known = [&self.name, &self.label, &self.initial_call, &self.pid].into_iter().flatten().next();
        known.map_or(super::UNKNOWN, |title| title)
    }
}

/// Who was running when a sample was taken.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub os_process: Arc<OsProcess>,
    /// The id of the operating system's thread. 0 for a process that was found waiting, and not by its thread.
    pub thread: u32,
    pub thread_name: Arc<str>,
    /// `None` for the VM's own work.
    pub process: Option<Process>,
}

impl Origin {
    /// Such as `erts_sched_1 (tid 8)`.
    pub fn thread_label(&self) -> String {
        format!("{} (tid {})", self.thread_name, self.thread)
    }

    /// `name`, followed by the VM's details if the profile has `several_vms`.
    pub fn qualified(&self, name: &str, several_vms: bool) -> String {
        if several_vms { format!("{name} ({})", self.os_process.details()) } else { name.into() }
    }

    /// Drops the process's pid, unless nothing else names the process.
    pub fn without_pid(mut self) -> Self {
        if let Some(process) = &mut self.process
            && (process.name.is_some() || process.label.is_some() || process.initial_call.is_some())
        {
            process.pid = None;
        }
        self
    }

    pub fn without_label(self) -> Self {
        Self { process: self.process.map(Process::without_label), ..self }
    }

    /// Drops the pid and the label, which differ among processes that do the same job.
    pub(super) fn anonymous(self) -> Self {
        Self { process: self.process.map(|process| Process { pid: None, ..process }), ..self }.without_label()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_found_as_erlang_and_elixir_write_it() {
        let process =
            |name: &str| Process { pid: Some("<0.84.0>".into()), name: Some(name.into()), ..Process::default() };
        for typed in ["<0.84.0>", "0.84.0", "#PID<0.84.0>", " Shop.Cart ", "Elixir.Shop.Cart", "'Elixir.Shop.Cart'"] {
            assert!(process("Shop.Cart").is_named(typed), "{typed}");
        }
        assert!(["my-pool", ":\"my-pool\"", "'my-pool'"].iter().all(|typed| process("'my-pool'").is_named(typed)));
        assert!(["0.84", "<0.8.0>", "Cart", ""].iter().all(|typed| !process("Shop.Cart").is_named(typed)));
    }
}
