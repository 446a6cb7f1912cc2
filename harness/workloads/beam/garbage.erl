%% Fills its heap, so that `build' and `extend' cause collections of every kind: minor and major, with the
%% stack moved as the heap grows and shrinks. Each has its own caller, so a stack left from earlier shows.
-module(garbage).
-export([start/1, run/1, builder/1, extender/1, build/2, extend/2, doze/1]).

-spec start([string()]) -> driver:started().
start(Arguments) -> {spawn_all(Arguments), []}.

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

-spec spawn_all([string()]) -> [pid()].
spawn_all([]) -> [spawn(?MODULE, run, [0])];
spawn_all(["hibernate"]) -> [spawn(?MODULE, doze, [lists:seq(1, 10000)]) || _ <- lists:seq(1, 10)].

%% Hibernation discards the stack, and then collects the heap.
-spec doze([integer()]) -> no_return().
doze(Held) ->
    receive wake -> ok after 0 -> ok end,
    _ = erlang:send_after(2, self(), wake),
    erlang:hibernate(?MODULE, doze, [Held]).
