//! Whose a sample is. Every text is [`super::printable`].

use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A VM, as the operating system knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OsProcess {
    pub pid: u32,
    pub name: String,
    /// Such as `OTP 27` or `Ruby 3.4`.
    pub runtime: String,
    /// Its name as an Erlang node.
    pub node: Option<String>,
    /// The short form of its container's id.
    pub container: Option<String>,
    /// Whether its processes' names are constants of the program, as atoms are. If not, they may hold users' data.
    #[serde(skip)]
    pub names_are_constants: bool,
}

impl OsProcess {
    pub fn label(&self) -> String {
        format!("{} ({})", self.name, self.details())
    }

    /// Its pid, and whatever else tells it from its neighbours.
    pub fn details(&self) -> String {
        let part = |what, value: &Option<String>| value.as_ref().map(|value| format!(", {what} {value}"));
        let (node, container) = (part("node", &self.node), part("container", &self.container));
        format!("pid {}{}{}", self.pid, node.unwrap_or_default(), container.unwrap_or_default())
    }
}

/// An Erlang process, or a Ruby thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: Option<Arc<str>>,
    /// Its registered name.
    pub name: Option<Arc<str>>,
    pub label: Option<Arc<str>>,
    /// The label with `_` in place of everything but its atoms, so that it holds no user's data. Captures lack it.
    #[serde(skip)]
    pub label_shape: Option<Arc<str>>,
    pub initial_call: Option<Arc<str>>,
}

impl Process {
    pub fn without_label(self) -> Self {
        Self { label: None, label_shape: None, ..self }
    }

    /// What people know it by.
    pub fn title(&self) -> &str {
        let known = [&self.name, &self.label, &self.initial_call, &self.pid].into_iter().flatten().next();
        known.map_or(super::UNKNOWN, |title| title)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub os_process: Arc<OsProcess>,
    pub thread: u32,
    pub thread_name: Arc<str>,
    /// `None` for the VM's own work.
    pub process: Option<Process>,
}

impl Origin {
    pub fn thread_label(&self) -> String {
        format!("{} (tid {})", self.thread_name, self.thread)
    }

    /// `name`, and the VM too if there are others.
    pub fn qualified(&self, name: &str, several_vms: bool) -> String {
        if several_vms { format!("{name} ({})", self.os_process.details()) } else { name.into() }
    }

    /// The pid stays if nothing else names the process.
    pub(super) fn without_pid(mut self) -> Self {
        let is_named = |it: &&mut Process| it.name.is_some() || it.label.is_some() || it.initial_call.is_some();
        self.process.iter_mut().filter(is_named).for_each(|process| process.pid = None);
        self
    }

    pub fn without_label(self) -> Self {
        Self { process: self.process.map(Process::without_label), ..self }
    }

    /// Without what differs among processes that do the same job.
    pub(super) fn anonymous(self) -> Self {
        Self { process: self.process.map(|process| Process { pid: None, ..process }), ..self }.without_label()
    }
}
