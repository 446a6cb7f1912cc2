//! Lays out rows of figures, each with a name at its end.

use std::io::{self, Write};

/// A name is cut to this many characters.
const MAX_NAME: usize = 160;

enum Line {
    Row(Vec<String>),
    /// Text under a row, which starts where the names do.
    Remark(String),
}

/// The first row has the columns' titles. A column that has nothing under its title is left out.
pub(super) struct Table(Vec<Line>);

impl Table {
    pub fn new<const N: usize>(titles: [&str; N]) -> Self {
        Self(vec![Line::Row(titles.map(String::from).into())])
    }

    pub fn row<const N: usize>(&mut self, cells: [String; N]) {
        self.0.push(Line::Row(cells.into()));
    }

    pub fn remarks(&mut self, remarks: impl IntoIterator<Item = String>) {
        self.0.extend(remarks.into_iter().map(Line::Remark));
    }

    /// Writes nothing if it has no rows.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let rows =
            Vec::from_iter(self.0.iter().filter_map(|line| if let Line::Row(row) = line { Some(row) } else { None }));
        let [titles, body @ ..] = &rows[..] else { return Ok(()) };
        let width = |column: usize| {
            let widest = body.iter().map(|row| row[column].chars().count()).max().filter(|&width| width > 0);
            widest.map(|width| width.max(titles[column].chars().count()))
        };
        let widths = Vec::from_iter((0..titles.len() - 1).map(width));
        for line in self.0.iter().filter(|_| !body.is_empty()) {
            let (cells, name) = match line {
                Line::Row(row) => (&row[..widths.len()], cut(&row[widths.len()])),
                Line::Remark(text) => (&[][..], format!("  {text}")),
            };
            for (column, width) in widths.iter().enumerate().filter_map(|(column, width)| Some((column, (*width)?))) {
                write!(out, "  {:>width$}", cells.get(column).map_or("", |cell| cell))?;
            }
            writeln!(out, "  {name}")?;
        }
        Ok(())
    }
}

fn cut(name: &str) -> String {
    name.char_indices().nth(MAX_NAME).map_or(name.into(), |(end, _)| format!("{}...", &name[..end]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_aligned_and_an_empty_column_is_left_out() {
        let mut table = Table::new(["SIZE", "GROWTH", "NAME"]);
        table.row(["10.5 MiB", "", "größe"].map(String::from));
        table.remarks(["a remark".into()]);
        let mut text = Vec::new();
        table.write(&mut text).unwrap();
        assert_eq!(String::from_utf8(text).unwrap(), "      SIZE  NAME\n  10.5 MiB  größe\n              a remark\n");
    }
}
