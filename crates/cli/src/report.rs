//! `beamsight report`

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::output::Output;
use crate::summary;
use beamsight_process::user_rights::as_user;
use beamsight_profile::formats::capture;
use std::fs::File;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    /// What `record -o NAME.beamsight` wrote, or - for standard input
    capture: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(Arguments { capture, output }: Arguments) -> Outcome {
    let is_piped = capture == Path::new("-");
    let source = if is_piped { Path::new("/dev/stdin") } else { &capture };
    let (format, target) = (output.format(), output.path(&source.file_stem().unwrap_or_default().to_string_lossy()));
    let identity =
        |path: &Path| as_user(|| path.metadata()).ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    if identity(&target.path).is_some_and(|output| Some(output) == identity(source)) {
        let path = target.path.display();
        return Err(format!("{path} is the capture itself: give another name with --output").into());
    }
    let destination = Destination::check(target)?;

    let read = || {
        // Standard input is not opened again by its name: the user may have the descriptor, and no right to the file.
        let file = if is_piped { std::io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(source)? };
        capture::read(BufReader::new(&file), file.metadata()?.len(), format.shows_time())
    };
    let (profile, is_whole) = as_user(read).map_err(|error| format!("cannot read {}: {error}", capture.display()))?;
    if !is_whole {
        say("note: the capture was cut off, or is still being written; this is what it has");
    }
    summary::lines(&profile).iter().for_each(say);
    Ok(destination.write(&|out| profile.write(format, output.view(), out))?)
}
