//! `serve --flight-recorder`: the folder that captures are saved in, and the signal that asks for them.

use crate::console::{Outcome, io_cause, say};
use crate::output_file::{self, Content, PRIVATE_MODE};
use beamsight_engine::diagnosis::{FlightRecorder, Reason};
use beamsight_engine::recorder::Recorder;
use beamsight_engine::registry::Registry;
use beamsight_process::user_rights::as_user;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

/// The folder keeps this many captures for each reason, so that requests never push out a death.
const KEPT: usize = 5;

pub(super) struct Flights {
    pub recorder: FlightRecorder,
    folder: PathBuf,
    /// Set by SIGUSR1.
    is_requested: Arc<AtomicBool>,
}

impl Flights {
    /// Makes the folder if it is not there, and finds out whether it can be written.
    pub fn new(folder: PathBuf, keep: Duration, registry: Registry) -> Outcome<Self> {
        let check = || std::fs::create_dir_all(&folder).and_then(|()| output_file::check(&folder.join("flight-")));
        as_user(check).map_err(|error| format!("cannot write in {}: {}", folder.display(), io_cause(&error)))?;
        let is_requested = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::clone(&is_requested))?;
        Ok(Self { recorder: FlightRecorder::new(registry, keep), folder, is_requested })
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
        // Each of them stays until the next request, however many VMs there are.
        let _ = as_user(|| prune(&self.folder, Reason::Request, KEPT.max(results.len())));
        results
    }
}

fn words(reason: Reason) -> (&'static str, &'static str) {
    match reason {
        Reason::OomKill => ("oom", "was killed for lack of memory"),
        Reason::Exit => ("exit", "has ended"),
        Reason::NearLimit => ("limit", "is near its memory limit"),
        Reason::Request => ("request", "was asked for"),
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
        let _ = as_user(|| prune(folder, reason, KEPT));
    }
    result.map(|_| path)
}

/// Removes all but the newest captures of this reason. A file that has been renamed is left alone.
fn prune(folder: &Path, reason: Reason, kept: usize) -> io::Result<()> {
    let ending = format!("-{}.beamsight", words(reason).0);
    let is_ours = |name: &String| {
        let middle = name.strip_prefix("flight-").and_then(|rest| rest.strip_suffix(&ending));
        middle.is_some_and(|it| it.contains("Z-") && it.chars().all(|it| it.is_ascii_digit() || "TZ.-".contains(it)))
    };
    let names = folder.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(is_ours));
    names.sort();
    names.iter().rev().skip(kept).try_for_each(|name| std::fs::remove_file(folder.join(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_of_one_reason_are_removed_and_no_file_of_the_users() {
        let folder = tempfile::tempdir().unwrap();
        let own = ["flight-20250101T000000.000Z-7-oom.beamsight", "flight-tuesday-request.beamsight"];
        own.iter().for_each(|name| std::fs::write(folder.path().join(name), "").unwrap());
        let paths = Vec::from_iter((1..=7).map(|pid| save(folder.path(), pid, Reason::Exit, &|_| Ok(())).unwrap()));
        prune(folder.path(), Reason::Request, 0).unwrap();
        assert_eq!(
            Vec::from_iter(paths.iter().map(|path| path.exists())),
            [false, false, true, true, true, true, true]
        );
        assert!(own.iter().all(|name| folder.path().join(name).exists()));
    }
}
