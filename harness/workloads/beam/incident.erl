%% Calls that never return, among many that do. Each process is registered under what becomes of its call.
-module(incident).
-export([start/1, request/1, other/1, nap/0]).

-define(SLOW_MS, 200).

-spec start([string()]) -> driver:started().
start([]) ->
    {[], []};
start(["calls"]) ->
    _ = [{?MODULE:request(fast)} || _ <- lists:seq(1, 100)],
    Open = named(open, fun() -> {?MODULE:request(forever)} end),
    Killed = named(killed, fun() -> {?MODULE:request(forever)} end),
    Decoys = [fun ?MODULE:request/1, fun ?MODULE:other/1],
    Survivors =
        [named(raises, fun() -> _ = attempt(timeout), timer:sleep(infinity) end),
         named(spins, fun() -> _ = attempt({until, now_ms() + ?SLOW_MS}), timer:sleep(infinity) end),
         named(retries, fun() -> [attempt(How) || How <- [timeout, fast]] end),
         named(returns, fun() -> {?MODULE:request(slow)} end),
         %% Its call raises at once. Then another function is called from the same place, and takes long.
         named(decoy, fun() -> [try Call(raise) catch error:_ -> raised end || Call <- Decoys] end)],
    timer:sleep(?SLOW_MS),
    exit(Killed, kill),
    timer:sleep(?SLOW_MS),
    {[Open | Survivors], []};
%% Four functions are called a hundred times a second.
start(["steady"]) ->
    Round = fun Round() ->
                _ = {?MODULE:request(fast), ?MODULE:other(1), events:work(0), events:fact(0), timer:sleep(10)},
                Round()
            end,
    _ = events:start([]),
    {[spawn(Round)], []};
%% A thousand calls time out at once.
start(["burst"]) ->
    _ = [spawn(fun() -> attempt(timeout) end) || _ <- lists:seq(1, 1000)],
    timer:sleep(3 * ?SLOW_MS),
    {[], []};
%% A function that ends in a tail call is called through a fun, which takes three breakpoints.
start(["through_a_fun"]) ->
    Round = fun Round(Nap) -> _ = {Nap(), ?MODULE:request(fast)}, Round(Nap) end,
    {[spawn(fun() -> Round(fun ?MODULE:nap/0) end)], []};
%% A process that waits is asked for its memory, and so goes through its long queue.
start(["signals"]) ->
    Asked = named(asked, fun() -> timer:sleep(infinity) end),
    _ = [Asked ! {Index} || Index <- lists:seq(1, 100000)],
    _ = [begin timer:sleep(5), process_info(Asked, [messages, current_function]) end || _ <- [1, 2, 3]],
    {[Asked], []}.

-spec named(atom(), fun(() -> term())) -> pid().
named(Name, Function) ->
    spawn(fun() -> register(Name, self()), Function() end).

-spec attempt(term()) -> {ok} | timeout.
attempt(How) ->
    try ?MODULE:request(How) catch exit:timeout -> timeout end.

-spec request(term()) -> {ok}.
request(How) -> {work(How)}.

-spec work(term()) -> ok.
work(fast) -> ok;
work(slow) -> receive after ?SLOW_MS -> ok end;
work(forever) -> receive never -> ok end;
work(timeout) -> receive never -> ok after ?SLOW_MS -> exit(timeout) end;
work({until, Time}) -> spin(Time).

-spec spin(integer()) -> no_return().
spin(Time) ->
    ok = crowd:work(10000),
    case now_ms() < Time of
        true -> spin(Time);
        false -> exit(timeout)
    end.

-spec other(term()) -> {ok}.
other(Time) when is_integer(Time) -> {timer:sleep(Time)};
other(raise) -> {timer:sleep(?SLOW_MS)}.

-spec nap() -> ok.
nap() -> timer:sleep(20).

-spec now_ms() -> integer().
now_ms() -> erlang:monotonic_time(millisecond).
