%% Makes the VM large, for good: with idle processes, rows or messages, or with modules that never run.
-module(bulk).
-export([start/1]).

-spec start([string()]) -> driver:started().
start(["processes", Count]) ->
    lists:foreach(fun(_) -> spawn(timer, sleep, [infinity]) end, lists:seq(1, list_to_integer(Count))),
    {[], [integer_to_list(erlang:system_info(process_count))]};
%% What an operator would run in a remote shell.
start(["recon"]) ->
    {[], [integer_to_list(length(recon:proc_count(memory, 5) ++ recon:bin_leak(5)))]};
start(["rows", Count]) ->
    Table = ets:new(bulk, []),
    times(list_to_integer(Count), fun(N) -> ets:insert(Table, {N, N}) end);
start(["messages", Count]) ->
    Stuck = spawn_opt(timer, sleep, [infinity], [{message_queue_data, off_heap}]),
    times(list_to_integer(Count), fun(N) -> Stuck ! {event, N} end);
start(["modules", Count]) ->
    {swapped, Binary, _} = code:get_object_code(swapped),
    Names = [iolist_to_binary(io_lib:format("m~6..0b", [N])) || N <- lists:seq(1, list_to_integer(Count))],
    ok = code:atomic_load([{binary_to_atom(Name), "", binary:replace(Binary, <<"swapped">>, Name)} || Name <- Names]),
    {[], [integer_to_list(length(erlang:loaded()))]}.

-spec times(non_neg_integer(), fun((pos_integer()) -> term())) -> driver:started().
times(0, _) -> {[], []};
times(Count, Step) -> _ = Step(Count), times(Count - 1, Step).
