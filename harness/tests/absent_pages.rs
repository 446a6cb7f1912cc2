//! eBPF cannot take a page fault, and a running VM need not have all of a module's pages mapped.

mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::supply::conda;
use support::*;
use xshell::{Shell, cmd};

/// A NIF that unmaps the JIT's pages, as reclaim does. They are shared, so each comes back when it is used.
const SOURCE: &str = r#"
#include <erl_nif.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
static ERL_NIF_TERM unmap(ErlNifEnv *env, int count, const ERL_NIF_TERM arguments[]) {
    char line[8192], rights[5];
    unsigned long start, end, unmapped = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s", &start, &end, rights) == 3 && !strcmp(rights, "r-xs"))
            unmapped += !madvise((void *)start, end - start, MADV_DONTNEED);
    return unmapped ? enif_make_atom(env, "ok") : enif_make_badarg(env);
}
static ErlNifFunc functions[] = {{"unmap", 0, unmap, 0}};
ERL_NIF_INIT(large, functions, NULL, NULL, NULL, NULL)
"#;

/// It spins far from its header and digest, and keeps unmapping what attaching may have brought back.
fn module() -> String {
    let padding = |name| String::from_iter((0..600).map(|n| format!("{name}{n}(X) -> {{X + {n}, [X * {n} | X]}}.\n")));
    let middle = r#"
        main() -> ok = erlang:load_nif("./nif", 0), spawn(large, run, []), io:format("ready~n"), again().
        again() -> ok = unmap(), timer:sleep(20), again().
        unmap() -> erlang:nif_error(absent).
        run() -> {?MODULE:spin(0)}.
        spin(N) -> spin((N + 1) band 255).
    "#;
    format!("-module(large).\n-compile([export_all]).\n{}{middle}{}", padding("before"), padding("after"))
}

#[test]
#[ignore = "needs root and downloads"]
fn code_whose_header_and_digest_are_not_mapped_is_named() {
    let (shell, folder) = (Shell::new().unwrap(), tempfile::tempdir().unwrap());
    shell.change_dir(folder.path());
    shell.write_file("nif.c", SOURCE).unwrap();
    shell.write_file("large.erl", module()).unwrap();
    let headers = conda::environment(&["erlang=27.3.4"]).unwrap().join("lib/erlang/usr/include");
    cmd!(shell, "gcc -shared -fPIC -I{headers} nif.c -o nif.so").run().unwrap();
    let mut command = erl("conda-27");
    command.current_dir(folder.path()).args(["-eval", "{ok, _} = compile:file(large), large:main()."]);
    let (profile, _) = record(&Node::spawn(command).unwrap(), "");
    assert_stack(&profile.filter(|stack| !stack.has("large:again/0")), &["large:run/0", "large:spin/1"]);
}
