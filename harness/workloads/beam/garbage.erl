%% Fills its heap, so that `build' and `extend' cause collections of every kind: minor and major, with the
%% stack moved as the heap grows and shrinks. Each has its own caller, so a stack left from earlier shows.
-module(garbage).
-export([start/1, run/1, builder/1, extender/1, build/2, extend/2]).

-spec start([string()]) -> driver:started().
start([]) -> {[spawn(?MODULE, run, [0])], []}.

-spec run(integer()) -> no_return().
run(N) when N rem 3 =:= 0 -> run(builder(N band 7) + N);
run(N) -> run(extender(N band 7) + N).

-spec builder(integer()) -> integer().
builder(Scale) -> {Last, _} = hd(?MODULE:build(100 bsl Scale, [])), Last.

-spec extender(integer()) -> integer().
extender(Scale) -> {Last, _} = hd(?MODULE:extend(100 bsl Scale, [])), Last.

-spec build(non_neg_integer(), [tuple()]) -> [tuple()].
build(0, Built) -> Built;
build(Left, Built) -> build(Left - 1, [{Left, [Left, Left]} | Built]).

-spec extend(non_neg_integer(), [tuple()]) -> [tuple()].
extend(0, Built) -> Built;
extend(Left, Built) -> extend(Left - 1, [{Left, [Left, Left]} | Built]).
