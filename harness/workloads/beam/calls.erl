%% Little but calls and returns, so that most samples land in a prologue or an epilogue.
%% The same work is done once, twice and three times under three callers.
-module(calls).
-export([start/1, run/1, once/1, twice/1, thrice/1, work/2, top/1, middle/1, bottom/1, leaf/1]).

-spec start([string()]) -> driver:started().
start([]) -> {[spawn(?MODULE, run, [1])], []}.

%% Rounds vary widely in length and do not repeat, so that one sample says nothing of where the next will fall.
-spec run(integer()) -> no_return().
run(Seed) ->
    N = 100 + (Seed bsr 21),
    _ = {once(N), twice(N), thrice(N)},
    run((Seed * 1664525 + 1013904223) band 16#ffffffff).

-spec once(integer()) -> integer().
once(N) -> work(N, N) + 1.

-spec twice(integer()) -> integer().
twice(N) -> work(N + N, N) + 2.

-spec thrice(integer()) -> integer().
thrice(N) -> work(N + N + N, N) + 3.

-spec work(non_neg_integer(), integer()) -> integer().
work(0, N) -> N;
work(Left, N) -> work(Left - 1, top(N) band 255).

-spec top(integer()) -> integer().
top(N) -> middle(N) + bottom(N) + N.

-spec middle(integer()) -> integer().
middle(N) -> bottom(N) + leaf(N) + N.

-spec bottom(integer()) -> integer().
bottom(N) -> leaf(N) + 1.

-spec leaf(integer()) -> integer().
leaf(N) -> N + 1.
