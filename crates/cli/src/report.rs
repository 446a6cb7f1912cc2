//! `beamsight report`: reads a capture, and writes it in another format or view.

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::output_options::Output;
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
    let format = output.format();
    let target = output.path(&source.file_stem().unwrap_or_default().to_string_lossy());
    if is_same_file(&target.path, source) {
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

/// Whether both paths lead to the same regular file.
fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| {
        let metadata = as_user(|| path.metadata()).ok()?;
        metadata.is_file().then(|| (metadata.dev(), metadata.ino()))
    };
    identity(first).is_some_and(|first| Some(first) == identity(second))
}
