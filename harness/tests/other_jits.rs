//! Code that another JIT made inside the VM, named by the files that it writes for perf.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::supply::conda;
use support::*;
use xshell::{Shell, cmd};

/// A NIF that spins in code of its own making. `FORMAT` is its line of a perf map. Without one it writes a jitdump.
const SOURCE: &str = r#"
#include <erl_nif.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
/* again: dec rdi; jnz again; ret */
static const unsigned char loop[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
static void (*code)(long);
static int load(ErlNifEnv *env, void **data, ERL_NIF_TERM info) {
    char path[64];
    code = memcpy(mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), loop, sizeof loop);
#ifdef FORMAT
    sprintf(path, "/tmp/perf-%d.map", getpid());
    return dprintf(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644), FORMAT " JS:*hot app.js:1\n", (long)code, sizeof loop) < 0;
#else
    struct { uint32_t header[10], kind, size; uint64_t time; uint32_t pid, tid; uint64_t vma, at, bytes, index; char rest[24]; }
        dump = {{0x4a695444, 1, 40, 62}, 0, 80, 0, 0, 0, (long)code, (long)code, sizeof loop, 0, "JS:*hot app.js:1"};
    sprintf(path, "/tmp/jit-%d.dump", getpid());
    int file = open(path, O_RDWR | O_CREAT | O_TRUNC, 0644);
    return write(file, &dump, sizeof dump) < 0 || mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) == MAP_FAILED;
#endif
}
static ERL_NIF_TERM spin(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    code(100000);
    return arguments[0];
}
static ErlNifFunc functions[] = {{"spin", 1, spin, 0}};
ERL_NIF_INIT(natives, functions, load, NULL, NULL, NULL)
"#;

fn spinning(definition: &str) -> (Node, tempfile::TempDir) {
    let (shell, folder) = (Shell::new().unwrap(), tempfile::tempdir().unwrap());
    shell.change_dir(folder.path());
    shell.write_file("nif.c", SOURCE).unwrap();
    let headers = conda::environment(&["erlang=27.3.4"]).unwrap().join("lib/erlang/usr/include");
    cmd!(shell, "gcc -shared -fPIC -D{definition} -I{headers} nif.c -o nif.so").run().unwrap();
    let mut node = node("conda-27", &format!("natives load {}/nif", folder.path().display()));
    node.run("natives nif").unwrap();
    (node, folder)
}

fn assert_leaf(node: &Node, leaf: &str) {
    let (profile, errors) = record(node, "");
    let expected = ["natives:run/2", "natives:caller/2", "natives:spin/1", "[truncated]", leaf];
    let right = profile.count(|stack| stack.0.iter().filter(|frame| !frame.ends_with("_[k]")).eq(expected));
    assert!(
        right >= 30 && right * 10 >= profile.total() * 9 && !errors.contains("note:"),
        "{errors}{:#?}",
        profile.examples()
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn a_perf_map_with_or_without_0x_unless_an_earlier_process_left_it() {
    for format in ["%lx %lx", "0x%lx 0x%lx"] {
        let (node, _folder) = spinning(&format!("FORMAT=\"{format}\""));
        assert_leaf(&node, "JS:*hot app.js:1");
        std::fs::File::open(node.perf_map()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_leaf(&node, "[unknown]");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_mapped_jitdump() {
    assert_leaf(&spinning("JITDUMP").0, "JS:*hot app.js:1");
}
