%% Waits while the VM reports its stack, with lines, and then spins under the very same callers.
-module(parked).
-export([start/1, run/1, caught/1, included/1, park/1, spin/1]).

-spec start([string()]) -> driver:started().
start([]) ->
    _ = erlang:system_flag(backtrace_depth, 64),
    Process = spawn(?MODULE, run, [self()]),
    receive {Process, parking} -> timer:sleep(20) end,
    {current_stacktrace, [{?MODULE, park, 1, _} | Callers]} = process_info(Process, current_stacktrace),
    Process ! go,
    {[Process], [io_lib:format("~tp:~tp/~b (~ts:~b)", [Module, Function, Arity, File, Line])
                 || {Module, Function, Arity, [{file, File}, {line, Line}]} <- lists:reverse(Callers)]}.

-spec run(pid()) -> {[term()]}.
run(Starter) ->
    {lists:map(fun(Each) ->
                       {caught(Each)}
               end, [Starter])}.

-spec caught(pid()) -> term().
caught(Starter) ->
    try
        maps:fold(fun(_, _, _) -> {included(Starter)} end, none, #{key => value})
    catch
        error:_ -> failed
    end.

-spec park(pid()) -> ok.
park(Starter) ->
    Starter ! {self(), parking},
    receive go -> ?MODULE:spin(0) end.

-spec spin(integer()) -> ok.
spin(1 bsl 58) -> ok;
spin(N) -> spin(N + 1).

%% Another file, and a line that does not fit 16 bits.
-file("elsewhere/included.hrl", 70000).
-spec included(pid()) -> [ok].
included(Starter) ->
    [?MODULE:park(Starter)].
