//! `memory` for a terminal: one screen, with what grows at its top.

use super::rising;
use super::table::Table;
use beamsight_engine::memory::{Figure, Group, OwnedTable, Part, ProcessRow, Subject, Survey, Trend, weight};
use beamsight_profile::{Process, UNKNOWN};
use beamsight_runtime::accounting::{HeldBinaries, Limit};
use indicatif::{HumanBytes, HumanCount};
use std::io::{self, Write};
use std::sync::Arc;

/// Smaller holders of binaries, and smaller garbage, pins and dictionaries, are not worth a line.
const NOTABLE_BYTES: u64 = 256 << 10;
/// A limit is pointed out from this share on.
const NEAR_LIMIT: f64 = 0.8;
const SHAPES_OF_EACH_MAILBOX: usize = 3;

fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

fn size_unless_zero(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { size(bytes) }
}

fn signed_size(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { "-" } else { "" }, size(bytes.unsigned_abs()))
}

fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

fn about(is_estimate: bool, figure: String) -> String {
    if is_estimate && !figure.is_empty() { format!("~{figure}") } else { figure }
}

/// `unit` is `bytes`, or else what is counted.
fn rate_text(rate: f64, unit: &str) -> String {
    let amount = match unit {
        "bytes" => size(rate.abs() as u64),
        _ if rate.abs() < 10.0 => format!("{:.1} {unit}", rate.abs()),
        _ => format!("{} {unit}", count(rate.abs() as u64)),
    };
    format!("{}{}/s", if rate < 0.0 { '-' } else { '+' }, amount.trim_end())
}

pub(super) fn part_text(part: Part) -> &'static str {
    match part {
        Part::OtherSystem => "other system: literals, persistent terms, ports, drivers, enif_alloc",
        Part::Allocated => "in the allocators that are enabled",
        Part::NotResident => "allocated above, but never touched or swapped out",
        Part::Unused => "held unused by the allocators",
        Part::Malloc => "outside the allocators: malloc, as by NIFs, and thread stacks",
        Part::Files => "the program, its libraries and mapped files",
        Part::Shared => "shared memory, and the second mapping of JIT code",
        _ => part.name(),
    }
}

/// The name that a process is summed under.
pub(super) fn group_name(row: &ProcessRow) -> Option<&Arc<str>> {
    row.holder.names.name.as_ref().or(row.holder.names.initial_call.as_ref())
}

fn who(survey: &Survey, id: u64, names: &Process, label: Option<&Arc<str>>) -> String {
    let known = [survey.pids.get(&id), names.name.as_ref().or(names.initial_call.as_ref()), label];
    let text = Vec::from_iter(known.into_iter().flatten().map(|text| &**text)).join(" ");
    if text.is_empty() { UNKNOWN.into() } else { text }
}

pub(super) fn process_name(survey: &Survey, row: &ProcessRow) -> String {
    let function = row.function.as_ref().map_or(String::new(), |function| format!(" in {function}"));
    who(survey, row.holder.at.id, &row.holder.names, row.label.as_ref()) + &function
}

pub(super) fn members(group: &Group) -> String {
    let function = group.function.as_ref().map_or(String::new(), |function| format!(", mostly in {function}"));
    format!("{} × {}{function}", count(group.count), group.name)
}

pub(super) fn table_name(survey: &Survey, owned: &OwnedTable) -> String {
    format!("{}, owned by {}", owned.table.name, who(survey, owned.owner.id, &owned.owner_names, None))
}

/// The remark on references that are to far less than what they keep alive.
fn pins(held: HeldBinaries, whose: &str) -> Option<String> {
    let is_notable = held.share >= NOTABLE_BYTES && held.used < held.share / 4;
    is_notable.then(|| pin_text(whose, held.used, held.share))
}

fn pin_text(whose: &str, used: u64, pinned: u64) -> String {
    format!("pieces of {} in {whose} pin binaries of {}: binary:copy/1 would free those", size(used), size(pinned))
}

