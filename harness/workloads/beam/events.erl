%% Known events for `trace'. Each part runs to its end in a process named `actor', and prints what it knows.
-module(events).
-behaviour(gen_server).
-export([start/1, init/1, handle_call/3, handle_cast/2]).
-export([work/1, tail/1, nap/1, fragile/1, fact/1, popular/1, send_large/2, fetch/1, hog/1, write/1, allocate/1, echo/0]).

-define(SLOW, 30).

-spec start([string()]) -> driver:started().
start([]) ->
    _ = [code:ensure_loaded(Module) || Module <- [timer, gen_server, gen, proc_lib, erts_debug, io_lib_format, calls]],
    {[], []};
start([Part]) ->
    {_, Monitor} = spawn_monitor(fun() -> register(actor, self()), exit({done, part(Part)}) end),
    {done, Facts} = receive {'DOWN', Monitor, _, _, Reason} -> Reason end,
    {[], [io_lib:format("~w", [Fact]) || Fact <- Facts]}.

%% 20 slow calls among 180 fast ones. It prints the nanoseconds of the slow ones.
-spec timed(fun((non_neg_integer(), non_neg_integer()) -> term())) -> [integer()].
timed(Call) ->
    Time = fun(Index, Sleep) ->
        Before = erlang:monotonic_time(nanosecond),
        _ = Call(Index, Sleep),
        [erlang:monotonic_time(nanosecond) - Before || Sleep > 0]
    end,
    lists:append([Time(Index, case Index rem 10 of 9 -> ?SLOW; _ -> 0 end) || Index <- lists:seq(0, 199)]).

-spec part(string()) -> [term()].
part("work") -> timed(fun(_, Sleep) -> {?MODULE:work(Sleep)} end);
part("tail") -> timed(fun(_, Sleep) -> {tail(Sleep)} end);
part("server") ->
    {ok, Server} = gen_server:start_link({local, server}, ?MODULE, [], []),
    timed(fun(Index, Sleep) -> gen_server:call(Server, {Index div 10 rem 10, Sleep}) end);
part("fragile") -> timed(fun(Index, Sleep) -> try ?MODULE:fragile(Sleep + Index rem 2) catch throw:_ -> ok end end);
%% One place calls a function that raises, and much later another that returns.
part("mixed") ->
    Calls = [{fun ?MODULE:tail/1, 20}, {fun ?MODULE:tail/1, 20}, {fun ?MODULE:tail/1, bad}, {fun ?MODULE:work/1, 20}],
    [length([try {Function(Time)} catch error:_ -> ok end || {Function, Time} <- Calls])];
part("trapping") ->
    Small = [{term_to_binary([Index]), nap(20)} || Index <- lists:seq(1, 2)],
    [length(Small) + byte_size(term_to_binary(lists:seq(1, 500000)))];
part("reload") ->
    Calls = fun() -> length([{calls:module_info(), calls:module_info(md5)} || _ <- lists:seq(1, 10)]) end,
    [Calls(), element(1, code:load_file(calls)), nap(400), Calls()];
part("recursion") -> [?MODULE:fact(10)];
part("popular") ->
    Each = fun() -> [?MODULE:popular(2), ?MODULE:popular(3), ?MODULE:popular(4), ?MODULE:popular(5), ?MODULE:popular(6)] end,
    [length([Each() || _ <- lists:seq(1, 10)])];
part("bif") -> [length([erlang:md5(binary:copy(<<Index>>, 1000)) || Index <- lists:seq(1, 200)])];
%% Enough calls for interrupts to fall inside the probes of some.
part("spin") -> [length([begin timer:sleep(2), [natives:spin(1000) || _ <- lists:seq(1, 25)] end || _ <- lists:seq(1, 200)])];
part("sends") ->
    {Sink, Large} = {spawn_link(timer, sleep, [infinity]), lists:seq(1, 5000)},
    _ = [case Index rem 11 of 0 -> ?MODULE:send_large(Sink, Large); _ -> Sink ! {Index} end || Index <- lists:seq(1, 2200)],
    Echo = spawn_link(?MODULE, echo, []),
    Echo ! {alias(), Large},
    receive Large -> [self(), Sink, 8 * erts_debug:flat_size(Large), Echo] end;
