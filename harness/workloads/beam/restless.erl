%% The compiler, on a node that keeps changing what a profiler has cached.
%%
%% `terms' and `reloads' add 100 updates of a persistent term, or 100 loads of new code, each second.
%% `requests' compiles a small module in one new process after another, and `labelled' gives each its own label.
-module(restless).
-export([start/1, repeat/2, requests/3]).

-define(PERIOD_MS, 10).

-spec start([string()]) -> driver:started().
start(["terms"]) ->
    beside_compiler(fun(N) -> persistent_term:put(?MODULE, {version, N}) end);
start(["reloads"]) ->
    {swapped, Binary, _} = code:get_object_code(swapped),
    beside_compiler(fun(N) -> reload(N, Binary) end);
start([How]) when How =:= "requests"; How =:= "labelled" ->
    {[spawn(?MODULE, requests, [How =:= "labelled", compiling:forms(1), 0])], []}.

-spec beside_compiler(fun((non_neg_integer()) -> ok)) -> driver:started().
beside_compiler(Change) ->
    {Compiler, []} = compiling:start([]),
    {[spawn(?MODULE, repeat, [Change, erlang:monotonic_time(millisecond)]) | Compiler], []}.

-spec repeat(fun((non_neg_integer()) -> ok), integer()) -> no_return().
repeat(Change, Due) ->
    timer:sleep(max(0, Due - erlang:monotonic_time(millisecond))),
    ok = Change(abs(Due) div ?PERIOD_MS),
    repeat(Change, Due + ?PERIOD_MS).

-spec reload(non_neg_integer(), binary()) -> ok.
reload(N, Binary) ->
    _ = code:purge(swapped),
    Name = list_to_binary(io_lib:format("g~5..0b", [N rem 100000])),
    {module, swapped} = code:load_binary(swapped, "swapped.beam", binary:replace(Binary, <<"g00000">>, Name)),
    {ok} = swapped:run(1000),
    ok.

-spec requests(boolean(), [erl_parse:abstract_form()], non_neg_integer()) -> no_return().
requests(IsLabelled, Forms, N) ->
    Serve = fun() ->
                _ = IsLabelled andalso put('$process_label', {request, N, <<"/users/", (integer_to_binary(N))/binary>>}),
                {ok, large, _} = compile:forms(Forms, [no_spawn_compiler_process])
            end,
    {_, Monitor} = spawn_monitor(Serve),
    receive {'DOWN', Monitor, _, _, normal} -> requests(IsLabelled, Forms, N + 1) end.
