//! The options that say what to write, and where.

use crate::console::wrong_usage;
use beamsight_profile::{Format, GroupBy, View};
use clap::ValueEnum;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub(crate) struct Output {
    /// The file to write, or - for standard output [default: a new name in this folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The format [default: by the file's name, or svg if that has no ending]
    #[arg(short, long, ignore_case = true)]
    format: Option<Format>,
    /// Append the file and line to each frame
    #[arg(long)]
    lines: bool,
    /// Which frames to show
    #[arg(long, default_value = "all", ignore_case = true)]
    frames: Frames,
    /// Put a frame at the root of each stack that says whose it is
    #[arg(short, long, value_name = "WHAT", ignore_case = true)]
    group_by: Option<GroupBy>,
    /// In a flame graph, draw each level of a recursion, and do not fold them into one bar
    #[arg(long)]
    keep_recursion: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Frames {
    /// The VM's own, JIT, native and kernel frames
    All,
    /// Only Erlang functions, BIFs, NIFs, Ruby frames and markers
    Vm,
}

/// A file, or `-` for standard output, and what is to be written there.
pub(crate) struct OutputPath {
    pub path: PathBuf,
    pub format: Format,
    /// Whether beamsight has made the name up, so that a file of that name is another run's.
    pub is_made_up: bool,
}

impl Output {
    /// The format that `--format` or else the file's name asks for. Exits if the name has an unknown ending.
    pub fn format(&self) -> Format {
        let format = self.format.or_else(|| self.output.as_deref().map_or(Some(Format::Svg), format_of));
        format.unwrap_or_else(|| {
            let endings = Vec::from_iter(Format::value_variants().iter().map(|format| format.endings()[0])).join(", ");
            wrong_usage(&format!("no format goes with that name: end it in one of {endings}, or give --format"))
        })
    }

    /// Like [`Self::format`], but `None` if neither `--output` nor `--format` was given. `trace` then writes no file.
    pub fn chosen_format(&self) -> Option<Format> {
        (self.output.is_some() || self.format.is_some()).then(|| self.format())
    }

    /// Without `--output`, the file's name is `stem` and the format's usual ending.
    pub fn path(&self, stem: &str) -> OutputPath {
        let format = self.format();
        let path = self.output.clone().unwrap_or_else(|| format!("{stem}{}", format.endings()[0]).into());
        OutputPath { path, format, is_made_up: false }
    }

    /// As [`Self::path`], for a recording. Its default name replaces no file.
    pub fn new_path(&self, stem: &str) -> OutputPath {
        OutputPath { is_made_up: self.output.is_none(), ..self.path(stem) }
    }

    pub fn view(&self) -> View {
        let mut view = View::default();
        view.lines = self.lines;
        view.vm_frames_only = self.frames == Frames::Vm;
        view.group_by = self.group_by;
        view.keeps_recursion = self.keep_recursion;
        view
    }
}

/// The format that a file's name asks for: SVG if it has no ending, and `None` if the ending is unknown.
pub(crate) fn format_of(path: &Path) -> Option<Format> {
    let name = path.to_string_lossy().to_lowercase();
    let fits = |format: &Format| format.endings().iter().any(|ending| name.ends_with(ending));
    // An ending such as `.png` asks for a format that we lack. A number, such as a pid, does not count as an ending.
    let asks_for_another = path.extension().is_some_and(|it| it.to_string_lossy().contains(char::is_alphabetic));
    let default = if asks_for_another { None } else { Some(Format::Svg) };
    Format::value_variants().iter().copied().find(fits).or(default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_chooses_its_format() {
        for (format, names) in [
            (Some(Format::Pprof), &["a.PB.GZ", "a.pprof"][..]),
            (Some(Format::Firefox), &["a.json.gz"]),
            (Some(Format::Speedscope), &["a.speedscope.json"]),
            (Some(Format::Capture), &["a.beamsight"]),
            (Some(Format::Html), &["a.html", "a.HTM"]),
            (Some(Format::Folded), &["a.txt", "a.collapsed"]),
            (Some(Format::Svg), &["a.svg", "-", "a", "a.4242", "/dev/null", "out.d/a"]),
            (None, &["a.json", "a.png", "a.PDF", "a.svg.gz", "a.pb", "perf.data"]),
        ] {
            names.iter().for_each(|name| assert_eq!(format_of(Path::new(name)), format, "{name}"));
        }
    }
}