struct Screen<'a> {
    survey: &'a Survey,
    top: usize,
    out: &'a mut dyn Write,
}

pub(super) fn write(survey: &Survey, top: usize, out: &mut dyn Write) -> io::Result<()> {
    let mut screen = Screen { survey, top, out };
    screen.heading()?;
    screen.rising()?;
    screen.resident()?;
    screen.processes()?;
    screen.binaries()?;
    screen.tables()?;
    screen.mailboxes()?;
    screen.constants()?;
    screen.limits()?;
    survey.missing.iter().try_for_each(|(part, why)| writeln!(screen.out, "Missing: {part}, since {why}"))
}

impl Screen<'_> {
    /// Empty without a duration, and for a figure that is flat.
    fn growth(&self, subject: Subject, figure: Figure) -> String {
        let Some(history) = &self.survey.history else { return String::new() };
        history.growth(subject, figure).map_or("?".into(), |growth| match growth.trend {
            Trend::Flat => String::new(),
            Trend::Sawtooth => "varies".into(),
            Trend::Filling => "filling".into(),
            Trend::Rising | Trend::Falling => {
                rate_text(growth.rate, if figure == Figure::Count { "" } else { "bytes" })
            }
        })
    }

    fn heading(&mut self) -> io::Result<()> {
        let vm = &self.survey.os_process;
        let mut line = format!("{} ({})", vm.runtime, vm.details());
        if let Some(kernel) = self.survey.resident.as_ref().map(|resident| resident.kernel) {
            line += &format!(": {} resident", size(kernel.total));
            line.extend((kernel.swapped > 0).then(|| format!(", {} swapped out", size(kernel.swapped))));
            line += &kernel.cgroup.map_or(", with no cgroup limit in sight".into(), |it| {
                let share = 100.0 * kernel.total as f64 / it.limit as f64;
                format!(", {share:.0}% of its cgroup's limit of {}. The cgroup uses {}", size(it.limit), size(it.usage))
            });
        }
        writeln!(self.out, "{line}")
    }

    fn rising(&mut self) -> io::Result<()> {
        let Some(history) = &self.survey.history else { return Ok(()) };
        let (all, seconds) = (rising::all(self.survey, history), history.duration().as_secs_f64());
        let title = match all[..] {
            _ if !history.is_long_enough() => "The watching ended too soon to tell what grows,",
            [] => "Nothing grew steadily",
            _ => "What grew steadily",
        };
        writeln!(self.out, "\n{title} in {seconds:.1} s")?;
        let mut table = Table::new(["GROWTH", "KIND", "WHAT"]);
        for rising in all.into_iter().take(self.top.saturating_mul(2)) {
            table.row([rate_text(rising.rate, rising.unit), rising.kind.into(), rising.subject]);
        }
        table.write(self.out)?;
        for row in self.survey.processes.iter().filter(|_| history.is_long_enough()) {
            let doubt = match history.growth(Subject::Process(row.holder.at.id), Figure::Bytes) {
                None => "could too seldom be read to tell whether it grows",
                Some(growth) if growth.trend == Trend::Filling => {
                    "is filling its heap: watch for longer to tell a leak from garbage"
                }
                Some(_) => continue,
            };
            writeln!(self.out, "  {} {doubt}", process_name(self.survey, row))?;
        }
        Ok(())
    }

    fn resident(&mut self) -> io::Result<()> {
        let Some(resident) = &self.survey.resident else { return self.classes() };
        writeln!(self.out, "\nWhere the resident size went")?;
        let mut table = Table::new(["SIZE", "SHARE", "GROWTH", "PART"]);
        for &(part, bytes) in resident.parts.iter().filter(|&&(part, bytes)| bytes != 0 || part == Part::Unexplained) {
            let mut text = part_text(part).to_owned();
            let spare = self.survey.totals.allocators.iter().zip(&resident.in_allocators);
            match (part, spare.map(|(it, own)| (own.saturating_sub(it.blocks), it.name)).max()) {
                (Part::Unused, Some((most, name))) => text += &format!(", {} of it by {name}", size(most)),
                (Part::Malloc, _) if self.survey.totals.classes.is_err() => {
                    text += "; also what the allocators that are off would have"
                }
                _ => {}
            }
            let share = format!("{}%", (100.0 * bytes as f64 / resident.kernel.total.max(1) as f64).round() as i64);
            table.row([signed_size(bytes), share, self.growth(Subject::Part(part), Figure::Bytes), text]);
        }
        table.write(self.out)
    }

    /// A core does not tell what was resident.
    fn classes(&mut self) -> io::Result<()> {
        let Ok(classes) = self.survey.totals.classes else { return Ok(()) };
        writeln!(self.out, "\nWhat the VM had allocated")?;
        let mut table = Table::new(["SIZE", "CLASS"]);
        classes.named().into_iter().for_each(|(name, bytes)| table.row([size(bytes), name.into()]));
        table.write(self.out)
    }

    fn processes(&mut self) -> io::Result<()> {
        let survey = self.survey;
        writeln!(self.out, "\nProcesses, with their shares of binaries")?;
        let mut table = Table::new(["TOTAL", "GROWTH", "HEAP", "STACK", "MAILBOX", "DICT", "BINARIES", "PROCESS"]);
        for row in &survey.processes {
            let (holder, memory) = (&row.holder, row.holder.memory.unwrap_or_default());
            let known = |is_known: bool, text: String| if is_known { text } else { "?".into() };
            let held = holder.binaries.unwrap_or_default();
            let binaries = size_unless_zero(held.share + holder.queued_binaries.share);
            table.row([
                about(memory.is_estimate || held.is_estimate, size(weight(holder))),
                self.growth(Subject::Process(holder.at.id), Figure::Bytes),
                known(holder.memory.is_some(), size(memory.heap)),
                size_unless_zero(memory.stack),
                about(memory.is_estimate, size_unless_zero(memory.mailbox)),
                size_unless_zero(memory.dictionary),
                known(holder.binaries.is_some(), about(held.is_estimate, binaries)),
                process_name(survey, row),
            ]);
            let trace = row.trace.filter(|it| it.dictionary_terms >= NOTABLE_BYTES.max(memory.heap / 10));
            table.remarks(trace.map(|it| {
                format!(
                    "its dictionary has {} entries, with {} of the heap",
                    count(it.dictionary_entries),
                    size(it.dictionary_terms)
                )
            }));
        }
        table.write(self.out)?;

        let mut table =
            Table::new(["TOTAL", "GROWTH", "HEAP", "STACK", "MAILBOX", "DICT", "BINARIES", "PROCESSES TOGETHER"]);
        // A group of one is among the processes above.
        for group in survey.groups.iter().filter(|group| group.count > 1).take(self.top) {
            let memory = group.memory;
            table.row([
                about(memory.is_estimate, size(group.weight())),
                self.growth(Subject::Group(group.name.clone()), Figure::Bytes),
                size(memory.heap),
                size_unless_zero(memory.stack),
                size_unless_zero(memory.mailbox),
                size_unless_zero(memory.dictionary),
                size_unless_zero(group.binaries + group.queued_binaries),
                members(group),
            ]);
        }
        table.write(self.out)
    }

    fn binaries(&mut self) -> io::Result<()> {
        let survey = self.survey;
        let places = ["heaps", "mailboxes", "ETS", "persistent terms"].into_iter().zip(survey.binaries.named());
        let places = places.filter(|(_, (_, held))| held.share > 0);
        let mut parts = Vec::from_iter(
            places.map(|(place, (_, it))| format!("{} in {place}", about(it.is_estimate, size(it.share)))),
        );
        let unheld = survey.totals.classes.map_or(0, |classes| classes.binary.saturating_sub(survey.binaries.share()));
        parts.extend((unheld > 0).then(|| format!("{} in headers, ports, NIFs and the like", size(unheld))));
        writeln!(self.out, "\nBinaries: {}", if parts.is_empty() { "none".into() } else { parts.join(", ") })?;

        let mut table = Table::new(["SHARE", "GROWTH", "REFERS TO", "REFERENCES", "PROCESS"]);
        for row in &survey.binary_holders {
            let mut held = row.holder.binaries.unwrap_or_default();
            held.add(&row.holder.queued_binaries);
            if held.share < NOTABLE_BYTES {
                continue;
            }
            let growth = self.growth(Subject::Process(row.holder.at.id), Figure::BinaryBytes);
            let share = about(held.is_estimate, size(held.share));
            table.row([share, growth, size(held.bytes), count(held.references), process_name(survey, row)]);
            let trace = row.trace.unwrap_or_default();
            table.remarks((trace.garbage >= NOTABLE_BYTES).then(|| {
                format!(
                    "{} is garbage: it has had no full collection since it dropped that",
                    size(trace.garbage.min(held.share))
                )
            }));
            table.remarks(
                (trace.pinned >= NOTABLE_BYTES).then(|| pin_text("its heap", trace.pinned_used, trace.pinned)),
            );
            table.remarks(pins(row.holder.queued_binaries, "its mailbox"));
        }
        // What many processes share, or each have a little of, shows only in their group.
        let listed = |group: &Group| {
            let own = survey.binary_holders.iter().filter(|row| group_name(row) == Some(&group.name));
            own.map(|row| row.holder.binaries.map_or(0, |held| held.share) + row.holder.queued_binaries.share)
                .sum::<u64>()
        };
        let mut groups = Vec::from_iter(survey.groups.iter().map(|it| (it.binaries + it.queued_binaries, it)));
        groups.retain(|&(share, group)| group.count > 1 && share >= NOTABLE_BYTES && share > 2 * listed(group));
        groups.sort_by_key(|&(share, _)| std::cmp::Reverse(share));
        for (share, group) in groups.into_iter().take(self.top) {
            table.row([size(share), String::new(), String::new(), String::new(), members(group)]);
        }
        table.write(self.out)
    }

    fn tables(&mut self) -> io::Result<()> {
        let survey = self.survey;
        let Some(table_count) = survey.table_count else { return Ok(()) };
        writeln!(self.out, "\nETS tables: {}", count(table_count))?;
        let mut table = Table::new(["MEMORY", "BINARIES", "GROWTH", "ROWS", "TYPE", "TABLE"]);
        for owned in &survey.tables {
            table.row([
                size(owned.table.memory),
                owned.binaries.map_or("?".into(), |held| about(held.is_estimate, size_unless_zero(held.share))),
                self.growth(Subject::Table(owned.table.serial), Figure::Bytes),
                count(owned.table.rows),
                owned.table.kind.into(),
                table_name(survey, owned),
            ]);
            table.remarks(owned.binaries.and_then(|held| pins(held, "its rows")));
        }
        let least = survey.tables.last().map_or(0, OwnedTable::weight);
        for group in survey.table_groups.iter().filter(|it| it.count > 1 && it.weight() > least).take(self.top) {
            let growth = self.growth(Subject::TableGroup(group.name.clone()), Figure::Bytes);
            let name = format!("{} × {}", count(group.count), group.name);
            table.row([
                size(group.memory),
                size_unless_zero(group.binaries),
                growth,
                count(group.rows),
                String::new(),
                name,
            ]);
        }
        table.write(self.out)
    }

    fn mailboxes(&mut self) -> io::Result<()> {
        let survey = self.survey;
        writeln!(self.out, "\nMailboxes{}", if survey.mailboxes.is_empty() { ": all are empty" } else { "" })?;
        let mut table =
            Table::new(["MESSAGES", "GROWTH", "SIZE", "BINARIES", "PROCESS, AND THE SHAPES OF ITS MESSAGES"]);
        for mailbox in &survey.mailboxes {
            let growth = self.growth(Subject::Process(mailbox.process.holder.at.id), Figure::Count);
            table.row([
                count(mailbox.length),
                growth,
                String::new(),
                String::new(),
                process_name(survey, &mailbox.process),
            ]);
            table.remarks(mailbox.is_elusive.then(|| "none of its messages could be read before it took them".into()));
            let (shown, others) =
                mailbox.shapes.split_at(mailbox.shapes.len().min(SHAPES_OF_EACH_MAILBOX.max(self.top / 2)));
            for shape in shown {
                let [messages, bytes, binaries] =
                    [count(shape.count), size(shape.bytes), size_unless_zero(shape.binary_share)]
                        .map(|it| about(shape.is_estimate, it));
                table.row([messages, String::new(), bytes, binaries, format!("  {}", shape.shape)]);
                table.remarks(shape.example.as_ref().map(|example| format!("  such as {example}")));
            }
            if let rest @ 1.. = others.iter().map(|shape| shape.count).sum() {
                let rest = about(others[0].is_estimate, count(rest));
                table.row([rest, String::new(), String::new(), String::new(), "  of other shapes".into()]);
            }
        }
        table.write(self.out)
    }

    /// Persistent terms, code and literals.
    fn constants(&mut self) -> io::Result<()> {
        let (survey, shown) = (self.survey, self.top.div_ceil(2));
        writeln!(self.out)?;
        if let Some(terms) = &survey.persistent_terms {
            let largest = terms.largest.iter().take(shown);
            let largest = largest.map(|(key, it)| {
                format!("{} {}", key.as_deref().unwrap_or(UNKNOWN), size(it.memory + it.binaries.share))
            });
            let growth = self.growth(Subject::PersistentTerms, Figure::Bytes);
            let bytes = format!("{} {growth}", size(terms.memory + survey.binaries.persistent_terms.share));
            let largest = Vec::from_iter(largest).join(", ");
            writeln!(
                self.out,
                "Persistent terms: {} with {}. The largest: {largest}",
                count(terms.count),
                bytes.trim_end()
            )?;
        }
        let modules @ [_, ..] = &survey.modules[..] else { return Ok(()) };
        let code = size(modules.iter().map(|module| module.code).sum());
        let literals = modules.iter().map(|module| module.literals).sum::<Option<u64>>().map_or("?".into(), size);
        let largest =
            modules.iter().take(shown).map(|it| format!("{} {}", it.name, size(it.code + it.literals.unwrap_or(0))));
        let largest = Vec::from_iter(largest).join(", ");
        writeln!(
            self.out,
            "Modules: {} with {code} of code and {literals} of literals. The largest: {largest}",
            count(modules.len() as u64)
        )
    }

    fn limits(&mut self) -> io::Result<()> {
        let (survey, totals) = (self.survey, &self.survey.totals);
        writeln!(self.out, "\nLimits")?;
        let tables = survey.table_count.zip(totals.table_limit).map(|(count, limit)| Limit { count, limit });
        let mut table = Table::new(["COUNT", "LIMIT", "USED", "GROWTH", "OF"]);
        for (name, limit) in
            [("atoms", totals.atoms), ("processes", totals.processes), ("ports", totals.ports), ("tables", tables)]
        {
            let Some(Limit { count: used, limit }) = limit else { continue };
            let share = used as f64 / limit as f64;
            let remark = match name {
                "tables" if share > 1.0 => ": past this limit, finding one by its name only gets slower",
                "tables" => "",
                _ if share >= NEAR_LIMIT => ": NEAR THE LIMIT",
                _ => "",
            };
            let growth = self.growth(Subject::Count(name), Figure::Count);
            table.row([count(used), count(limit), format!("{:.0}%", 100.0 * share), growth, format!("{name}{remark}")]);
            for it in survey.newest_atoms.iter().take(self.top.div_ceil(2)).filter(|_| name == "atoms") {
                let example = it.example.as_ref().map_or(String::new(), |example| format!(", such as {example}"));
                table.remarks([format!(
                    "{} of the newest {} are {}{example}",
                    count(it.count),
                    count(it.among),
                    it.pattern
                )]);
            }
        }
        table.write(self.out)
    }
}
