//! Where output goes, and what the user is told about it. Every path is opened with the user's own rights.

use crate::console::{io_cause, say};
use crate::output_file::{self, Content, ORDINARY_MODE, PRIVATE_MODE, write_buffered};
use crate::output_options::OutputPath;
use beamsight_process::user_rights::as_user;
use beamsight_profile::Format;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) enum Destination {
    StandardOutput,
    /// A device or a pipe, which must not be replaced.
    Stream(PathBuf, File),
    File {
        path: PathBuf,
        /// The permissions to give the file if it does not exist yet.
        mode: u32,
        /// The file that was at `path` before. Holding it open keeps its content readable after it is replaced.
        earlier: Option<File>,
        /// The file, once [`Self::append`] has made it.
        growing: Option<File>,
        /// If the name is made up: its ending. See [`output_file::create_new`].
        made_up: Option<&'static str>,
    },
}

impl Destination {
    /// Finds out whether the path can be written, and changes nothing there. Commands call this before they record, so
    /// that a bad path does not waste the recording.
    pub fn check(OutputPath { path, format, is_made_up }: OutputPath) -> Result<Self, String> {
        if path == Path::new("-") {
            return Ok(Self::StandardOutput);
        }
        // A capture has every label and name, whatever the view, so only its owner may read it.
        let mode = if format == Format::Capture { PRIVATE_MODE } else { ORDINARY_MODE };
        if is_made_up {
            as_user(|| output_file::check_new(&path)).map_err(|error| write_error(&path, &error))?;
            return Ok(Self::File { path, mode, earlier: None, growing: None, made_up: Some(format.endings()[0]) });
        }
        let file = |path: PathBuf| {
            output_file::check(&path)?;
            let earlier = File::open(&path).ok();
            Ok(Self::File { path, mode, earlier, growing: None, made_up: None })
        };
        let open = || match fs::metadata(&path) {
            Ok(metadata) if !metadata.is_file() => {
                Ok(Self::Stream(path.clone(), File::options().write(true).open(&path)?))
            }
            // Write through a link, not over it.
            Ok(_) => file(path.canonicalize()?),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            Err(_) if path.file_name().is_none() || path.as_os_str().as_bytes().ends_with(b"/") => {
                Err(ErrorKind::IsADirectory.into())
            }
            Err(_) if path.is_symlink() => Err(io::Error::other("it is a link to a file that does not exist")),
            Err(_) => file(path.clone()),
        };
        as_user(open).map_err(|error| write_error(&path, &error))
    }

    /// The file whose content would be lost by writing now.
    pub fn earlier_file(&self) -> Option<&Path> {
        let Self::File { path, growing: None, made_up: None, .. } = self else { return None };
        as_user(|| path.metadata()).is_ok_and(|metadata| metadata.len() > 0).then_some(path)
    }

    /// Saves a copy of what the file held before, for when a failed recording takes its place.
    pub fn save_earlier_file(&self) {
        let Self::File { path, earlier: Some(earlier), growing, .. } = self else { return };
        // A capture may be growing in the earlier file itself, if that could not be replaced.
        let inode = |file: &File| file.metadata().ok().map(|metadata| metadata.ino());
        if earlier.metadata().is_ok_and(|it| it.len() == 0) || growing.as_ref().and_then(inode) == inode(earlier) {
            return;
        }
        if let Ok(copy) = as_user(|| output_file::rescue(&|out| io::copy(&mut &*earlier, out).map(drop))) {
            say(format!(
                "note: this run failed, so what {} held before is saved in {}",
                path.display(),
                copy.display()
            ));
        }
    }

    /// Appends to a capture, which grows at its final path. The first call that succeeds replaces any earlier file.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::StandardOutput => write_buffered(io::stdout().lock(), &|out| out.write_all(bytes)),
            Self::Stream(_, file) | Self::File { growing: Some(file), .. } => file.write_all(bytes),
            Self::File { path, mode, growing, made_up, .. } => {
                *growing = Some(create(path, *made_up, *mode, &|out| out.write_all(bytes))?);
                Ok(())
            }
        }
    }

    /// Writes the whole output, and tells the user how that went.
    pub fn write(mut self, content: Content) -> Result<(), String> {
        let result = match &mut self {
            Self::StandardOutput => write_buffered(io::stdout().lock(), content),
            Self::Stream(_, file) => write_buffered(file, content),
            Self::File { path, mode, made_up, .. } => create(path, *made_up, *mode, content).map(drop),
        };
        self.report_result(result, content)
    }

    /// Tells the user how writing went. If it failed, `content` is saved in the temporary folder, since a recording
    /// cannot be made again.
    pub fn report_result(self, result: io::Result<()>, content: Content) -> Result<(), String> {
        let (path, error) = match (self, result) {
            (Self::File { path, .. }, Ok(())) => {
                say(format!("Wrote {}", path.display()));
                return Ok(());
            }
            (_, Ok(())) => return Ok(()),
            // The reader, such as `head`, has what it wanted.
            (Self::StandardOutput, Err(error)) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            (Self::StandardOutput, Err(error)) => ("standard output".into(), error),
            (Self::Stream(path, _) | Self::File { path, .. }, Err(error)) => (path, error),
        };
        let mut message = write_error(&path, &error);
        if let Ok(copy) = as_user(|| output_file::rescue(content)) {
            message += &format!("; it is all in {} instead", copy.display());
        }
        Err(message)
    }
}

fn create(path: &mut PathBuf, made_up: Option<&str>, mode: u32, content: Content) -> io::Result<File> {
    as_user(|| match made_up {
        Some(ending) => output_file::create_new(path, ending, mode, content),
        None => output_file::create(path, mode, content),
    })
}

/// Fails if writing `output` would destroy `input`.
pub(crate) fn refuse_to_replace(input: &Path, output: &Path) -> Result<(), String> {
    let identity = |path: &Path| {
        let metadata = as_user(|| path.metadata()).ok()?;
        metadata.is_file().then(|| (metadata.dev(), metadata.ino()))
    };
    match identity(input).is_some_and(|input| Some(input) == identity(output)) {
        true => Err(format!("{} is the input itself: give another name with --output", output.display())),
        false => Ok(()),
    }
}

fn write_error(path: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {}", path.display(), io_cause(error))
}
