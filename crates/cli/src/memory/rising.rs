//! What grows, gathered from all rankings of a survey.

use super::text::{group_name, members, part_text, process_name, table_name};
use beamsight_engine::memory::{Figure, Growth, History, Part, Subject, Survey, Trend};

/// One thing that grows steadily.
pub(super) struct Rising {
    /// `heap`, `mailbox`, `binary`, `ets`, `group`, `ets_group`, `persistent_term`, a part of the resident size, or what is
    /// counted against a limit.
    pub kind: &'static str,
    pub subject: String,
    /// In a second.
    pub rate: f64,
    /// `bytes`, or what is counted.
    pub unit: &'static str,
}

/// What gains the most bytes comes first, then what is counted, and then what merely follows from those.
pub(super) fn all(survey: &Survey, history: &History) -> Vec<Rising> {
    let rate = |subject, figure| match history.growth(subject, figure) {
        Some(Growth { trend: Trend::Rising, rate }) => Some(rate),
        _ => None,
    };
    let bytes = |kind, subject: String, rate| Rising { kind, subject, rate, unit: "bytes" };
    let mut sizes = Vec::new();
    let mut counts = Vec::new();
    for row in &survey.processes {
        let subject = Subject::Process(row.holder.at.id);
        let Some(total) = rate(subject.clone(), Figure::Bytes) else { continue };
        let is_of_binaries = rate(subject.clone(), Figure::BinaryBytes).is_some_and(|binaries| 2.0 * binaries > total);
        let kind = match rate(subject, Figure::Count) {
            Some(_) => "mailbox",
            None if is_of_binaries => "binary",
            None => "heap",
        };
        sizes.push(bytes(kind, process_name(survey, row), total));
    }
    for mailbox in &survey.mailboxes {
        let rate = rate(Subject::Process(mailbox.process.holder.at.id), Figure::Count);
        let subject = process_name(survey, &mailbox.process);
        counts.extend(rate.map(|rate| Rising { kind: "mailbox", subject, rate, unit: "messages" }));
    }
    for owned in &survey.tables {
        sizes.extend(
            rate(Subject::Table(owned.table.serial), Figure::Bytes)
                .map(|it| bytes("ets", table_name(survey, owned), it)),
        );
    }
    for group in survey.groups.iter().filter(|group| group.count > 1) {
        let rate = rate(Subject::Group(group.name.clone()), Figure::Bytes);
        // A group that grows by one of its members says nothing new.
        let own = survey.processes.iter().filter(|row| group_name(row) == Some(&group.name));
        let fastest =
            own.map(|row| history.growth(Subject::Process(row.holder.at.id), Figure::Bytes).map_or(0.0, |it| it.rate));
        let rate = rate.filter(|&rate| rate > 1.5 * fastest.fold(0.0, f64::max));
        sizes.extend(rate.map(|rate| bytes("group", members(group), rate)));
    }
    for group in survey.table_groups.iter().filter(|group| group.count > 1) {
        let subject = Subject::TableGroup(group.name.clone());
        let rate = rate(subject.clone(), Figure::Count).and(rate(subject, Figure::Bytes));
        sizes.extend(rate.map(|rate| bytes("ets_group", format!("{} × {}", group.count, group.name), rate)));
    }
    sizes.extend(
        rate(Subject::PersistentTerms, Figure::Bytes).map(|it| bytes("persistent_term", "all terms".into(), it)),
    );

    // A part that grows not much faster than the holders in it do says nothing new.
    let explained = |part| {
        let is_in_it = |kind: &str| match part {
            Part::Processes => ["heap", "mailbox", "binary", "group"].contains(&kind),
            Part::Ets => kind.starts_with("ets"),
            Part::OtherSystem => kind == "persistent_term",
            Part::Binary => kind != "heap",
            Part::Unused | Part::Allocated => true,
            Part::Malloc => survey.totals.classes.is_err(),
            _ => false,
        };
        sizes.iter().filter(|rising| is_in_it(rising.kind)).map(|rising| rising.rate).sum::<f64>()
    };
    let parts =
        survey.resident.iter().flat_map(|resident| &resident.parts).filter(|(part, _)| *part != Part::NotResident);
    let has_atoms = rate(Subject::Count("atoms"), Figure::Count).is_some();
    let (mut causes, mut symptoms) = (Vec::new(), Vec::new());
    for &(part, _) in parts {
        let explained = explained(part);
        let Some(rate) = rate(Subject::Part(part), Figure::Bytes).filter(|&rate| rate > 2.0 * explained) else {
            continue;
        };
        // Unused room follows from other growth, and so does the memory that new atoms take.
        let follows =
            explained > 0.0 || part == Part::Unused || has_atoms && matches!(part, Part::OtherSystem | Part::Atom);
        if follows { &mut symptoms } else { &mut causes }.push(bytes(part.name(), part_text(part).into(), rate));
    }
    sizes.extend(causes);
    for unit in ["atoms", "processes", "ports", "tables"] {
        let pattern = survey
            .newest_atoms
            .first()
            .filter(|it| unit == "atoms" && 2 * it.count > it.among)
            .map(|it| format!("mostly {}", it.pattern));
        let subject = pattern.unwrap_or_else(|| format!("all {unit}"));
        counts.extend(rate(Subject::Count(unit), Figure::Count).map(|rate| Rising { kind: unit, subject, rate, unit }));
    }
    sizes.sort_by(|one, other| other.rate.total_cmp(&one.rate));
    sizes.into_iter().chain(counts).chain(symptoms).collect()
}
