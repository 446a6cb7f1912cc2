%% Frames of 40 slots, allocated over the return addresses that a chain of narrow ones just left.
%% Until its slots are filled, each wide frame is full of callers that are not there.
-module(wide).
-export([start/1, run/1, once/1, thrice/1, work/2, outer/1, inner/1, first/1, second/1, third/1, fourth/1]).
-include("wide.hrl").

-spec start([string()]) -> driver:started().
start([]) -> {[spawn(?MODULE, run, [1])], []}.

%% Rounds vary widely in length and do not repeat, so that one sample says nothing of where the next will fall.
-spec run(integer()) -> no_return().
run(Seed) ->
    N = Seed bsr 24,
    _ = {once(N), thrice(N)},
    run((Seed * 1664525 + 1013904223) band 16#ffffffff).

-spec once(integer()) -> integer().
once(N) -> work(100 + N, N) + 1.

-spec thrice(integer()) -> integer().
thrice(N) -> work(300 + N + N + N, N) + 3.

-spec work(non_neg_integer(), integer()) -> integer().
work(0, N) -> N;
work(Left, N) -> work(Left - 1, tuple_size(outer(first(N)))).

-spec outer(integer()) -> tuple().
outer(N) -> ?KEEP_FORTY(N, inner(first(N))).

-spec inner(integer()) -> tuple().
inner(N) -> ?KEEP_FORTY(N, fourth(N)).

-spec first(integer()) -> integer().
first(N) -> second(N) + 1.

-spec second(integer()) -> integer().
second(N) -> third(N) + 1.

-spec third(integer()) -> integer().
third(N) -> fourth(N) + 1.

-spec fourth(integer()) -> integer().
fourth(N) -> N band 255.
