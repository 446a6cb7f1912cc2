//! Writes one page that opens offline.
//!
//! Findings and fixed tables are plain HTML, so they can be read where scripts are blocked. The scripts in `web/` draw the
//! rest from [`data`]. Text from the target is escaped here, or reaches the page only as the text of an element. The page's
//! own policy forbids every request.

mod data;

use super::picture::FIT_SCRIPT;
use super::view::View;
use crate::model::{Difference, Profile};
use html_escape::{encode_double_quoted_attribute, encode_text};
use serde::Serialize;
use std::io::{self, Write};

const STYLE: &str = include_str!("../web/page.css");
const SCRIPTS: [&str; 7] = [
    FIT_SCRIPT,
    include_str!("../web/data.js"),
    include_str!("../web/flame.js"),
    include_str!("../web/tables.js"),
    include_str!("../web/timeline.js"),
    include_str!("../web/waits.js"),
    include_str!("../web/page.js"),
];
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
const CUT: &str =
    "There are too many different stacks for one page. The rarest end early, and count as their callers' own time.";

/// All that a page shows. A part that is empty is left out.
#[derive(Default)]
pub struct Page<'a> {
    pub title: String,
    /// Where and when it was recorded.
    pub subtitle: String,
    /// The zero of the timeline, if that is before any sample.
    pub start_unix_ns: Option<u64>,
    /// One line above the findings.
    pub verdict: Option<String>,
    pub findings: Vec<Card>,
    /// Each a name and a value.
    pub vital_signs: Vec<(String, String)>,
    /// What the reader should know that the page lacks.
    pub missing: Vec<String>,
    pub profiles: Vec<&'a Profile>,
    /// An older recording, and how the first profile differs from it.
    pub base: Option<(&'a Profile, &'a Difference)>,
    /// Drawn on the timeline.
    pub series: Vec<Series>,
    /// If there are none, they are taken from a wall-clock profile.
    pub waits: Vec<Wait>,
    pub tables: Vec<Table>,
}

/// One finding.
pub struct Card {
    /// `critical`, `warning` or `note`.
    pub severity: &'static str,
    pub kind: &'static str,
    pub summary: String,
    pub evidence: Vec<String>,
    pub next: String,
}

/// A size over time.
pub struct Series {
    pub name: String,
    /// Nanoseconds after the Unix epoch, and bytes.
    pub points: Vec<(u64, u64)>,
}

/// An edge in the graph of who waits on whom.
#[derive(Debug, PartialEq, Serialize)]
pub struct Wait {
    pub caller: String,
    pub callee: String,
    /// How many wait so, on average.
    pub count: f64,
}

pub struct Table {
    pub title: &'static str,
    /// The first column has names, and the others have figures.
    pub columns: Vec<&'static str>,
    pub rows: Vec<(String, Vec<Figure>)>,
}

/// A number to sort by, and its text.
pub type Figure = (f64, String);

impl<'a> Page<'a> {
    /// The page of one profile alone.
    pub fn of(profile: &'a Profile) -> Self {
        let heading = &profile.heading;
        let subtitle = Self::subtitle(&heading.host, heading.start_unix_ns, profile.duration.as_secs_f64());
        Self { title: profile.title(), subtitle, profiles: vec![profile], ..Self::default() }
    }

    pub fn subtitle(host: &str, start_unix_ns: u64, seconds: f64) -> String {
        let start = std::time::UNIX_EPOCH + std::time::Duration::from_nanos(start_unix_ns);
        let place = if host.is_empty() { String::new() } else { format!(" on the host {host}") };
        let length = if seconds > 0.0 { format!("{seconds:.1} s from") } else { "at".into() };
        format!("{length} {}{place}", humantime::format_rfc3339_seconds(start))
    }

    pub fn write(&self, view: View, out: &mut dyn Write) -> io::Result<()> {
        let (title, subtitle) = (encode_text(&self.title), encode_text(&self.subtitle));
        write!(
            out,
            r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}"><link rel="icon" href="data:,">
<title>{title}</title><style>{STYLE}</style></head>
<body><header><h1>{title}</h1><p>{subtitle}</p></header><main>
"#
        )?;
        self.write_findings(out)?;
        let (data, is_cut) = data::encode(self, view)?;
        if is_cut {
            writeln!(out, r#"<ul class="missing"><li>{CUT}</li></ul>"#)?;
        }
        let (first, rest) = self.tables.split_at(if self.base.is_some() { self.tables.len() } else { 0 });
        first.iter().try_for_each(|table| table.write(out))?;
        writeln!(
            out,
            r#"<div id="drawn"><noscript><p>The timeline and the graphs need JavaScript.</p></noscript></div>"#
        )?;
        rest.iter().try_for_each(|table| table.write(out))?;
        writeln!(out, r#"</main><script id="data" type="application/octet-stream">{data}</script>"#)?;
        writeln!(out, "<script>\n\"use strict\";\n{}</script></body></html>", SCRIPTS.concat())
    }

    fn write_findings(&self, out: &mut dyn Write) -> io::Result<()> {
        let items =
            |lines: &[String]| String::from_iter(lines.iter().map(|line| format!("<li>{}</li>", with_code(line))));
        writeln!(out, r#"<section id="findings">"#)?;
        if let Some(verdict) = &self.verdict {
            writeln!(out, "<h2>{}</h2>", encode_text(verdict))?;
        }
        for Card { severity, kind, summary, evidence, next } in &self.findings {
            writeln!(
                out,
                r#"<article class="{severity}"><p class="tag">{severity} · {kind}</p><h3>{}</h3><ul>{}</ul><p><b>Next:</b> {}</p></article>"#,
                with_code(summary),
                items(evidence),
                with_code(next),
            )?;
        }
        let sign = |(name, value): &(String, String)| {
            format!("<div><dt>{}</dt><dd>{}</dd></div>", encode_text(name), encode_text(value))
        };
        writeln!(out, "<dl>{}</dl>", String::from_iter(self.vital_signs.iter().map(sign)))?;
        writeln!(out, r#"<ul class="missing">{}</ul></section>"#, items(&self.missing))
    }
}

/// Escapes `text`, and sets what is between backticks as code.
fn with_code(text: &str) -> String {
    let pairs = text.matches('`').count() / 2;
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => encode_text(part).into_owned(),
        _ => format!("<code>{}</code>", encode_text(part)),
    };
    text.splitn(2 * pairs + 1, '`').enumerate().map(part).collect()
}

impl Table {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let heading = |column: &&str| format!("<th><button>{}</button></th>", encode_text(column));
        let (title, headings) =
            (encode_double_quoted_attribute(self.title), String::from_iter(self.columns.iter().map(heading)));
        writeln!(
            out,
            r#"<section><h2>{title}</h2><div class="scroll"><table aria-label="{title}"><thead><tr>{headings}</tr></thead><tbody>"#
        )?;
        for (name, figures) in &self.rows {
            let cell = |(number, text): &Figure| format!(r#"<td data-number="{number}">{}</td>"#, encode_text(text));
            writeln!(out, "<tr><td>{}</td>{}</tr>", encode_text(name), String::from_iter(figures.iter().map(cell)))?;
        }
        writeln!(out, "</tbody></table></div></section>")
    }
}
