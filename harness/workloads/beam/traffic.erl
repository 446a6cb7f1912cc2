%% For the benchmark of `--wall': clients that call a few servers as fast as they can, and a sampler inside the VM.
-module(traffic).
-behaviour(gen_server).
-export([start/1, init/1, handle_call/3, handle_cast/2]).

-spec start([string()]) -> driver:started().
%% Prints how many calls were made in that time, while all processes are asked for their stacks this often a second.
start(["count", Milliseconds, Rate]) ->
    Calls = counters:new(1, [write_concurrency]),
    Samplers = [spawn(fun() -> sample(1000 div list_to_integer(Rate)) end) || Rate =/= "0"],
    Running = Samplers ++ clients(fun() -> counters:add(Calls, 1, 1) end),
    timer:sleep(list_to_integer(Milliseconds)),
    Count = counters:get(Calls, 1),
    _ = [exit(Process, kill) || Process <- Running],
    {[], [integer_to_list(Count)]};
%% Gets every process's stack once, and prints how many there are.
start(["stacks"]) ->
    {[], [integer_to_list(length(stacks()))]};
%% Idle servers under a keeper that is linked to them, for good.
start(["servers", Count]) ->
    Starter = self(),
    Keeper = spawn(fun() ->
                           _ = [gen_server:start_link(?MODULE, [], []) || _ <- lists:seq(1, list_to_integer(Count))],
                           Starter ! {self(), started},
                           timer:sleep(infinity)
                   end),
    receive {Keeper, started} -> {[], []} end;
start([]) ->
    {clients(fun() -> ok end), []}.

%% The clients come first, so that none outlives its server.
-spec clients(fun(() -> ok)) -> [pid()].
clients(Count) ->
    Servers = [element(2, gen_server:start(?MODULE, [], [])) || _ <- lists:seq(1, 4)],
    Call = fun Call(Server) -> ok = gen_server:call(Server, work, infinity), ok = Count(), Call(Server) end,
    [spawn(fun() -> Call(Server) end) || Server <- Servers, _ <- lists:seq(1, 25)] ++ Servers.

-spec sample(non_neg_integer()) -> no_return().
sample(Interval) ->
    _ = erlang:send_after(Interval, self(), Interval),
    _ = stacks(),
    receive Interval -> sample(Interval) end.

-spec stacks() -> [term()].
stacks() -> [process_info(Process, current_stacktrace) || Process <- processes()].

-spec init([]) -> {ok, []}.
init([]) -> {ok, []}.

-spec handle_call(work, {pid(), term()}, []) -> {reply, ok, []}.
handle_call(work, _, []) -> {reply, crowd:work(10000), []}.

-spec handle_cast(term(), []) -> {noreply, []}.
handle_cast(_, []) -> {noreply, []}.
