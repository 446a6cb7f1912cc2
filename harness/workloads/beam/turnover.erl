%% Makes and frees processes, tables, binaries, messages and persistent terms as fast as it can. All of them have the secret
%% `hunter2', or the number 8675309, and none ever has more than a few megabytes.
-module(turnover).
-export([start/1, repeat/1]).

-define(NUMBER, 8675309).

-spec start([string()]) -> driver:started().
start([]) ->
    Sink = spawn_opt(fun() -> ?MODULE:repeat(fun drain/0) end, [{message_queue_data, off_heap}]),
    Slow = spawn(fun() -> ?MODULE:repeat(fun drain/0) end),
    true = register(sink, Sink) and register(slow, Slow),
    Jobs = [fun request/0, fun table/0, fun table/0, fun heap/0, fun() -> send(sink) end, fun() -> send(slow) end, fun term/0],
    {[spawn(?MODULE, repeat, [Job]) || Job <- Jobs] ++ [Sink, Slow], []}.

-spec repeat(fun(() -> term())) -> no_return().
repeat(Job) ->
    _ = Job(),
    repeat(Job).

-spec secret() -> {binary(), binary(), string(), integer(), #{binary() => integer()}}.
secret() ->
    Large = binary:copy(<<"hunter2 ">>, 10 + erlang:phash2(make_ref(), 300)),
    {binary:copy(<<"hunter2">>), Large, binary_to_list(binary:part(Large, 0, 7)), ?NUMBER, #{binary:part(Large, 0, 7) => ?NUMBER}}.

-spec request() -> ok.
request() ->
    Work = fun() -> put('$process_label', {user, secret()}), put(secret(), secret()), erlang:yield() end,
    Monitors = [element(2, spawn_monitor(Work)) || _ <- lists:seq(1, 100)],
    lists:foreach(fun(Monitor) -> receive {'DOWN', Monitor, _, _, _} -> ok end end, Monitors).

-spec table() -> true.
table() ->
    Options = element(1 + erlang:phash2(make_ref(), 4),
                      {[bag], [ordered_set, {write_concurrency, true}], [compressed],
                       [{write_concurrency, true}, {decentralized_counters, true}]}),
    Table = ets:new(passing, Options),
    lists:foreach(fun(Key) -> ets:insert(Table, {Key rem 200, secret()}) end, lists:seq(1, 400)),
    _ = ets:info(Table, size),
    ets:delete(Table).

-spec heap() -> non_neg_integer().
heap() ->
    Held = [secret() || _ <- lists:seq(1, 1000)],
    true = erlang:garbage_collect(),
    length(Held).

%% The receiver answers each batch, so that its queue stays short.
-spec send(atom()) -> ok.
send(Name) ->
    _ = [Name ! {Name, N, secret()} || N <- lists:seq(1, 500)],
    Name ! {batch, self()},
    receive drained -> ok end.

-spec drain() -> term().
drain() ->
    receive {batch, From} -> From ! drained; Other -> erlang:phash2(Other) end.

-spec term() -> ok.
term() ->
    persistent_term:put({?MODULE, <<"hunter2">>}, secret()),
    timer:sleep(20).
