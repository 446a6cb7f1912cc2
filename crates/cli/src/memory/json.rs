//! `memory --json`. docs/memory.md lists the fields.

use super::rising;
use beamsight_engine::memory::{Figure, Mailbox, OwnedTable, ProcessRow, Subject, Survey, Trend};
use beamsight_runtime::accounting::{HeldBinaries, Limit};
use serde_json::{Map, Value, json};
use std::io::{self, Write};

struct Document<'a>(&'a Survey);

pub(super) fn write(survey: &Survey, top: usize, out: &mut dyn Write) -> io::Result<()> {
    let document = Document(survey);
    // The long lists are written a row at a time, so that they are never all in memory as JSON.
    let lists: [(&str, &mut dyn Iterator<Item = Value>); 6] = [
        ("processes", &mut survey.processes.iter().map(|row| document.process(row))),
        ("groups", &mut document.groups().take(top)),
        ("binary_holders", &mut survey.binary_holders.iter().map(|row| document.binary_holder(row))),
        ("ets", &mut survey.tables.iter().map(|table| document.table(table))),
        ("mailboxes", &mut survey.mailboxes.iter().map(|mailbox| document.mailbox(mailbox))),
        (
            "modules",
            &mut survey
                .modules
                .iter()
                .take(top)
                .map(|it| json!({"name": it.name, "code": it.code, "literals": it.literals})),
        ),
    ];
    let head = document.head().to_string();
    write!(out, "{}", head.strip_suffix('}').unwrap_or(&head))?;
    for (name, rows) in lists {
        write!(out, ",\"{name}\":[")?;
        rows.enumerate().try_for_each(|(index, row)| write!(out, "{}{row}", if index == 0 { "" } else { "," }))?;
        write!(out, "]")?;
    }
    writeln!(out, "}}")
}

fn binaries(held: HeldBinaries) -> Value {
    json!({"bytes": held.share, "references": held.references, "is_estimate": held.is_estimate})
}

