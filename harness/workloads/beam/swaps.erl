%% Replaces a module 20 times a second by one of the same name and size, but with another function name.
%%
%% Generation N is called from `as_K', where K is N modulo 4, so a wrong name shows in any one stack.
%% With `old', one process goes on running a generation that has been replaced but not purged.
%% `first' loads a generation and runs it for a while, and `last' runs it again and purges it.
-module(swaps).
-export([start/1, run/2, as_0/1, as_1/1, as_2/1, as_3/1]).

-define(PERIOD_MS, 50).

-spec start([string()]) -> driver:started().
start(Arguments) ->
    {swapped, Binary, _} = code:get_object_code(swapped),
    case Arguments of
        [] ->
            {[spawn(?MODULE, run, [0, Binary])], []};
        ["succession", "0"] ->
            replace(1, Binary),
            {[], []};
        %% Generation 1 is called once. Its successors are called as soon as they have its address.
        ["succession", "1"] ->
            {ok} = swapped:run(0),
            _ = [begin replace(Generation, Binary), {ok} = swapped:run(0) end || Generation <- lists:seq(2, 6)],
            {[], []};
        ["old"] ->
            replace(1, Binary),
            Process = spawn(swapped, run, [1 bsl 58]),
            timer:sleep(20),
            load(2, Binary),
            true = erlang:check_process_code(Process, swapped),
            {[Process], []};
        ["first"] ->
            replace(3, Binary),
            work(cpu_time() + ?PERIOD_MS * 2),
            {[], []};
        ["last"] ->
            work(cpu_time() + ?PERIOD_MS * 2),
            true = code:delete(swapped),
            _ = code:purge(swapped),
            {[], []}
    end.

-spec work(integer()) -> ok.
work(Until) ->
    _ = ?MODULE:as_3(erlang:monotonic_time(millisecond) + 5),
    case cpu_time() < Until of
        true -> work(Until);
        false -> ok
    end.

-spec cpu_time() -> integer().
cpu_time() -> element(1, statistics(runtime)).

-spec run(non_neg_integer(), binary()) -> no_return().
run(Generation, Binary) ->
    Deadline = erlang:monotonic_time(millisecond) + ?PERIOD_MS,
    replace(Generation, Binary),
    _ = ?MODULE:(element(Generation rem 4 + 1, {as_0, as_1, as_2, as_3}))(Deadline),
    run(Generation + 1, Binary).

%% The last instance is purged first, so that this one gets its address.
-spec replace(non_neg_integer(), binary()) -> ok.
replace(Generation, Binary) ->
    _ = code:purge(swapped),
    _ = code:delete(swapped),
    _ = code:purge(swapped),
    load(Generation, Binary).

-spec load(non_neg_integer(), binary()) -> ok.
load(Generation, Binary) ->
    Name = list_to_binary(io_lib:format("g~5..0b", [Generation])),
    {module, swapped} = code:load_binary(swapped, "swapped.beam", binary:replace(Binary, <<"g00000">>, Name)),
    ok.

-spec as_0(integer()) -> {0, ok}.
as_0(Deadline) -> {0, until(Deadline)}.

-spec as_1(integer()) -> {1, ok}.
as_1(Deadline) -> {1, until(Deadline)}.

-spec as_2(integer()) -> {2, ok}.
as_2(Deadline) -> {2, until(Deadline)}.

-spec as_3(integer()) -> {3, ok}.
as_3(Deadline) -> {3, until(Deadline)}.

-spec until(integer()) -> ok.
until(Deadline) ->
    {ok} = swapped:run(100000),
    case erlang:monotonic_time(millisecond) < Deadline of
        true -> until(Deadline);
        false -> ok
    end.
