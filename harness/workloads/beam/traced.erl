%% Spins under functions that the VM is tracing, which puts frames of its own between theirs.
%% With `counted', each turn of the loop goes through the VM's breakpoint.
-module(traced).
-export([start/1, run/0, timed/0, returned/0, spin/1]).

-spec start([string()]) -> driver:started().
start(["counted"]) ->
    1 = erlang:trace_pattern({?MODULE, spin, 1}, true, [call_count]),
    {[spawn(?MODULE, run, [])], []};
start([]) ->
    1 = erlang:trace_pattern({?MODULE, timed, 0}, true, [call_time]),
    1 = erlang:trace_pattern({?MODULE, returned, 0}, [{'_', [], [{exception_trace}]}], [local]),
    Tracer = spawn(timer, sleep, [infinity]),
    Process = spawn(fun() -> receive go -> ?MODULE:run() end end),
    1 = erlang:trace(Process, true, [call, {tracer, Tracer}]),
    Process ! go,
    {[Process, Tracer], []}.

-spec run() -> {term()}.
run() -> {?MODULE:timed()}.

-spec timed() -> {term()}.
timed() -> {?MODULE:returned()}.

-spec returned() -> {ok}.
returned() -> {?MODULE:spin(0)}.

-spec spin(integer()) -> ok.
spin(1 bsl 58) -> ok;
spin(N) -> spin(N + 1).
