%% Spins at the bottom of a stack of a given number of frames: `run', 100 of `outer', as many of
%% `narrow' or `wide' as it takes, 100 of `inner', and `spin'.
-module(deep).
-export([start/1, run/3, outer/4, narrow/2, wide/2, inner/2, spin/1]).
-include("wide.hrl").

-spec start([string()]) -> driver:started().
start([Kind, Frames]) ->
    Arguments = [list_to_atom(Kind), list_to_integer(Frames) - 202, self()],
    Process = spawn_opt(?MODULE, run, Arguments, [{min_heap_size, 500000}]),
    receive {Process, arrived} -> {[Process], []} end.

-spec run(narrow | wide, pos_integer(), pid()) -> [term()].
run(Kind, Frames, Starter) -> [outer(100, Kind, Frames, Starter)].

-spec outer(pos_integer(), narrow | wide, pos_integer(), pid()) -> [term()].
outer(1, Kind, Frames, Starter) -> [?MODULE:Kind(Frames, Starter)];
outer(Left, Kind, Frames, Starter) -> [outer(Left - 1, Kind, Frames, Starter)].

-spec narrow(pos_integer(), pid()) -> [term()].
narrow(1, Starter) -> [inner(100, Starter)];
narrow(Left, Starter) -> [narrow(Left - 1, Starter)].

-spec wide(pos_integer(), pid()) -> tuple().
wide(1, Starter) -> {inner(100, Starter)};
wide(Left, Starter) -> ?KEEP_FORTY(Left, wide(Left - 1, Starter)).

-spec inner(pos_integer(), pid()) -> [term()].
inner(1, Starter) -> Starter ! {self(), arrived}, [?MODULE:spin(0)];
inner(Left, Starter) -> [inner(Left - 1, Starter)].

%% The harness ends it long before it returns.
-spec spin(integer()) -> ok.
spin(1 bsl 58) -> ok;
spin(N) -> spin(N + 1).
