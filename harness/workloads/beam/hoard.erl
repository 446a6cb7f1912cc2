%% Holds memory in every way that `beamsight memory' tells apart, and prints what the VM itself says of it.
%%
%% `hoard fill' starts the holders, which stay until `hoard drop'. `hoard record' prints lines of tab-separated fields.
-module(hoard).
-export([start/1, hold/2]).
%% The tag of a call is `[alias | Reference]'.
-dialyzer(no_improper_lists).

-define(HOLDERS, [tables, owner, sharer, slicer, appender, littered, dictionary, on_heap, off_heap]).
-define(KIB, 1024).

-spec start([string()]) -> driver:started().
start(["fill"]) ->
    persistent_term:put({?MODULE, large}, {lists:seq(1, 5000), large(300 * ?KIB)}),
    _ = [list_to_atom("hoarded_" ++ integer_to_list(N) ++ "_atom") || N <- lists:seq(1, 1000)],
    lists:foreach(fun start_holder/1, ?HOLDERS),
    Shared = large(500 * ?KIB),
    _ = [ask(Name, {keep, Shared}) || Name <- [owner, sharer, sharer]],
    _ = [Name ! Message || Name <- [on_heap, off_heap], N <- lists:seq(1, 100), Message <- messages(N)],
    %% A collection moves the messages to the heap, once the process has seen them.
    ask(on_heap, collect),
    true = erlang:garbage_collect(),
    {[], []};
start(["record"]) ->
    Lines = [table(Table) || Table <- ets:all()] ++ [process(Name) || Name <- ?HOLDERS],
    #{count := Count, memory := Memory} = persistent_term:info(),
    Limits = [erlang:system_info(Key) || Key <- [atom_count, atom_limit, process_count, process_limit, port_count,
                                                port_limit, ets_count, ets_limit]],
    {[], [line([limits | Limits]), line([persistent, Count, Memory]) | Lines]};
start(["classes"]) ->
    true = erlang:garbage_collect(),
    {[], [line([Class, Bytes]) || {Class, Bytes} <- erlang:memory()]};
%% The larger messages are sent in several parts. Signals keep their order, so all have arrived when the call returns.
start(["remote", Name]) ->
    Node = list_to_atom(Name),
    Inbox = spawn(Node, timer, sleep, [infinity]),
    _ = [Inbox ! {remote, large(Bytes)} || _ <- lists:seq(1, 10), Bytes <- [10 * ?KIB, 1000 * ?KIB]],
    true = erpc:call(Node, erlang, register, [inbox, Inbox]),
    {[], []};
%% It never rests, and its young heap is collected every few microseconds.
start(["restless"]) ->
    Starter = self(),
    Restless = spawn(fun() -> Held = [large(10 * ?KIB) || _ <- lists:seq(1, 1000)], Starter ! full, stir(Held) end),
    true = register(restless, Restless),
    receive full -> timer:sleep(300), {[Restless], []} end;
start(["drop"]) ->
    true = persistent_term:erase({?MODULE, large}),
    {[whereis(Name) || Name <- ?HOLDERS], []}.

-spec start_holder(atom()) -> ok.
start_holder(Name) ->
    Options = [{message_queue_data, off_heap} || Name =:= off_heap],
    true = register(Name, spawn_opt(fun() -> ?MODULE:hold(Name, fill(Name)) end, Options)),
    ask(Name, {keep, nothing}).

-spec ask(atom(), term()) -> ok.
ask(Name, Request) ->
    Name ! {?MODULE, self(), Request},
    receive {?MODULE, done} -> ok end.

-spec hold(atom(), term()) -> no_return().
hold(Name, Held) ->
    receive
        {?MODULE, From, collect} -> true = erlang:garbage_collect(), From ! {?MODULE, done}, hold(Name, Held);
        {?MODULE, From, {keep, More}} -> From ! {?MODULE, done}, hold(Name, [More | Held])
    end.

-spec stir([binary()]) -> no_return().
stir(Held) ->
    _ = length([large(?KIB) || _ <- lists:seq(1, 100)]) > length(Held) andalso exit(impossible),
    stir(Held).

-spec large(pos_integer()) -> binary().
large(Bytes) -> binary:copy(<<"hunter2!">>, Bytes div 8).

