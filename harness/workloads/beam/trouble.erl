%% A small shop under a steady load, with the trouble that the argument names. The process at fault is called `culprit'.
-module(trouble).
-behaviour(gen_server).
-export([start/1, init/1, handle_call/3, handle_cast/2, handle_info/2, checkout/1, price/1, tax/1, job/0, decode/1]).

-spec start([string()]) -> driver:started().
%% A core goes into this folder.
start(["in", Folder]) ->
    ok = file:set_cwd(Folder),
    {[], []};
start([Kind | Numbers]) ->
    Cart = server(cart),
    Request = fun() -> gen_server:call(cart, {run, fun() -> length(lists:seq(1, 200)) end}) end,
    Clients = [every(20, fun(_) -> spawn(Request) end) || _ <- lists:seq(1, 4)],
    {Clients ++ stage(list_to_atom(Kind), [list_to_integer(Number) || Number <- Numbers]) ++ [Cart], []}.

-spec stage(atom(), [integer()]) -> [pid()].
stage(healthy, []) ->
    [];
stage(deadlock, []) ->
    Ring = [server(Name) || Name <- [culprit, ledger]],
    _ = [Own ! {run, fun() -> timer:sleep(50), {gen_server:call(Other, {run, fun erlang:self/0}, infinity)} end}
         || {Own, Other} <- lists:zip(Ring, lists:reverse(Ring))],
    timer:sleep(200),
    [every(20, fun(_) -> spawn(gen_server, call, [culprit, {run, fun erlang:self/0}, infinity]) end) | Ring];
%% The clients queue at `pricing', which only waits itself.
stage(bottleneck, []) ->
    Query = fun() -> {gen_server:call(culprit, {run, fun() -> {timer:sleep(10)} end})} end,
    Servers = [server(pricing), server(culprit)],
    [every(0, fun(_) -> gen_server:call(pricing, {run, Query}, infinity) end) || _ <- lists:seq(1, 299)] ++ Servers;
stage(mailbox, [Bytes]) ->
    Server = server(culprit),
    Cast = fun() -> gen_server:cast(Server, {deliver, binary:copy(<<"hunter2!">>, Bytes div 8)}) end,
    [every(10, fun(_) -> [Cast() || _ <- lists:seq(1, 10)] end), Server];
stage(table, [Bytes]) ->
    Insert = fun() -> ets:insert(sessions, {make_ref(), lists:seq(1, Bytes div 16)}) end,
    [culprit(10, fun(_) -> table(sessions), Insert() end)];
stage(binaries, [Bytes]) ->
    [culprit(10, fun(Held) -> [binary:part(binary:copy(<<"hunter2!">>, Bytes div 8), 8, 100) | Held] end)];
stage(Kind, []) when Kind =:= heap; Kind =:= atoms; Kind =:= processes ->
    [culprit(10, leaks:leak(Kind))];
%% The first megabytes reuse what is resident already, and CI watches for only three seconds.
stage(malloc, []) ->
    [culprit(4, leaks:leak(malloc))];
stage(files, []) ->
    [culprit(15, fun(Held) -> [file:open("/dev/null", [read, raw]) | Held] end)];
%% Keys are drawn from a fixed set, nearly all of which have been seen after this many seconds.
stage(warming, [Seconds]) ->
    Key = fun() -> rand:uniform(1500 * Seconds) end,
    [culprit(10, fun(_) -> table(cache), ets:insert(cache, [{Key(), lists:seq(1, 40)} || _ <- lists:seq(1, 50)]) end)];
%% A map in a process gets new keys for this many seconds, and then only has them replaced.
stage(filling, [Seconds]) ->
    Put = fun(_, {Count, Map}) -> {Count + 1, Map#{Count rem (900 * Seconds) => lists:seq(1, 100)}} end,
    [culprit(10, fun([]) -> {0, #{}}; (State) -> lists:foldl(Put, State, lists:seq(1, 10)) end)];
stage(limit, []) ->
    Count = erlang:system_info(process_limit) * 9 div 10 - erlang:system_info(process_count),
    [spawn(timer, sleep, [infinity]) || _ <- lists:seq(1, Count)];
%% One binary in 64 outlives a peak.
stage(fragmentation, []) ->
    Starter = self(),
    Peak = fun() -> [{N, binary:copy(<<0:8192>>, 4)} || N <- lists:seq(1, 80000)] end,
    Keep = fun([]) -> Kept = [Binary || {N, Binary} <- Peak(), N rem 64 =:= 0], garbage_collect(), Starter ! kept, Kept;
              (Kept) -> Kept end,
    Keeper = culprit(1000, Keep),
    receive kept -> [Keeper] end;
stage(collections, []) ->
    [culprit(0, fun([]) -> lists:seq(1, 40000); (Kept) -> _ = lists:seq(1, 2000), garbage_collect(), Kept end)];
stage(hogging, []) ->
    [culprit(200, fun(_) -> {natives:spin(100000000)} end)];
stage(blocking, []) ->
    [culprit(200, fun(_) -> {natives:sleep(150)} end)];
stage(jobs, [Count]) ->
    [spawn(?MODULE, job, []) || _ <- lists:seq(1, Count)];
stage(trickle, []) ->
    [culprit(1, fun(Same) -> Same end)];
%% Each request takes the second number of rounds in `tax', and twice the first in `price'.
stage(requests, [Price, Tax]) ->
    [culprit(5, fun(_) -> {?MODULE:checkout({Price, Tax})} end)];
stage(Nif, []) when Nif =:= crash; Nif =:= dirty_crash ->
    [spawn(fun() -> true = register(culprit, self()), timer:sleep(100), {?MODULE:decode(Nif)} end)].

-spec server(atom()) -> pid().
server(Name) ->
    {ok, Server} = gen_server:start({local, Name}, ?MODULE, [], []),
    Server.

-spec every(non_neg_integer(), fun((term()) -> term())) -> pid().
every(Milliseconds, Step) -> spawn(leaks, every, [Milliseconds, Step, []]).

-spec culprit(non_neg_integer(), fun((term()) -> term())) -> pid().
culprit(Milliseconds, Step) ->
    Process = every(Milliseconds, Step),
    true = register(culprit, Process),
    Process.

-spec table(atom()) -> atom().
table(Name) ->
    case ets:whereis(Name) of
        undefined -> ets:new(Name, [named_table]);
        _ -> Name
    end.

-spec job() -> no_return().
job() ->
    _ = tax(10000),
    job().

-spec checkout({integer(), integer()}) -> integer().
checkout({Price, Tax}) -> ?MODULE:price(2 * Price) + ?MODULE:tax(Tax).

-spec price(integer()) -> 0.
price(0) -> 0;
price(Rounds) -> price(Rounds - 1).

-spec tax(integer()) -> 0.
tax(0) -> 0;
tax(Rounds) -> tax(Rounds - 1).

-spec decode(crash | dirty_crash) -> {term()}.
decode(Nif) -> {natives:Nif(16)}.

-spec init([]) -> {ok, []}.
init([]) -> {ok, []}.

-spec handle_call({run, fun(() -> term())}, term(), []) -> {reply, term(), []}.
handle_call({run, Work}, _, []) -> {reply, Work(), []}.

-spec handle_cast({deliver, binary()}, []) -> {noreply, []}.
handle_cast({deliver, _}, []) ->
    timer:sleep(10),
    {noreply, []}.

-spec handle_info({run, fun(() -> term())}, []) -> {noreply, []}.
handle_info({run, Work}, []) ->
    _ = Work(),
    {noreply, []}.
