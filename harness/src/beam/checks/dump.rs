//! `dump` against `process_info`, on a VM that is stopped.

use super::{Check, Session};
use anyhow::Result;
use serde::Deserialize;

/// `dump` leaves out a few small and rare parts of a process's memory.
const MEMORY_SLACK: u64 = 256;

#[derive(Deserialize)]
struct Dump {
    processes: Vec<Process>,
}

#[derive(Debug, Deserialize)]
struct Process {
    pid: String,
    name: Option<String>,
    initial_call: Option<String>,
    state: String,
    message_queue_len: u64,
    memory: u64,
    stack: Vec<String>,
}

pub(super) fn check(session: &mut Session) -> Result<Check> {
    let described = session.node.run("waiting")?;
    let Dump { processes } = serde_json::from_str(&session.stopped(&["dump", "--json"])?)?;

    let agrees = |line: &str, ours: &Process| {
        let [pid, name, call, state, queued, memory, stack @ ..] = &Vec::from_iter(line.split('\t'))[..] else {
            return false;
        };
        let texts =
            [&ours.pid, ours.name.as_deref().unwrap_or(""), ours.initial_call.as_deref().unwrap_or(""), &ours.state];
        texts == [*pid, name, call, state]
            && ours.message_queue_len.to_string() == *queued
            && memory.parse().is_ok_and(|memory: u64| memory.abs_diff(ours.memory) <= MEMORY_SLACK)
            && ours.stack == stack
    };
    let wrong = described.iter().filter(|line| !processes.iter().any(|ours| agrees(line, ours)));
    let mut notes: Vec<String> = wrong
        .map(|line| format!("{line}, not {:?}", processes.iter().find(|ours| line.starts_with(&ours.pid))))
        .collect();
    let is_ordered = processes.is_sorted_by_key(|process| std::cmp::Reverse(process.memory));
    notes.extend((!is_ordered).then(|| "not largest first".into()));
    Ok(Check::of("dump against process_info", described.len() == 9 && notes.is_empty(), notes))
}
