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

/// Holders come first, by the bytes that they gain. Then counts, and then the parts of the resident size that have no holders.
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

    let held: f64 = sizes.iter().map(|rising| rising.rate).sum();
    for &(part, _) in survey.resident.iter().flat_map(|resident| &resident.parts) {
        // A class that grows no faster than the holders do is explained by them, and so is the room that grows along with it.
        let is_news = |&rate: &f64| part == Part::Malloc && survey.totals.classes.is_ok() || rate > 2.0 * held;
        let rate = rate(Subject::Part(part), Figure::Bytes).filter(is_news).filter(|_| part != Part::NotResident);
        sizes.extend(rate.map(|rate| bytes(part.name(), part_text(part).into(), rate)));
    }
    for unit in ["atoms", "processes", "ports", "tables"] {
        let pattern =
            survey.newest_atoms.first().filter(|_| unit == "atoms").map(|it| format!("mostly {}", it.pattern));
        let subject = pattern.unwrap_or_else(|| format!("all {unit}"));
        counts.extend(rate(Subject::Count(unit), Figure::Count).map(|rate| Rising { kind: unit, subject, rate, unit }));
    }
    sizes.sort_by(|one, other| other.rate.total_cmp(&one.rate));
    // What grows with no holder, while atoms do, is mostly those atoms.
    let is_unheld =
        |rising: &Rising| [Part::OtherSystem, Part::Atom, Part::Unused].map(Part::name).contains(&rising.kind);
    let unheld = Vec::from_iter(sizes.extract_if(.., |rising| is_unheld(rising)));
    sizes.into_iter().chain(counts).chain(unheld).collect()
}
