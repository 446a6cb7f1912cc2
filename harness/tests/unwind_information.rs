//! A NIF library whose unwind information and names are elsewhere, wrong, or missing.

mod support;

use beamsight_harness::folded::Folded;
use beamsight_harness::supply::conda;
use support::*;
use xshell::{Shell, cmd};

/// Compiled with no `.eh_frame`. The linker drops `unused` and leaves its FDE at address 0, across the others.
const SOURCE: &str = r#"
#include <erl_nif.h>
__attribute__((visibility("hidden"))) void unused(void) { __asm__(".skip 65536"); }
__attribute__((noinline)) static long inner(long rounds) {
    volatile long state[9] = {1};
    while (rounds--) state[3] = state[0] * 31 ^ rounds;
    return state[3];
}
static ERL_NIF_TERM outer(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    /* So many rounds that next to no time is spent outside. */
    volatile long result = inner(20 * (arguments[0] >> 4));
#ifdef HUGE_LIBRARY
    /* Past the size up to which rules are read from the code. */
    if (result == 12345) __asm__(".skip 5000000");
#endif
    return arguments[result & 0];
}
static ErlNifFunc functions[] = {{"spin", 1, outer, 0}, {"dirty_spin", 1, outer, ERL_NIF_DIRTY_JOB_CPU_BOUND}};
ERL_NIF_INIT(natives, functions, NULL, NULL, NULL, NULL)
"#;

/// A folder with a stripped `nif.so`, and its debug information in `nif.debug`.
fn library(huge: bool) -> (Shell, tempfile::TempDir) {
    library_with(huge.then_some("-DHUGE_LIBRARY"))
}

fn library_with(option: Option<&str>) -> (Shell, tempfile::TempDir) {
    let (shell, folder) = (Shell::new().unwrap(), tempfile::tempdir().unwrap());
    shell.change_dir(folder.path());
    shell.write_file("nif.c", SOURCE).unwrap();
    let headers = conda::environment(&["erlang=27.3.4"]).unwrap().join("lib/erlang/usr/include");
    let options = "-O1 -g -shared -fPIC -nostdlib -fno-asynchronous-unwind-tables -ffunction-sections -Wl,--gc-sections,--build-id".split(' ');
    cmd!(shell, "gcc {options...} {option...} -I{headers} nif.c -o whole.so").run().unwrap();
    cmd!(shell, "objcopy --only-keep-debug whole.so nif.debug").run().unwrap();
    cmd!(shell, "objcopy --strip-all --add-gnu-debuglink=nif.debug whole.so nif.so").run().unwrap();
    (shell, folder)
}

/// Checks that the NIF stands under its Erlang callers, and returns the commonest stack's last three frames.
fn top_frames(shell: &Shell, kind: &str) -> (Vec<String>, String) {
    let mut node = node("conda-27", &format!("natives load {}/nif", shell.current_dir().display()));
    node.run(&format!("natives {kind}")).unwrap();
    let (profile, errors) = record(&node, "");
    let function = if kind == "nif" { "natives:spin/1" } else { "natives:dirty_spin/1" };
    assert_stack(&profile, &["natives:run/2", "natives:caller/2", function]);
    (commonest_top(&profile), errors)
}

fn commonest_top(profile: &Folded) -> Vec<String> {
    let (stack, _) = profile.0.iter().max_by_key(|(_, count)| count).unwrap();
    // Offsets differ between compilers.
    stack.0[stack.0.len() - 3..].iter().map(|frame| frame.split("0x").next().unwrap().into()).collect()
}

const NAMED: [&str; 3] = ["beam_jit_call_nif", "outer", "inner"];
const CUT: [&str; 3] = ["natives:spin/1", "[truncated]", "nif.so+"];

