//! Waits for the GVL, in a dump and off CPU. `waits.rb` says what each thread does.

use super::session::Session;
use crate::checks::Check;
use crate::checks::recording::{output_of, progress};
use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::process::Command;
use std::time::Duration;

/// A dump may come just as the GVL changes hands, so it is taken up to this often.
const DUMPS: usize = 8;

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    progress("waits");
    session.node.run("waits")?;
    Ok(vec![dump(session)?])
}

/// The VM is stopped meanwhile, so that the dump shows one moment.
fn stopped_threads(session: &Session) -> Result<Vec<Value>> {
    let pid = Pid::from_raw(session.node.pid() as i32).context("the VM has no pid")?;
    kill_process(pid, Signal::STOP)?;
    let output = output_of(Command::new(&session.job.beamsight).args(["dump", "--json", &format!("--pid={pid}")]));
    kill_process(pid, Signal::CONT)?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&output?.0)?["processes"].take())?)
}

fn dump(session: &Session) -> Result<Check> {
    let (mut is_right, mut notes) = (false, Vec::new());
    for _ in 0..DUMPS {
        std::thread::sleep(Duration::from_millis(30));
        let threads = stopped_threads(session)?;
        let named = |name: &str| threads.iter().find(|thread| thread["name"] == name).unwrap_or(&Value::Null);
        let is_marked = |thread: &Value| thread["stack"].as_array().and_then(|it| it.last()) == Some(&"[gvl]".into());
        let waits_for_hog = |thread: &Value| {
            is_marked(thread) && thread["gvl"] == "waits" && thread["gvl_holder"]["pid"] == named("hog")["pid"]
        };
        let is_apart = |thread: &Value| thread.is_object() && !is_marked(thread) && thread["gvl"].is_null();
        notes = threads.iter().map(Value::to_string).collect();
        if !is_apart(named("sleeper")) || !is_apart(named("reader")) {
            break;
        }
        let hog_holds = named("hog")["gvl"] == "holds" && !is_marked(named("hog"));
        is_right = hog_holds && waits_for_hog(named("napper")) && waits_for_hog(named("popper"));
        if is_right {
            break;
        }
    }
    Ok(Check::of("dump: who holds the GVL, and who waits for it", is_right, notes))
}
