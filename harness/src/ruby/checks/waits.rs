//! Waits for the GVL, in a dump and off CPU. `waits.rb` says what each thread does.

use super::session::Session;
use crate::checks::Check;
use crate::checks::recording::{output_of, progress};
use crate::folded::Folded;
use anyhow::{Context, Result};
use beamsight_offsets::ruby::Minor;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::process::Command;
use std::time::Duration;

/// A dump may come just as the GVL changes hands, so it is taken up to this often.
const DUMPS: usize = 8;

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    progress("waits");
    session.node.run("waits")?;
    let mut checks = vec![dump(session)?];
    checks.extend(off_cpu(session)?);
    Ok(checks)
}

fn off_cpu(session: &Session) -> Result<[Check; 2]> {
    let (of_gvl, of_ractor) =
        ("off CPU: waits for the GVL, and no others, are [gvl]", "off CPU: the waits of a Ractor");
    if session.job.emulated && !session.job.thorough {
        return Ok([of_gvl, of_ractor].map(|name| Check::not_run(name, "only in host cells and thorough ones")));
    }
    let options = "record --off-cpu --duration 800ms -F 499 -f folded -o - --frames vm --pid".split(' ');
    let (text, _) = output_of(Command::new(&session.job.beamsight).args(options).arg(session.node.pid().to_string()))?;
    let profile = Folded::parse(&text)?;
    // The thread that sleeps throughout tells how long the recording was.
    let whole = profile.count(|it| it.has("Waits.sleeping")) as f64;
    let share = |method, is_marked| profile.count(|it| it.has(method) && it.has("[gvl]") == is_marked) as f64 / whole;
    let marked = ["Waits.napping", "Waits.popping", "Waits.sleeping"].map(|method| share(method, true));
    let is_right = whole > 0.0 && marked[..2].iter().all(|share| (0.7..1.1).contains(share)) && marked[2] == 0.0;
    let gvl = Check::of(of_gvl, is_right, vec![format!("{marked:?}"), text.clone()]);

    if session.version < Minor(3, 0) {
        return Ok([gvl, Check::not_run(of_ractor, "Ractors came with 3.0")]);
    }
    let [short, long] = ["Waits.short", "Waits.long"].map(|method| share(method, false));
    let is_right = (short + long - 1.0).abs() < 0.15 && 0.0 < short && short < long;
    Ok([gvl, Check::of(of_ractor, is_right, vec![format!("{short:.2} and {long:.2} of the time"), text])])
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