#[test]
#[ignore = "needs root and downloads"]
fn debug_frame_in_the_library_itself() {
    let (shell, _folder) = library(true);
    assert!(cmd!(shell, "readelf --debug-dump=frames whole.so").read().unwrap().contains("pc=0000000000000000.."));
    shell.copy_file("whole.so", "nif.so").unwrap();
    assert_eq!(top_frames(&shell, "nif").0, NAMED);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_debug_file_found_by_its_link() {
    let (shell, _folder) = library(true);
    assert_eq!(top_frames(&shell, "nif").0, NAMED);
}

/// Reading it at the first sample would hold the recorder up, while code is freed and waits end.
#[test]
#[ignore = "needs root and downloads"]
fn dwarf_gives_lines_and_is_read_before_the_recording_begins() {
    // Code that shares its addresses with the DWARF of a dropped function has no lines.
    let (shell, _folder) = library_with(Some("-Wl,--no-gc-sections"));
    let mut node = node("conda-27", &format!("natives load {}/nif", shell.current_dir().display()));
    node.run("natives nif").unwrap();
    let (profile, log) = record(&node, "-v --lines");
    assert!(!log.split_once("the recording has begun").unwrap().1.contains("read the DWARF"), "{log}");
    let top = commonest_top(&profile);
    assert!(top[1].ends_with("nif.c:11)") && top[2].starts_with("inner ("), "{top:?}");
}

/// The VM gets a mount namespace of its own, and only there does the file exist.
#[test]
#[ignore = "needs root and downloads"]
fn a_debug_file_found_by_build_id_under_the_targets_root() {
    let (shell, folder) = library(true);
    let notes = cmd!(shell, "readelf --notes nif.so").read().unwrap();
    let id = notes.split("Build ID: ").nth(1).unwrap().trim();
    shell.create_dir(format!("upper/debug/.build-id/{}", &id[..2])).unwrap();
    std::fs::rename(
        folder.path().join("nif.debug"),
        folder.path().join(format!("upper/debug/.build-id/{}/{}.debug", &id[..2], &id[2..])),
    )
    .unwrap();

    let runtime = runtime("conda-27");
    let mut erl = runtime.on_host().unwrap().command().unwrap();
    erl.arg("-pa").arg(runtime.workloads().unwrap()).args(["-s", "driver", "main"]);
    let mount = "mount -t overlay overlay -o lowerdir=\"$0/upper:/usr/lib\" /usr/lib && exec \"$@\"";
    let mut node = beamsight_harness::beam::node::Node::spawn(wrapped(
        &["unshare", "--mount", "sh", "-c", mount, folder.path().to_str().unwrap()],
        &erl,
    ))
    .unwrap();
    node.run(&format!("natives load {}/nif", folder.path().display())).unwrap();
    node.run("natives nif").unwrap();
    assert_eq!(commonest_top(&record(&node, "").0), NAMED);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_debug_file_with_the_wrong_crc_is_reported_and_not_used() {
    let (shell, _folder) = library(true);
    shell.write_file("nif.debug", [shell.read_binary_file("nif.debug").unwrap(), vec![0]].concat()).unwrap();
    let (top, errors) = top_frames(&shell, "nif");
    assert_eq!(top, CUT);
    assert!(errors.contains("nif.debug is not used for") && errors.contains("its CRC is wrong"), "{errors}");
    assert!(errors.contains("native code without unwind information"), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_link_back_to_the_library_is_ignored() {
    let (shell, _folder) = library(true);
    cmd!(shell, "ln --symbolic --force nif.so nif.debug").run().unwrap();
    let (top, errors) = top_frames(&shell, "dirty_nif");
    assert_eq!(top, ["natives:dirty_spin/1", "[truncated]", "nif.so+"]);
    assert!(!errors.contains("is not used"), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_link_to_a_pipe_is_never_opened() {
    let (shell, _folder) = library(true);
    shell.remove_path("nif.debug").unwrap();
    cmd!(shell, "mkfifo nif.debug").run().unwrap();
    assert_eq!(top_frames(&shell, "nif").0, CUT);
}

#[test]
#[ignore = "needs root and downloads"]
fn with_nothing_else_the_rules_are_read_from_the_code() {
    let (shell, _folder) = library(false);
    shell.remove_path("nif.debug").unwrap();
    assert_eq!(top_frames(&shell, "nif").0, ["beam_jit_call_nif", "nif.so+", "nif.so+"]);
}
