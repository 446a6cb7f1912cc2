%% Fills its heap, so that `build' causes collections of every kind: minor and major, with the
%% stack moved as the heap grows and shrinks.
-module(garbage).
-export([start/1, run/1, caller/1, build/2]).

-spec start([string()]) -> driver:started().
start([]) -> {[spawn(?MODULE, run, [0])], []}.

-spec run(integer()) -> no_return().
run(N) -> run(caller(N) band 7).

-spec caller(integer()) -> integer().
caller(N) -> {Last, _} = hd(?MODULE:build(100 bsl N, [])), N + Last.

-spec build(non_neg_integer(), [tuple()]) -> [tuple()].
build(0, Built) -> Built;
build(Left, Built) -> build(Left - 1, [{Left, [Left, Left]} | Built]).
