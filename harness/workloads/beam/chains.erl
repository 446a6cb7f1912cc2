%% Chains of calls whose elapsed times are known, among processes that only look as if they were in a call.
%%
%% On each of two sides, a front process makes one kind of request after another. Each kind has a function of its own in
%% each process that it passes, so a stack that joins two moments, or the two sides, shows that it does.
%% `chains record' prints the microseconds that each kind has taken, by the callers' own clocks.
-module(chains).
-behaviour(gen_server).
-export([start/1, init/1, handle_call/3, handle_cast/2]).
-export([front/2, ask_deep/1, ask_shallow/1, ask_hot/1, ask_nothing/1, relay_deep/1, relay_hot/1]).
-export([serve_deep/0, serve_shallow/0, serve_hot/0, serve_nothing/0]).
-export([impatient/0, bereaved/0, watcher/1, aliased/0, arrivals/1, request/1, sleep/1]).

-define(KINDS, [ask_deep, ask_shallow, ask_hot, ask_nothing, request]).

-spec start([string()]) -> driver:started().
start(["record"]) ->
    Counters = persistent_term:get(?MODULE),
    {[], [io_lib:format("~s ~b", [Kind, counters:get(Counters, index(Kind))]) || Kind <- ?KINDS]};
%% Only requests of about a millisecond, each in a new process.
start(["requests", PerMillisecond]) ->
    persistent_term:put(?MODULE, counters:new(length(?KINDS), [])),
    {[spawn(?MODULE, arrivals, [list_to_integer(PerMillisecond)])], []};
start([]) ->
    {Requests, []} = start(["requests", "1"]),
    Servers = [server(decoy, none), server(sluggish, none), server(left_back, none), server(right_back, none),
               server(left_middle, left_back), server(right_middle, right_back)],
    Fronts = [named(Name, front, [Middle, Steps]) || {Name, Middle, Steps} <- [{left_front, left_middle, [ask_hot]},
                                                                             {right_front, right_middle, []}]],
    Decoys = [named(Name, Name, []) || Name <- [impatient, bereaved, aliased]],
    Watchers = [named(Name, watcher, [Other]) || {Name, Other} <- [{castor, pollux}, {pollux, castor}]],
    {Requests ++ Fronts ++ Decoys ++ Watchers ++ Servers, []}.

-spec server(atom(), atom()) -> pid().
server(Name, Next) ->
    {ok, Server} = gen_server:start({local, Name}, ?MODULE, Next, []),
    Server.

-spec named(atom(), atom(), [term()]) -> pid().
named(Name, Function, Arguments) ->
    Process = spawn(?MODULE, Function, Arguments),
    true = register(Name, Process),
    Process.

-spec index(atom()) -> pos_integer().
index(Kind) -> length(lists:takewhile(fun(Other) -> Other =/= Kind end, ?KINDS)) + 1.

-spec add(atom(), integer()) -> ok.
add(Kind, Since) -> counters:add(persistent_term:get(?MODULE), index(Kind), now_us() - Since).

%% It holds a monitor of the decoy all the while, as well as that of each call.
-spec front(atom(), [atom()]) -> no_return().
front(Middle, Steps) ->
    Monitor = monitor(process, decoy),
    Step = fun(Kind) -> Since = now_us(), _ = ?MODULE:Kind(Middle), add(Kind, Since) end,
    lists:foreach(Step, [ask_deep, ask_shallow, ask_nothing | Steps]),
    true = demonitor(Monitor),
    front(Middle, Steps).

%% A call with a timeout has an alias, and one without has a plain monitor.
-spec ask_deep(atom()) -> {term()}.
ask_deep(Middle) -> {gen_server:call(Middle, relay_deep, 5000)}.

-spec ask_shallow(atom()) -> {term()}.
ask_shallow(Middle) -> {gen_server:call(Middle, serve_shallow, infinity)}.

-spec ask_hot(atom()) -> {term()}.
ask_hot(Middle) -> {gen_server:call(Middle, relay_hot, infinity)}.

-spec ask_nothing(atom()) -> {term()}.
ask_nothing(_) -> {?MODULE:serve_nothing()}.

-spec relay_deep(atom()) -> {term()}.
relay_deep(Back) -> {gen_server:call(Back, serve_deep, infinity)}.

-spec relay_hot(atom()) -> {term()}.
relay_hot(Back) -> {gen_server:call(Back, serve_hot, 5000)}.

-spec serve_deep() -> {ok}.
serve_deep() -> {?MODULE:sleep(8)}.

-spec serve_shallow() -> {ok}.
serve_shallow() -> {?MODULE:sleep(4)}.

-spec serve_nothing() -> {ok}.
serve_nothing() -> {?MODULE:sleep(4)}.

-spec serve_hot() -> {ok}.
serve_hot() -> {spin(now_us() + 8000 + rand:uniform(6000))}.

-spec spin(integer()) -> ok.
spin(Until) ->
    ok = crowd:work(2000),
    case now_us() < Until of
        true -> spin(Until);
        false -> ok
    end.

%% The time varies, or a round could keep step with the profiler.
-spec sleep(pos_integer()) -> ok.
sleep(Milliseconds) -> receive after Milliseconds div 2 + rand:uniform(Milliseconds) -> ok end.

-spec init(atom()) -> {ok, atom()}.
init(Next) -> {ok, Next}.

-spec handle_call(atom(), {pid(), term()}, atom()) -> {reply, term(), atom()} | {stop, normal, atom()}.
handle_call(die, _, Next) -> ok = sleep(2), {stop, normal, Next};
handle_call(Relay, _, Next) when Next =/= none, Relay =/= serve_shallow -> {reply, ?MODULE:Relay(Next), Next};
handle_call(Serve, _, Next) -> {reply, ?MODULE:Serve(), Next}.

-spec handle_cast(term(), atom()) -> {noreply, atom()}.
handle_cast(_, Next) -> {noreply, Next}.

%% Its call times out, and it then sleeps while the callee is still at work on it.
-spec impatient() -> no_return().
impatient() ->
    try gen_server:call(sluggish, serve_deep, 2) catch exit:{timeout, _} -> ok end,
    _ = {?MODULE:sleep(16)},
    impatient().

%% Its callee dies without an answer.
-spec bereaved() -> no_return().
bereaved() ->
    {ok, Doomed} = gen_server:start_link({local, doomed}, ?MODULE, none, []),
    try gen_server:call(Doomed, die, infinity) catch exit:_ -> ok end,
    _ = {?MODULE:sleep(4)},
    bereaved().

%% It waits with the reference of a monitor in its frame, and has sent nothing.
-spec watcher(atom()) -> no_return().
watcher(Other) ->
    Monitor = monitor(process, Other),
    receive {'DOWN', Monitor, _, _, _} -> ok = sleep(2) after 20 -> true = demonitor(Monitor, [flush]) end,
    watcher(Other).

%% It waits for an answer to an alias that monitors nothing, and then sleeps with a monitor whose reference it has sent.
-spec aliased() -> no_return().
aliased() ->
    Alias = alias(),
    ok = gen_server:cast(decoy, Alias),
    receive {Alias, _} -> ok after 5 -> true = unalias(Alias) end,
    Monitor = monitor(process, decoy),
    ok = gen_server:cast(decoy, Monitor),
    receive after 5 -> true = demonitor(Monitor) end,
    aliased().

-spec arrivals(pos_integer()) -> no_return().
arrivals(Count) ->
    _ = [spawn(?MODULE, request, [now_us()]) || _ <- lists:seq(1, Count)],
    receive after 1 -> arrivals(Count) end.

-spec request(integer()) -> ok.
request(Since) -> receive after 1 -> add(request, Since) end.

-spec now_us() -> integer().
now_us() -> erlang:monotonic_time(microsecond).
