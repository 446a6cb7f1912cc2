%% Copies of every kind, for `trace copies'. Each is made by a process of its own, which copies nothing else.
%%
%% It prints a line for each: a name, the process, and the bytes of what that copied.
-module(copying).
-export([start/1]).

-define(TABLES, [[set], [set, compressed], [ordered_set], [bag, compressed]]).
-define(SHAPES, [nested, wide, strings, large_key]).
-define(OPERATIONS, [insert, insert_list, lookup, lookup_element, update_element, select]).

-spec start([string()]) -> driver:started().
start(["all"]) -> {[], rows(?TABLES, ?SHAPES) ++ others()};
start(["few"]) -> {[], rows([[set], [set, compressed]], [large_key]) ++ others()}.

-spec rows([[atom()]], [atom()]) -> [unicode:chardata()].
rows(Tables, Shapes) ->
    [in_table(Options, Shape, Operation) || Options <- Tables, Shape <- Shapes, Operation <- ?OPERATIONS,
        Operation =/= update_element orelse hd(Options) =/= bag].

%% The second element is never an immediate term.
-spec row(atom()) -> tuple().
row(nested) -> {key, lists:seq(1, 1000)};
row(wide) -> list_to_tuple([key, lists:seq(1, 2) | lists:seq(1, 2000)]);
row(strings) -> list_to_tuple([key | [integer_to_list(Number) || Number <- lists:seq(10, 39)]]);
row(large_key) -> {lists:seq(1, 500), list_to_tuple(lists:seq(1, 300)), 1}.

-spec in_table([atom()], atom(), atom()) -> unicode:chardata().
in_table(Options, Shape, Operation) ->
    {Table, Row, Value} = {ets:new(?MODULE, [public | Options]), row(Shape), lists:seq(1, 100)},
    Key = element(1, Row),
    _ = lists:member(Operation, [insert, insert_list]) orelse ets:insert(Table, Row),
    {Work, Copied} = case Operation of
        insert -> {fun() -> ets:insert(Table, Row) end, [Row]};
        insert_list -> {fun() -> ets:insert(Table, [Row, setelement(1, Row, other)]) end, [Row, setelement(1, Row, other)]};
        lookup -> {fun() -> ets:lookup(Table, Key) end, [Row]};
        lookup_element -> {fun() -> ets:lookup_element(Table, Key, 2) end, [element(2, Row)]};
        %% The VM writes the whole row anew.
        update_element -> {fun() -> ets:update_element(Table, Key, {2, Value}) end, [setelement(2, Row, Value)]};
        select -> {fun() -> ets:select(Table, [{'_', [], ['$_']}]) end, [Row]}
    end,
    Line = run({Operation, Options, Shape}, Work, Copied),
    true = ets:delete(Table),
    Line.

-spec others() -> [unicode:chardata()].
others() ->
    List = lists:seq(1, 1000),
    %% The VM copies a literal inside a persistent term by a call of its own.
    Put = fun(Key) -> persistent_term:put(Key, {"a literal", List}) end,
    Key = erlang:unique_integer(),
    [run(persistent_term, fun() -> Put(Key) end, [{Key, {"a literal", List}}]),
     run(spawn, fun() -> spawn(erlang, length, [List]) end, [[List]])].

-spec run(term(), fun(() -> term()), [term()]) -> unicode:chardata().
run(Name, Work, Copied) ->
    {Process, Monitor} = spawn_monitor(Work),
    receive {'DOWN', Monitor, _, _, Reason} -> normal = Reason end,
    io_lib:format("~w ~w ~w", [Name, Process, 8 * lists:sum([erts_debug:flat_size(Term) || Term <- Copied])]).
