//! `serve --flight-recorder`: the folder that captures are saved in, and the signal that asks for them.

use super::labels::Labels;
use crate::console::{Outcome, io_cause, say};
use crate::output_file::{self, Content, PRIVATE_MODE};
use beamsight_engine::diagnosis::{FlightRecorder, Reason};
use beamsight_engine::recorder::Recorder;
use beamsight_engine::registry::Registry;
use beamsight_process::user_rights::as_user;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

/// The folder keeps the captures of this many incidents for each reason, so that requests never push out a death.
const KEPT: usize = 5;
/// Captures that are no further apart are of one incident, as when the kernel kills all workers of a container.
const INCIDENT_GAP: Duration = Duration::from_secs(10);
/// The limits on the captures of one reason, however they are grouped.
const MAX_FILES: usize = 64;
const MAX_BYTES: u64 = 256 << 20;

pub(super) struct Flights {
    pub recorder: FlightRecorder,
    folder: PathBuf,
    /// Set by SIGUSR1.
    is_requested: Arc<AtomicBool>,
}

impl Flights {
    /// Makes the folder if it is not there, and finds out whether it can be written.
    pub fn new(folder: PathBuf, keep: Duration, registry: Registry, labels: Labels) -> Outcome<Self> {
        let check = || std::fs::create_dir_all(&folder).and_then(|()| output_file::check(&folder.join("flight-")));
        as_user(check).map_err(|error| format!("cannot write in {}: {}", folder.display(), io_cause(&error)))?;
        let is_requested = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::clone(&is_requested))?;
        let recorder = FlightRecorder::new(registry, keep, Rc::new(move |origin| labels.apply(origin)));
        Ok(Self { recorder, folder, is_requested })
    }

    /// See [`FlightRecorder::step`].
    pub fn step(&mut self, recorder: &mut Recorder) {
        self.recorder
            .step(recorder, &mut |pid, reason, content| drop(save(&self.folder, pid, reason, content)))
            .iter()
            .for_each(say);
        if self.is_requested.swap(false, Ordering::Relaxed) {
            self.save_all(recorder);
        }
    }

    /// Returns each file's path, or why it could not be written.
    pub fn save_all(&mut self, recorder: &mut Recorder) -> Vec<Result<PathBuf, String>> {
        let mut results = Vec::new();
        self.recorder
            .save_all(recorder, &mut |pid, reason, content| results.push(save(&self.folder, pid, reason, content)));
        // Requests may come at any pace, so each file counts for itself. Those of this one all stay.
        let _ = as_user(|| prune(&self.folder, Reason::Request, KEPT.max(results.len()), None));
        results
    }
}

fn words(reason: Reason) -> (&'static str, &'static str) {
    match reason {
        Reason::OomKill => ("oom", "was killed for lack of memory"),
        Reason::Exit => ("exit", "has ended"),
        Reason::EarlyExit => ("early-exit", "has ended within a minute of its start"),
        Reason::NearLimit => ("limit", "is near its memory limit"),
        Reason::Request => ("request", "has had a capture requested"),
    }
}

fn save(folder: &Path, pid: u32, reason: Reason, content: Content) -> Result<PathBuf, String> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
    let (word, what) = words(reason);
    let path = folder.join(format!("flight-{time}-{pid}-{word}.beamsight"));
    let written = as_user(|| output_file::create(&path, PRIVATE_MODE, content));
    let result = written.map_err(|error| format!("cannot write {}: {}", path.display(), io_cause(&error)));
    match &result {
        Ok(_) => say(format!("The VM with pid {pid} {what}: see `beamsight diagnose {}`", path.display())),
        Err(why) => say(format!("note: the VM with pid {pid} {what}, but beamsight {why}")),
    }
    if reason != Reason::Request {
        let _ = as_user(|| prune(folder, reason, KEPT, Some(INCIDENT_GAP)));
    }
    result.map(|_| path)
}

/// Removes the captures of this reason that are not of the newest `kept` incidents. Without a `gap`, each capture is an
/// incident. A file that has been renamed is left alone.
fn prune(folder: &Path, reason: Reason, kept: usize, gap: Option<Duration>) -> io::Result<()> {
    let ending = format!("-{}.beamsight", words(reason).0);
    let is_ours = |name: &String| {
        let middle = name.strip_prefix("flight-").and_then(|rest| rest.strip_suffix(&ending));
        middle.is_some_and(|it| it.contains("Z-") && it.chars().all(|it| it.is_ascii_digit() || "TZ.-".contains(it)))
    };
    let names = folder.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(is_ours));
    names.sort();
    let (mut incidents, mut bytes, mut newer) = (0, 0, None::<SystemTime>);
    for (index, path) in names.iter().rev().map(|name| folder.join(name)).enumerate() {
        let metadata = path.metadata()?;
        let time = metadata.modified()?;
        let is_of_same = newer.replace(time).zip(gap).is_some_and(|(newer, gap)| newer <= time + gap);
        incidents += usize::from(!is_of_same);
        bytes += metadata.len();
        if incidents > kept || index >= MAX_FILES || bytes > MAX_BYTES {
            std::fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_incidents_of_one_reason_are_removed_and_no_file_of_the_users() {
        let folder = tempfile::tempdir().unwrap();
        let own = ["flight-20250101T000000.000Z-7-early-exit.beamsight", "flight-tuesday-exit.beamsight"];
        own.iter().for_each(|name| std::fs::write(folder.path().join(name), "").unwrap());
        let paths = Vec::from_iter((1..=9).map(|pid| save(folder.path(), pid, Reason::Exit, &|_| Ok(())).unwrap()));
        assert!(paths.iter().all(|path| path.exists()));
        for (path, seconds) in paths.iter().zip([0, 1, 100, 101, 102, 200, 300, 400, 500]) {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            std::fs::File::open(path).unwrap().set_modified(time).unwrap();
        }
        prune(folder.path(), Reason::Exit, KEPT, Some(INCIDENT_GAP)).unwrap();
        assert_eq!(paths.iter().position(|path| path.exists()), Some(2));
        assert!(paths[2..].iter().all(|path| path.exists()));
        assert!(own.iter().all(|name| folder.path().join(name).exists()));
    }
}
