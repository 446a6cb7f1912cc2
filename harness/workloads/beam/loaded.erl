%% Loads every module of the given applications, and prints how many modules the VM then has.
-module(loaded).
-export([start/1]).

-spec start([string()]) -> driver:started().
start(Applications) ->
    Files = [File || Name <- Applications, File <- filelib:wildcard("ebin/*.beam", code:lib_dir(list_to_atom(Name)))],
    ok = code:ensure_modules_loaded([list_to_atom(filename:basename(File, ".beam")) || File <- Files]),
    {[], [integer_to_list(length(erlang:loaded()))]}.
