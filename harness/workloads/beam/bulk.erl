%% Makes the VM large, for good: with idle processes, or with modules that never run.
-module(bulk).
-export([start/1]).

-spec start([string()]) -> driver:started().
start(["processes", Count]) ->
    lists:foreach(fun(_) -> spawn(timer, sleep, [infinity]) end, lists:seq(1, list_to_integer(Count))),
    {[], [integer_to_list(erlang:system_info(process_count))]};
start(["modules", Count]) ->
    {swapped, Binary, _} = code:get_object_code(swapped),
    Names = [iolist_to_binary(io_lib:format("m~6..0b", [N])) || N <- lists:seq(1, list_to_integer(Count))],
    ok = code:atomic_load([{binary_to_atom(Name), "", binary:replace(Binary, <<"swapped">>, Name)} || Name <- Names]),
    {[], [integer_to_list(length(erlang:loaded()))]}.