part("copies") ->
    {Table, Row} = {ets:new(?MODULE, []), {key, lists:seq(1, 1000)}},
    true = ets:insert(Table, Row),
    Sink = spawn_link(timer, sleep, [infinity]),
    _ = [?MODULE:fetch(Table) || _ <- lists:seq(1, 100)],
    _ = [?MODULE:send_large(Sink, Row) || _ <- lists:seq(1, 50)],
    [8 * erts_debug:flat_size(Row)];
part("gc") ->
    Tracer = self(),
    %% A minor collection that turns into a major one is two in the VM's trace.
    {Process, Monitor} = spawn_opt(fun() ->
        1 = erlang:trace(self(), true, [garbage_collection, monotonic_timestamp, {tracer, Tracer}]),
        Kept = lists:seq(1, 20000),
        _ = [erlang:garbage_collect() || _ <- lists:seq(1, 50)],
        exit(length(Kept))
    end, [monitor, {fullsweep_after, 0}]),
    receive {'DOWN', Monitor, _, _, _} -> ok end,
    Delivered = erlang:trace_delivered(all),
    receive {trace_delivered, _, Delivered} -> [Process | collections()] end;
part("schedules") -> timed(fun(_, Sleep) -> ?MODULE:hog(Sleep) end);
part("syscalls") ->
    {ok, File} = file:open("/dev/null", [write, raw]),
    [length([?MODULE:write(File) || _ <- lists:seq(1, 200)])];
part("allocations") -> [length([?MODULE:allocate(100000 + Index) || Index <- lists:seq(1, 200)])].

-spec collections() -> [integer()].
collections() ->
    receive {trace_ts, _, _, _, Start} -> receive {trace_ts, _, _, _, End} -> [End - Start | collections()] end
    after 0 -> []
    end.

-spec nap(non_neg_integer()) -> ok.
nap(0) -> ok;
nap(Time) -> timer:sleep(Time).

-spec work(non_neg_integer()) -> {ok}.
work(Time) -> {?MODULE:nap(Time)}.

-spec tail(non_neg_integer()) -> ok.
tail(Time) -> ?MODULE:nap(Time).

-spec fragile(non_neg_integer()) -> {ok}.
fragile(1) -> throw(fast);
fragile(Time) -> {?MODULE:nap(Time)}.

-spec fact(non_neg_integer()) -> pos_integer().
fact(0) -> 1;
fact(Number) -> Number * fact(Number - 1).

-spec popular(non_neg_integer()) -> ok.
popular(Time) -> ?MODULE:nap(Time).

-spec send_large(pid(), term()) -> {term()}.
send_large(Sink, Message) -> {Sink ! Message}.

-spec echo() -> {term()}.
echo() -> receive {Alias, Message} -> {Alias ! Message} end.

-spec fetch(ets:tid()) -> {[tuple()]}.
fetch(Table) -> {ets:lookup(Table, key)}.

%% It blocks its scheduler in a NIF, and then gives it up.
-spec hog(non_neg_integer()) -> tuple().
hog(0) -> {ok};
hog(Time) -> {natives:sleep(Time), timer:sleep(1)}.

-spec write(file:fd()) -> {term()}.
write(File) -> {file:datasync(File)}.

-spec allocate(pos_integer()) -> non_neg_integer().
allocate(Bytes) -> byte_size(binary:copy(<<1>>, Bytes)).

-spec init([]) -> {ok, integer()}.
init([]) -> {ok, 0}.

-spec handle_call({0..9, non_neg_integer()}, term(), integer()) -> {reply, term(), integer()}.
handle_call({0, Time}, _, State) -> {reply, nap(Time), State};
handle_call({1, Time}, _, State) -> {reply, {nap(Time)}, State + 1};
handle_call({2, Time}, _, State) -> {reply, [nap(Time)], State + 2};
handle_call({3, Time}, From, State) -> {reply, {From, nap(Time)}, State};
handle_call({4, Time}, _, State) -> reply(Time, State);
handle_call({5, Time}, _, State) -> reply(Time, State + 5);
handle_call({6, Time}, _, State) -> {reply, #{State => nap(Time)}, State};
handle_call({7, Time}, _, State) -> {reply, {State, nap(Time), 7}, State - 7};
handle_call({8, Time}, _, State) -> {reply, nap(Time) =:= ok, State * 1};
handle_call({9, Time}, _, _) -> {reply, [nap(Time) | []], 9}.

-spec reply(non_neg_integer(), integer()) -> {reply, ok, integer()}.
reply(Time, State) -> {reply, nap(Time), State}.

-spec handle_cast(term(), integer()) -> {noreply, integer()}.
handle_cast(_, State) -> {noreply, State}.
