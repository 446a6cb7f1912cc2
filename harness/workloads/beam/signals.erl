%% Makes a scheduler work for a process that runs no code of its own: `target', which waits under `outer'.
-module(signals).
-export([start/1, outer/0, inner/0, ask/1]).

-spec start([string()]) -> driver:started().
start([]) ->
    Target = spawn(?MODULE, outer, []),
    true = register(target, Target),
    _ = [Target ! {message, N} || N <- lists:seq(1, 50000)],
    {[spawn(?MODULE, ask, [Target]), Target], []}.

-spec outer() -> {ok}.
outer() -> {?MODULE:inner()}.

-spec inner() -> ok.
inner() -> receive never -> ok end.

%% The request is a signal, which the target answers by adding up the sizes of its messages.
-spec ask(pid()) -> no_return().
ask(Target) ->
    [_, _] = process_info(Target, [memory, current_function]),
    ask(Target).