impl Document<'_> {
    fn rate(&self, subject: Subject, figure: Figure) -> Option<f64> {
        Some((100.0 * self.0.history.as_ref()?.growth(subject, figure)?.rate).round() / 100.0)
    }

    /// With a duration, adds `growth` and `trend` to `row`, and the rate of each of the `others` under its name.
    fn with_growth(&self, mut row: Value, subject: Subject, figure: Figure, others: &[(&str, Figure)]) -> Value {
        if let Some(history) = &self.0.history {
            row["trend"] = json!(history.growth(subject.clone(), figure).map(|growth| match growth.trend {
                Trend::Flat => "flat",
                Trend::Sawtooth => "sawtooth",
                Trend::Filling => "filling",
                Trend::Rising => "rising",
                Trend::Falling => "falling",
            }));
            for (name, figure) in [("growth", figure)].iter().chain(others) {
                row[name] = json!(self.rate(subject.clone(), *figure));
            }
        }
        row
    }

    /// All but the long lists.
    fn head(&self) -> Value {
        let survey = self.0;
        let (totals, resident) = (&survey.totals, survey.resident.as_ref());
        let classes = totals.classes.ok().map(|classes| classes.named());
        let allocators = totals.allocators.iter().enumerate().map(|(index, it)| {
            let resident = resident.and_then(|resident| resident.in_allocators.get(index));
            let row = json!({"name": it.name, "blocks": it.blocks, "carriers": it.carriers, "resident": resident});
            self.with_growth(row, Subject::Allocator(it.name), Figure::Bytes, &[])
        });
        let parts = resident.iter().flat_map(|resident| &resident.parts).map(|&(part, bytes)| {
            self.with_growth(json!({"name": part.name(), "bytes": bytes}), Subject::Part(part), Figure::Bytes, &[])
        });
        let held = survey.binaries.named().map(|(name, held)| {
            (name.into(), self.with_growth(binaries(held), Subject::Binaries(name), Figure::Bytes, &[]))
        });
        let limit = |name, count: Option<u64>, limit: Option<u64>| {
            self.with_growth(json!({"count": count, "limit": limit}), Subject::Count(name), Figure::Count, &[])
        };
        let hard_limit = |name, it: Option<Limit>| limit(name, it.map(|it| it.count), it.map(|it| it.limit));
        let mut atoms = hard_limit("atoms", totals.atoms);
        let newest = survey.newest_atoms.iter();
        atoms["newest"] = newest
            .map(|it| json!({"pattern": it.pattern, "count": it.count, "among": it.among, "example": it.example}))
            .collect();
        let persistent_terms = survey.persistent_terms.as_ref().map(|terms| {
            let largest = terms.largest.iter();
            let largest =
                largest.map(|(key, it)| json!({"key": key, "memory": it.memory, "binary_bytes": it.binaries.bytes}));
            let row = json!({"count": terms.count, "memory": terms.memory, "largest": Value::from_iter(largest)});
            self.with_growth(row, Subject::PersistentTerms, Figure::Bytes, &[("count_growth", Figure::Count)])
        });
        let mut head = json!({
            "os_pid": survey.os_process.pid,
            "runtime": survey.os_process.runtime,
            "node": survey.os_process.node,
            "rss": resident.map(|it| it.kernel.total),
            "swap": resident.map(|it| it.kernel.swapped),
            "cgroup": resident.and_then(|it| it.kernel.cgroup).map(|it| json!({"limit": it.limit, "usage": it.usage})),
            "resident": Value::from_iter(parts),
            "classes": classes.map(|classes| Map::from_iter(classes.map(|(name, bytes)| (name.into(), bytes.into())))),
            "allocators": Value::from_iter(allocators),
            "binaries": Map::from_iter(held),
            "persistent_terms": persistent_terms,
            "limits": {
                "atoms": hard_limit("atoms", totals.atoms),
                "processes": hard_limit("processes", totals.processes),
                "ports": hard_limit("ports", totals.ports),
                "tables": limit("tables", survey.table_count, totals.table_limit),
            },
            "atoms": atoms,
            "missing": Value::from_iter(survey.missing.iter().map(|(part, why)| json!({"part": part, "reason": why}))),
        });
        if let Some(history) = &survey.history {
            let rate =
                |(name, _): (&'static str, u64)| (name.into(), json!(self.rate(Subject::Class(name), Figure::Bytes)));
            let rising = rising::all(survey, history).into_iter();
            head["duration"] = history.duration().as_secs_f64().into();
            head["rss_growth"] = json!(self.rate(Subject::Resident, Figure::Bytes));
            head["class_growth"] = json!(classes.map(|classes| Map::from_iter(classes.map(rate))));
            head["growing"] = rising
                .map(|it| json!({"kind": it.kind, "subject": it.subject, "growth": it.rate.round(), "unit": it.unit}))
                .collect();
        }
        head
    }

    /// The fields that say which process a row is of.
    fn who(&self, row: &ProcessRow, mut rest: Value) -> Value {
        rest["pid"] = json!(self.0.pids.get(&row.holder.at.id));
        rest["name"] = json!(row.holder.names.name);
        rest["initial_call"] = json!(row.holder.names.initial_call);
        rest["function"] = json!(row.function);
        rest["label"] = json!(row.label);
        rest
    }

    /// The fields of a process's binaries.
    fn holder(&self, row: &ProcessRow) -> Value {
        let (held, queued) = (row.holder.binaries, row.holder.queued_binaries);
        let fields = json!({
            "binary_bytes": held.map(|it| it.bytes),
            "binary_share": held.map(|it| it.share),
            "binary_references": held.map(|it| it.references),
            "mailbox_binary_bytes": queued.bytes,
            "mailbox_binary_share": queued.share,
            "binary_bytes_is_estimate": held.is_some_and(|it| it.is_estimate) || queued.is_estimate,
            "binary_garbage": row.trace.map(|it| it.garbage),
            "binary_pinned": row.trace.map(|it| it.pinned),
            "binary_pinned_used": row.trace.map(|it| it.pinned_used),
        });
        self.who(row, fields)
    }

    fn binary_holder(&self, row: &ProcessRow) -> Value {
        self.with_growth(self.holder(row), Subject::Process(row.holder.at.id), Figure::BinaryBytes, &[])
    }

    fn process(&self, row: &ProcessRow) -> Value {
        let (mut fields, memory) = (self.holder(row), row.holder.memory);
        fields["memory"] = json!(memory.map(|it| it.total()));
        fields["memory_is_estimate"] = memory.is_some_and(|it| it.is_estimate).into();
        for (name, bytes) in memory.unwrap_or_default().parts() {
            fields[name] = json!(memory.and(Some(bytes)));
        }
        fields["message_queue_len"] = json!(row.holder.message_queue_len);
        fields["dictionary_entries"] = json!(row.trace.map(|it| it.dictionary_entries));
        fields["dictionary_terms"] = json!(row.trace.map(|it| it.dictionary_terms));
        let others = [("binary_growth", Figure::BinaryBytes), ("message_queue_growth", Figure::Count)];
        self.with_growth(fields, Subject::Process(row.holder.at.id), Figure::Bytes, &others)
    }

    fn groups(&self) -> impl Iterator<Item = Value> {
        self.0.groups.iter().map(|group| {
            let mut fields = json!({
                "name": group.name,
                "function": group.function,
                "count": group.count,
                "memory": group.memory.total(),
                "memory_is_estimate": group.memory.is_estimate,
                "binary_share": group.binaries,
                "mailbox_binary_share": group.queued_binaries,
                "message_queue_len": group.message_queue_len,
            });
            group.memory.parts().into_iter().for_each(|(name, bytes)| fields[name] = bytes.into());
            self.with_growth(
                fields,
                Subject::Group(group.name.clone()),
                Figure::Bytes,
                &[("count_growth", Figure::Count)],
            )
        })
    }

    fn table(&self, owned: &OwnedTable) -> Value {
        let (table, held, owner) = (&owned.table, owned.binaries, &owned.owner_names);
        let fields = json!({
            "name": table.name,
            "owner": {"pid": self.0.pids.get(&owned.owner.id), "name": owner.name, "initial_call": owner.initial_call},
            "type": table.kind,
            "size": table.rows,
            "memory": table.memory,
            "binary_bytes": held.map(|it| it.bytes),
            "binary_share": held.map(|it| it.share),
            "binary_used": held.map(|it| it.used),
            "binary_bytes_is_estimate": held.is_some_and(|it| it.is_estimate),
        });
        self.with_growth(fields, Subject::Table(table.serial), Figure::Bytes, &[("size_growth", Figure::Count)])
    }

    fn mailbox(&self, mailbox: &Mailbox) -> Value {
        let shapes = mailbox.shapes.iter().map(|it| {
            json!({
                "shape": it.shape,
                "count": it.count,
                "bytes": it.bytes,
                "binary_share": it.binary_share,
                "is_estimate": it.is_estimate,
                "example": it.example,
            })
        });
        let fields = json!({"length": mailbox.length, "sampled": mailbox.sampled, "shapes": Value::from_iter(shapes)});
        let subject = Subject::Process(mailbox.process.holder.at.id);
        self.with_growth(self.who(&mailbox.process, fields), subject, Figure::Count, &[])
    }
}
