%% Spends its time in C, in one way at a time, always under `run' and `caller'.
-module(natives).
-export([start/1, run/2, caller/2, spin/1, dirty_spin/1, io_spin/1, sleep/1, io_sleep/1, leak/1, crash/1, dirty_crash/1]).

-type kind() :: bif | match | nif | dirty_nif | io_nif | gc | dirty_gc.

-spec start([string()]) -> driver:started().
start(["load", Library]) ->
    ok = erlang:load_nif(Library, 0),
    {[], []};
start([Name]) ->
    Kind = list_to_atom(Name),
    Starter = self(),
    Process = spawn(fun() -> Input = input(Kind), Starter ! {self(), started}, ?MODULE:run(Kind, Input) end),
    receive {Process, started} -> {[Process], []} end.

-spec input(kind()) -> term().
input(bif) -> binary:copy(<<"0123456789abcdef">>, 128);
input(match) ->
    Table = ets:new(?MODULE, []),
    ets:insert(Table, [{Key, Key} || Key <- lists:seq(1, 200)]),
    Table;
input(nif) -> 1000;
input(dirty_nif) -> 1000000;
input(io_nif) -> 1000000;
input(gc) -> lists:seq(1, 5000);
%% A heap of over 128 Ki words is collected on a dirty scheduler.
input(dirty_gc) -> lists:seq(1, 300000).

-spec run(kind(), term()) -> no_return().
run(Kind, Input) ->
    _ = caller(Kind, Input),
    run(Kind, Input).

-spec caller(kind(), term()) -> {term()}.
caller(bif, Binary) -> {erlang:adler32(Binary)};
%% A match program puts a stand-in where the scheduler keeps its running process.
caller(match, Table) -> {ets:select_count(Table, [{{'_', '$1'}, [{'<', {'*', '$1', '$1'}, 0}], [true]}])};
caller(nif, Rounds) -> {?MODULE:spin(Rounds)};
caller(dirty_nif, Rounds) -> {?MODULE:dirty_spin(Rounds)};
caller(io_nif, Rounds) -> {?MODULE:io_spin(Rounds)};
caller(_, _) -> {erlang:garbage_collect()}.

-spec spin(pos_integer()) -> pos_integer().
spin(_) -> erlang:nif_error(not_loaded).

-spec dirty_spin(pos_integer()) -> pos_integer().
dirty_spin(_) -> erlang:nif_error(not_loaded).

-spec io_spin(pos_integer()) -> pos_integer().
io_spin(_) -> erlang:nif_error(not_loaded).

-spec sleep(pos_integer()) -> pos_integer().
sleep(_) -> erlang:nif_error(not_loaded).

-spec io_sleep(pos_integer()) -> pos_integer().
io_sleep(_) -> erlang:nif_error(not_loaded).

-spec leak(pos_integer()) -> pos_integer().
leak(_) -> erlang:nif_error(not_loaded).

-spec crash(pos_integer()) -> pos_integer().
crash(_) -> erlang:nif_error(not_loaded).

-spec dirty_crash(pos_integer()) -> pos_integer().
dirty_crash(_) -> erlang:nif_error(not_loaded).