-spec messages(pos_integer()) -> [term()].
messages(N) ->
    [{'$gen_call', {self(), [alias | make_ref()]}, {lookup, <<"hunter2">>}},
     {'$gen_call', {self(), [alias | make_ref()]}, {lookup, N}},
     #{'__struct__' => 'Elixir.Shop.Event', card => "hunter2", body => large(4 * ?KIB)}].

-spec fill(atom()) -> term().
fill(tables) ->
    Concurrency = [[], [{write_concurrency, true}], [{write_concurrency, true}, {decentralized_counters, true}],
                   [{write_concurrency, true}, {decentralized_counters, false}]]
        ++ [[{write_concurrency, auto}] || list_to_integer(erlang:system_info(otp_release)) >= 25],
    Others = [[], [compressed], [{read_concurrency, true}, private, {keypos, 2}], [{heir, whereis(init), heir}, public]],
    All = [[Type | Locks ++ Rest] || Type <- [set, ordered_set, bag, duplicate_bag], Locks <- Concurrency, Rest <- Others],
    Tables = [ets:new(list_to_atom("table_" ++ integer_to_list(N)), Options)
              || {N, Options} <- lists:zip(lists:seq(1, length(All)), All)],
    _ = [ets:insert(Table, {Key, Key rem 7, [Key, large(96)]}) || Table <- Tables, Key <- lists:seq(1, 40)],
    _ = [ets:delete(Table, 3) || Table <- Tables],
    %% With more than one scheduler, contention splits this tree into several.
    Split = ets:new(split, [ordered_set, named_table, public, {write_concurrency, true}]),
    _ = [ets:insert(Split, {Key, large(?KIB)}) || Key <- lists:seq(1, 50)],
    Contend = fun() -> [ets:delete(Split, N rem 50 + 0.5) || N <- lists:seq(1, 30000 * (erlang:system_info(schedulers) - 1))] end,
    _ = [receive {'DOWN', Monitor, _, _, _} -> ok end || {_, Monitor} <- [spawn_monitor(Contend) || _ <- lists:seq(1, 4)]],
    Large = ets:new(table_large, [bag]),
    _ = [ets:insert(Large, {Key, large(96)}) || Key <- lists:seq(1, 5000)],
    %% It has too many rows to be read whole, and all of them are in one bucket.
    Heap = ets:new(one_key, [duplicate_bag]),
    Row = {key, large(96)},
    true = ets:insert(Heap, lists:duplicate(20000, Row)),
    Pinning = ets:new(pinning, [named_table]),
    _ = [ets:insert(Pinning, {Key, binary:part(large(64 * ?KIB), 8, 100)}) || Key <- lists:seq(1, 20)],
    true = erlang:garbage_collect(),
    [ets:new(empty, [named_table]) | Tables];
fill(owner) ->
    [large(N * ?KIB) || N <- lists:seq(1, 50)];
fill(slicer) ->
    Pieces = [binary:part(large(100 * ?KIB), 8, 200) || _ <- lists:seq(1, 20)],
    true = erlang:garbage_collect(),
    Pieces;
fill(appender) ->
    lists:foldl(fun(N, Sum) -> <<Sum/binary, N:64>> end, <<>>, lists:seq(1, 10000));
fill(littered) ->
    _ = process_flag(min_bin_vheap_size, 10000000),
    _ = process_flag(min_heap_size, 10000),
    true = erlang:garbage_collect(),
    Kept = large(200 * ?KIB),
    lists:foreach(fun(_) -> byte_size(large(100 * ?KIB)) end, lists:seq(1, 30)),
    #{closure => fun() -> Kept end};
fill(dictionary) ->
    lists:foreach(fun(N) -> put(N, {N, N, N}) end, lists:seq(1, 10000));
fill(_) ->
    [].

-spec table(ets:table()) -> unicode:chardata().
table(Table) ->
    [Name, Owner, Type, Size, Words] = [ets:info(Table, Key) || Key <- [name, owner, type, size, memory]],
    line([table, Name, Owner, Type, Size, 8 * Words]).

-spec process(atom()) -> unicode:chardata().
process(Name) ->
    [{binary, Binaries}, {message_queue_len, Queued}, {memory, Memory}] =
        process_info(whereis(Name), [binary, message_queue_len, memory]),
    Bytes = lists:sum([Size || {_, Size} <- lists:usort([{Address, Size} || {Address, Size, _} <- Binaries])]),
    line([process, Name, Bytes, length(Binaries), Queued, Memory]).

-spec line([term()]) -> unicode:chardata().
line(Fields) -> lists:join($\t, [io_lib:format("~0tp", [Field]) || Field <- Fields]).
