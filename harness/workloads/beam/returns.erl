%% Calls functions whose calls and returns the VM is tracing, so that it keeps pushing and popping frames of its own.
-module(returns).
-export([start/1, run/1, outer/1, inner/1, leaf/1, discard/0]).

-spec start([string()]) -> driver:started().
start([]) ->
    1 = erlang:trace_pattern({?MODULE, outer, 1}, [{'_', [], [{exception_trace}]}], [local]),
    1 = erlang:trace_pattern({?MODULE, inner, 1}, [{'_', [], [{return_trace}]}], [local]),
    1 = erlang:trace_pattern({?MODULE, leaf, 1}, true, [call_time]),
    Tracer = spawn_opt(?MODULE, discard, [], [{priority, high}]),
    Process = spawn(fun() -> receive go -> ?MODULE:run(0) end end),
    1 = erlang:trace(Process, true, [call, return_to, {tracer, Tracer}]),
    Process ! go,
    {[Process, Tracer], []}.

-spec run(integer()) -> no_return().
run(N) -> run(?MODULE:outer(N) band 1023).

-spec outer(integer()) -> integer().
outer(N) -> ?MODULE:inner(N) + 1.

-spec inner(integer()) -> integer().
inner(N) -> ?MODULE:leaf(N) + 1.

-spec leaf(integer()) -> integer().
leaf(N) -> N + 1.

-spec discard() -> no_return().
discard() -> receive _ -> discard() end.
