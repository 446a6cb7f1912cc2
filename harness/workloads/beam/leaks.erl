%% A busy, healthy node: servers with caches that are full, workers that come and go, and garbage of every kind. The
%% arguments name the leaks that are added to it. Each is in a process called `leaky', and is smaller than what is healthy.
-module(leaks).
-export([start/1, every/3, cache/2, client/0, leak/1]).

-spec start([string()]) -> driver:started().
start([Kind]) ->
    {Healthy, []} = start([]),
    Leaky = spawn(fun() -> ?MODULE:every(10, leak(list_to_atom(Kind)), []) end),
    true = register(leaky, Leaky),
    timer:sleep(1500),
    {[Leaky | Healthy], []};
start([]) ->
    Cache = spawn(fun() -> ?MODULE:cache(full_table(), queue_of([large(20000) || _ <- lists:seq(1, 500)])) end),
    true = register(cache, Cache),
    Large = spawn(fun() -> Held = [large(30000000) | lists:seq(1, 1500000)], ?MODULE:every(60000, fun(Same) -> Same end, Held) end),
    Clogged = spawn(timer, sleep, [infinity]),
    _ = [Clogged ! {old, N} || N <- lists:seq(1, 50000)],
    Cache ! {self(), <<>>},
    receive {cache, _} -> ok end,
    Clients = [spawn(fun() -> ?MODULE:every(2, fun(_) -> spawn(?MODULE, client, []) end, none) end) || _ <- lists:seq(1, 4)],
    timer:sleep(700),
    {Clients ++ [Cache, Large, Clogged], []}.

-spec every(pos_integer(), fun((term()) -> term()), term()) -> no_return().
every(Milliseconds, Step, State) ->
    Next = Step(State),
    timer:sleep(Milliseconds),
    every(Milliseconds, Step, Next).

-spec large(pos_integer()) -> binary().
large(Bytes) -> binary:copy(<<"hunter2!">>, Bytes div 8).

-spec full_table() -> ets:table().
full_table() ->
    Table = ets:new(cache, [public]),
    true = ets:insert(Table, [{Key, lists:seq(1, 20)} || Key <- lists:seq(0, 99999)]),
    Table.

-spec queue_of([binary()]) -> {[binary()], [binary()]}.
queue_of(Binaries) -> {Binaries, []}.

%% Each request replaces a row, and the oldest of its binaries. That takes a full collection a few times a second.
-spec cache(ets:table(), {[binary()], [binary()]}) -> no_return().
cache(Table, {[], Newest}) ->
    cache(Table, queue_of(lists:reverse(Newest)));
cache(Table, {[Oldest | Rest], Newest}) ->
    receive
        {From, _} ->
            true = ets:insert(Table, {erlang:phash2(make_ref(), 100000), lists:seq(1, 20)}),
            From ! {cache, Oldest},
            cache(Table, {Rest, [large(20000) | Newest]})
    end.

-spec client() -> non_neg_integer().
client() ->
    cache ! {self(), large(1000)},
    receive {cache, Reply} -> length(binary_to_list(Reply)) after 1000 -> 0 end.

-spec leak(atom()) -> fun((term()) -> term()).
leak(binaries) ->
    fun(Held) -> [binary:part(large(20000), 8, 100) | Held] end;
leak(rows) ->
    fun(_) ->
        _ = ets:whereis(sessions) =:= undefined andalso ets:new(sessions, [named_table, ordered_set]),
        ets:insert(sessions, [{make_ref(), "hunter2"} || _ <- lists:seq(1, 20)])
    end;
leak(mailbox) ->
    fun(_) -> [self() ! {unexpected, make_ref(), "hunter2"} || _ <- lists:seq(1, 30)] end;
leak(heap) ->
    fun(Held) -> [lists:seq(1, 1000) | Held] end;
leak(atoms) ->
    fun(_) -> [list_to_atom("tenant_" ++ integer_to_list(erlang:unique_integer([positive]))) || _ <- lists:seq(1, 10)] end;
leak(processes) ->
    fun(_) -> [spawn_link(fun forgotten/0) || _ <- lists:seq(1, 10)] end;
%% The first megabytes reuse what `malloc' has kept since the VM started, and which is resident already.
leak(malloc) ->
    fun(_) -> natives:leak(50000) end.

-spec forgotten() -> ok.
forgotten() -> receive never -> ok end.
