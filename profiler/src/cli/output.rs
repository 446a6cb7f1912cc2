//! The options that say what to write, and where.

use crate::{Format, GroupBy, View};
use clap::ValueEnum;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub(super) struct Output {
    /// The file to write, or - for standard output [default: a new name in this folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The format [default: by the file's name, or else svg]
    #[arg(short, long)]
    format: Option<Format>,
    /// Append the file and line to each frame
    #[arg(long)]
    lines: bool,
    /// Which frames to show
    #[arg(long, default_value = "all")]
    frames: Frames,
    /// Put a frame at the root of each stack that says whose it is
    #[arg(short, long, value_name = "WHAT")]
    group_by: Option<GroupBy>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Frames {
    /// The VM's own, JIT, native and kernel frames
    All,
    /// Only Erlang functions, BIFs, NIFs, Ruby frames and markers
    Vm,
}

impl Output {
    pub fn format(&self) -> Format {
        let format = self.format.or_else(|| self.output.as_deref().map_or(Some(Format::Svg), format_of));
        format.unwrap_or_else(|| {
            let endings = Vec::from_iter(Format::value_variants().iter().map(|format| format.endings()[0])).join(", ");
            super::wrong_usage(&format!("no format goes with that name: end it in one of {endings}, or give --format"))
        })
    }

    /// `None` if no file was asked for.
    pub fn chosen_format(&self) -> Option<Format> {
        (self.output.is_some() || self.format.is_some()).then(|| self.format())
    }

    /// `stem` starts the default name.
    pub fn path(&self, stem: &str) -> PathBuf {
        self.output.clone().unwrap_or_else(|| format!("{stem}{}", self.format().endings()[0]).into())
    }

    pub fn view(&self) -> View {
        View { lines: self.lines, vm_frames_only: self.frames == Frames::Vm, group_by: self.group_by }
    }
}

fn format_of(path: &Path) -> Option<Format> {
    let name = path.to_string_lossy().to_lowercase();
    let ends = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let chosen = Format::value_variants().iter().copied().find(|format| ends(format.endings()));
    // Whoever names a file so does not want a picture in it.
    chosen.or((!ends(&[".gz", ".json", ".pb"])).then_some(Format::Svg))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_chooses_its_format() {
        let names = ["a.PB.GZ", "a.json.gz", "a.speedscope.json", "a.beamsight", "a.txt", "-", "a.json"];
        let formats =
            [Format::Pprof, Format::Firefox, Format::Speedscope, Format::Capture, Format::Folded, Format::Svg];
        assert_eq!(names.map(|name| format_of(Path::new(name)))[..], [&formats.map(Some)[..], &[None]].concat());
    }
}
