//! Users' files: what a failed run leaves of them, who may read them afterwards, and with whose rights they are opened.

mod support;

use beamsight_harness::folded::Folded;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use support::*;
use tempfile::TempDir;

const ENDINGS: [&str; 7] = ["svg", "html", "folded", "pb.gz", "speedscope.json", "json.gz", "beamsight"];

fn capture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/profile/src/formats/capture/format-1.beamsight")
}

fn folder(mode: u32) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(mode)).unwrap();
    folder
}

fn precious(path: &Path, owner: u32, mode: u32) {
    fs::write(path, "precious").unwrap();
    chown(path, Some(owner), Some(owner)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn is_precious(path: &Path) -> bool {
    fs::read(path).unwrap() == b"precious"
}

fn owner_and_mode(path: &Path) -> (u32, u32, u32) {
    let metadata = fs::metadata(path).unwrap();
    (metadata.uid(), metadata.gid(), metadata.mode() & 0o7777)
}

/// The path that follows `words` in what the profiler said.
fn path_after(words: &str, errors: &str) -> PathBuf {
    errors.split(words).nth(1).unwrap_or_else(|| panic!("{errors}")).split_whitespace().next().unwrap().into()
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_that_starts_no_vm_leaves_an_earlier_file_alone() {
    let folder = folder(0o700);
    let runs =
        [("record", "beamsight", "/bin/false"), ("trace sends", "svg", "/bin/false"), ("record", "pb.gz", "/bin/true")];
    for (command, ending, launched) in runs {
        let path = folder.path().join(format!("good.{ending}"));
        precious(&path, 0, 0o644);
        let output = beamsight(&format!("{command} -o {} -- {launched}", path.display())).output().unwrap();
        assert_eq!(output.status.success(), launched == "/bin/true");
        assert!(is_precious(&path) && errors(&output).contains("is left as it was"), "{}", errors(&output));
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), runs.len());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_trace_that_sets_no_probe_fails_and_leaves_an_earlier_file_alone() {
    let (folder, node) = (folder(0o700), node("conda-27", "parked"));
    let path = folder.path().join("good.beamsight");
    precious(&path, 0, 0o644);
    for probe in ["calls no_such_function", "calls no_such:function/1"] {
        let arguments = format!("trace {probe} -s -p {} -d 200ms -o {}", node.pid(), path.display());
        let output = beamsight(&arguments).output().unwrap();
        assert!(errors(&output).contains("error: no probe was set in any VM"), "{}", errors(&output));
        assert!(output.status.code() == Some(1) && is_precious(&path));
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_dangling_link_is_refused_and_kept() {
    let folder = folder(0o700);
    let link = folder.path().join("link.svg");
    std::os::unix::fs::symlink("gone.svg", &link).unwrap();
    let output = beamsight(&format!("report {} -o {}", capture().display(), link.display())).output().unwrap();
    assert!(errors(&output).contains("a link to a file that does not exist") && link.is_symlink());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_that_fails_after_some_work_loses_neither_profile() {
    let (folder, mut script) = (folder(0o700), ruby("ruby-34").command());
    let text = "def now = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
        sleep 0.02 until File.read('log').include?('Attached'); stop = now + 0.2; nil while now < stop; exit 3";
    script.args(["-e", text]);
    for ending in ["beamsight", "folded"] {
        let path = folder.path().join(format!("good.{ending}"));
        precious(&path, 0, 0o644);
        let record = ["sh", "-c", "exec \"$@\" 2>log", "sh", &program(), "record", "-o", path.to_str().unwrap(), "--"];
        let status =
            wrapped(&record, &script).current_dir(folder.path()).env("TMPDIR", folder.path()).status().unwrap();
        let errors = fs::read_to_string(folder.path().join("log")).unwrap();
        let copy = path_after("held before is saved in ", &errors);
        assert!(status.code() == Some(3) && !is_precious(&path) && is_precious(&copy), "{errors}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_replaced_file_keeps_its_owner_and_mode_and_a_new_capture_is_private() {
    let (folder, node) = (folder(0o700), node("debian-25", "calls"));
    let as_sudo = |mut command: Command, path: &Path| {
        command.arg("-o").arg(path);
        let mut command = wrapped(&["sh", "-c", "umask 022; exec \"$@\"", "sh"], &command);
        succeeds(command.env("SUDO_UID", "1234").env("SUDO_GID", "1234"));
        owner_and_mode(path)
    };
    let report = || beamsight(&format!("report {}", capture().display()));
    let record = || beamsight(&format!("record --pid {} -d 500ms", node.pid()));
    let runs = ENDINGS.map(|ending| (ending, &report as &dyn Fn() -> Command));
    for (ending, command) in runs.into_iter().chain([("grown.beamsight", &record as _)]) {
        let path = folder.path().join(format!("out.{ending}"));
        let mode = if ending.ends_with("beamsight") { 0o600 } else { 0o644 };
        assert_eq!(as_sudo(command(), &path), (1234, 1234, mode), "{ending}");
        precious(&path, 4321, 0o640);
        assert_eq!((as_sudo(command(), &path), is_precious(&path)), ((4321, 4321, 0o640), false), "{ending}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_full_disk_is_named_in_every_format_and_the_rescued_copy_is_private() {
    let folder = folder(0o700);
    for format in ["svg", "html", "folded", "pprof", "speedscope", "firefox", "capture"] {
        let mut command = beamsight(&format!("report -f {format} -o /dev/full"));
        let errors = errors(&command.arg(capture()).env("TMPDIR", folder.path()).output().unwrap());
        let copy = path_after("/dev/full: no storage space; it is all in ", &errors);
        assert_eq!(owner_and_mode(&copy).2, 0o600);
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_limit_on_file_size_is_an_error_and_leaves_the_earlier_file() {
    let folder = folder(0o700);
    let path = folder.path().join("out.svg");
    precious(&path, 0, 0o644);
    let mut report = beamsight(&format!("report {} -o {}", capture().display(), path.display()));
    let output = wrapped(&["prlimit", "--fsize=1000"], report.env("TMPDIR", folder.path())).output().unwrap();
    assert!(output.status.code() == Some(1) && errors(&output).contains("file too large"), "{}", errors(&output));
    assert!(is_precious(&path) && fs::read_dir(folder.path()).unwrap().count() == 1);
}

/// A copy of the profiler with the guide's capabilities, and some that an administrator may add.
struct WithCapabilities(TempDir);

impl WithCapabilities {
    const ALL: [&str; 8] =
        ["bpf", "perfmon", "sys_ptrace", "dac_read_search", "syslog", "sys_admin", "dac_override", "chown"];

    fn new() -> Self {
        let folder = folder(0o777);
        succeeds(Command::new("cp").arg(program()).arg(folder.path()));
        let setcap = beamsight_harness::supply::host::require("setcap", "libcap2-bin").unwrap();
        let capabilities = Self::ALL.map(|name| format!("cap_{name}")).join(",") + "=ep";
        succeeds(Command::new(setcap).arg(capabilities).arg(folder.path().join("beamsight")));
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Run by a user who claims to have come through `sudo`.
    fn run(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.path("beamsight"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).uid(NOBODY).gid(NOBODY);
        command.env("SUDO_UID", "0").env("SUDO_GID", "0");
        command
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn capabilities_open_no_file_that_the_user_names() {
    let (profiler, node) = (WithCapabilities::new(), node("debian-25", "calls"));
    fs::create_dir(profiler.path("closed")).unwrap();
    for name in ["secret.beamsight", "open.beamsight", "closed/open.beamsight"] {
        fs::copy(capture(), profiler.path(name)).unwrap();
    }
    fs::write(profiler.path("secret.json"), "\"hunter2\"").unwrap();
    precious(&profiler.path("roots.svg"), 0, 0o644);
    precious(&profiler.path("shared.svg"), 0, 0o666);
    for (name, mode) in
        [("secret.beamsight", 0o600), ("secret.json", 0o600), ("open.beamsight", 0o644), ("closed", 0o700)]
    {
        fs::set_permissions(profiler.path(name), Permissions::from_mode(mode)).unwrap();
    }
    for arguments in [
        "report secret.beamsight -o -",
        "report closed/open.beamsight -o -",
        "report open.beamsight -o closed/out.svg",
        "report open.beamsight -o roots.svg",
        &format!("dump --pid {} --offsets secret.json", node.pid()),
    ] {
        let line = fails(&mut profiler.run(arguments)).to_lowercase();
        assert!(line.contains("permission denied") && !line.contains("hunter2"), "{arguments}: {line}");
    }

    // Root's VM can still be read, after the user's files have been opened.
    succeeds(&mut profiler.run(&format!("record --pid {} -d 300ms -F 499 -o own.folded", node.pid())));
    assert!(Folded::parse(&fs::read_to_string(profiler.path("own.folded")).unwrap()).unwrap().total() > 0);
    assert_eq!(owner_and_mode(&profiler.path("own.folded")).0, NOBODY);
    succeeds(&mut profiler.run("report open.beamsight -o shared.svg"));
    assert!(
        owner_and_mode(&profiler.path("shared.svg")) == (0, 0, 0o666) && !is_precious(&profiler.path("shared.svg"))
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_gets_none_of_the_profilers_rights() {
    let (profiler, closed) = (WithCapabilities::new(), folder(0o700));
    succeeds(Command::new("cp").arg("/bin/true").arg(closed.path()));
    let line = fails(&mut profiler.run(&format!("record -o /dev/null -- {}/true", closed.path().display())));
    assert!(line.contains("permission denied"), "{line}");

    // Ambient capabilities, unlike a file's, pass through `exec`.
    succeeds(Command::new("cp").arg(program()).arg(profiler.path("plain")));
    let ambient = WithCapabilities::ALL[..6].iter().map(|name| format!("+{name}")).collect::<Vec<_>>().join(",");
    let mut command = Command::new("setpriv");
    command.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps",
        &ambient,
        "--ambient-caps",
        &ambient,
    ]);
    command.arg(profiler.path("plain")).args(["record", "-o", "/dev/null", "--", "sh", "-c"]);
    let seen = succeeds(command.arg("grep -E 'Cap(Inh|Prm|Amb)' /proc/self/status; ls -l /proc/$$/fd")).0;
    assert!(seen.matches("\t0000000000000000").count() == 3 && !seen.contains("anon_inode"), "{seen}");

    fs::set_permissions(profiler.path("plain"), Permissions::from_mode(0o4755)).unwrap();
    let line = fails(Command::new(profiler.path("plain")).arg("info").uid(NOBODY).gid(NOBODY));
    assert!(line.contains("must not be setuid"), "{line}");
}

#[test]
#[ignore = "needs root and downloads"]
fn recordings_that_begin_in_the_same_second_each_get_a_file() {
    let (node, folder) = (node("debian-25", "calls"), tempfile::tempdir().unwrap());
    let start = |_| {
        beamsight(&format!("record -d 200ms --pid {}", node.pid()))
            .current_dir(&folder)
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap()
    };
    assert!([(); 3].map(start).iter_mut().all(|run| run.wait().unwrap().success()));
    let files = Vec::from_iter(std::fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()));
    assert!(files.len() == 3 && files.iter().all(|it| it.extension().unwrap() == "svg"), "{files:?}");
}
