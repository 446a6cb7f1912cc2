//! Stacks against Ruby's own backtraces: sampled, and in a dump.

use super::session::{Session, labels, parts};
use crate::checks::Check;
use crate::checks::recording::output_of;
use crate::folded::Stack;
use anyhow::{Context, Result};
use beamsight_offsets::ruby::Minor;
use std::process::Command;

/// The first version whose backtraces have classes.
const QUALIFIED: Minor = Minor(3, 4);

/// Frames of `awkward.rb` from the root, written down from its source. Core methods may come between them.
const CLASSES: [&str; 26] = [
    "Awkward::Prepended#wrapped",
    "Awkward::Größe#wrapped",
    "Awkward::Included#from_mixin",
    "Awkward.on_module",
    "Awkward::Größe.on_class",
    "Awkward::Extended#from_extend",
    "Awkward::Größe#original_name",
    "Awkward::Größe#defined_by_block",
    "block in Awkward::Größe#defined_by_block",
    "Awkward::Base#inherited_method",
    "Enumerable#each_with_index",
    "Array#each",
    "block in Awkward::Base#inherited_method",
    "Hash#each_pair",
    "Integer#times",
    "block (4 levels) in Awkward::Base#inherited_method",
    "Awkward::Größe#rescuing",
    "Awkward::Größe#ensuring",
    "Kernel#eval",
    "Awkward::Größe#evaluating",
    "BasicObject#instance_eval",
    "Awkward::Größe#method_missing",
    "on_object",
    "on_anonymous",
    "Awkward::Größe#long",
    "Awkward::Größe#計算する",
];

/// Root first, from lines of a label, a path and a line, leaf first.
///
/// Before 3.4 a clause has a frame beside its method's, and from 3.4 one in place of it.
fn expected<'a>(lines: impl Iterator<Item = &'a str>) -> Result<Vec<String>> {
    let (mut frames, mut after_clause) = (Vec::new(), false);
    for line in lines {
        let [label, path, line] = Vec::from_iter(line.split('\t')).try_into().ok().context("a frame is garbled")?;
        let own = label.trim_start_matches("rescue in ").trim_start_matches("ensure in ");
        if !std::mem::replace(&mut after_clause, own != label) {
            frames.insert(0, format!("{own} ({path}:{line})"));
        }
    }
    Ok(frames)
}

/// What backtraces call the frames of the method that `awkward.rb` makes with `define_method`.
const NAMED_BY_BLOCK: [(&str, &str); 2] = [
    ("Awkward::Größe#defined_by_block", "block in <class:Größe>"),
    ("block in Awkward::Größe#defined_by_block", "block (2 levels) in <class:Größe>"),
];

/// As that version would print it.
fn as_printed(frame: &str, version: Minor) -> String {
    let label = parts(frame).0;
    if let Some((_, theirs)) = NAMED_BY_BLOCK.iter().find(|(ours, _)| *ours == label) {
        return frame.replacen(label, theirs, 1);
    }
    let start = label.rfind(' ').map_or(0, |space| space + 1);
    match label[start..].find(['#', '.']).filter(|_| version < QUALIFIED) {
        Some(mark) => format!("{}{}", &frame[..start], &frame[start + mark + 1..]),
        None => frame.into(),
    }
}

/// Compiled code has no line while it runs.
fn agree(ours: &[String], theirs: &[String], session: &Session) -> bool {
    let may_lack_line = |index| index + 1 == ours.len() && !session.job.flags.is_empty();
    let agrees = |(index, (own, other)): (usize, (&String, &String))| {
        let own = as_printed(own, session.version);
        own == *other || (may_lack_line(index) && own == parts(other).0)
    };
    ours.len() == theirs.len() && ours.iter().zip(theirs).enumerate().all(agrees)
}

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for place in ["main", "thread", "fiber"] {
        let (printed, profile) = session.measure(&format!("awkward {place}"), 300)?;
        let theirs = expected(printed.iter().map(String::as_str))?;
        let mut check =
            Check::share(&format!("own backtrace: {place}"), &profile, 0.99, |it| agree(&it.0, &theirs, session));
        if !check.notes.is_empty() {
            check.notes = [Some(theirs.join(";")), profile.0.first().map(|(stack, _)| stack.0.join(";"))]
                .into_iter()
                .flatten()
                .collect();
        }
        checks.push(check);
        if place == "fiber" {
            let has_all = |stack: &Stack| {
                let mut own = labels(stack).into_iter();
                CLASSES.iter().all(|wanted| own.any(|label| label == *wanted))
            };
            checks.push(Check::share("classes against a written list", &profile, 0.99, has_all));
        }
    }
    Ok(checks)
}

pub(super) fn dump(session: &mut Session) -> Result<Vec<Check>> {
    let printed = session.node.run("parked sleeping popping in_a_fiber reading spinning")?;
    let mut command = Command::new(&session.job.beamsight);
    let (json, _) = output_of(command.args(["dump", "--json", "--lines", &format!("--pid={}", session.node.pid())]))?;
    let dump: serde_json::Value = serde_json::from_str(&json)?;
    let threads = dump["processes"].as_array().context("the dump has no threads")?;

    let mut wrong = Vec::new();
    for line in &printed {
        let mut fields = line.split('|');
        let [address, name, state] = [(); 3].map(|()| fields.next().unwrap_or_default());
        let Some(own) = threads.iter().find(|thread| thread["name"] == name) else {
            wrong.push(format!("no thread is named {name}"));
            continue;
        };
        let stack: Vec<String> = serde_json::from_value(own["stack"].clone())?;
        let is_right = own["pid"] == format!("#<Thread:{address}>") && own["state"] == state;
        wrong.extend((!is_right || !agree(&stack, &expected(fields)?, session)).then(|| format!("{own} for {line}")));
    }
    // The dump also has the driver's own two threads, `main` and `reader`.
    let has_all = threads.len() == printed.len() + 2 && threads[0]["label"] == "main" && threads[1]["name"] == "reader";
    let names = || Vec::from_iter(threads.iter().map(|thread| thread["name"].to_string())).join(", ");
    wrong.extend((!has_all).then(|| format!("the threads are {}", names())));
    Ok(vec![Check::of("dump agrees with each thread's backtrace", wrong.is_empty() && !printed.is_empty(), wrong)])
}
