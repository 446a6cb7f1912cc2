%% Processes that run the very same function, so that only who they are tells them apart.
-module(crowd).
-export([start/1, pass/2, boss/0, worker/1, named/0, work/1]).

-spec start([string()]) -> driver:started().
%% Two that take turns, with three units of work and with one.
start(["pair"]) ->
    Pair = [spawn(?MODULE, pass, [Units, Next]) || {Units, Next} <- [{3, light}, {1, heavy}]],
    [true, true] = lists:zipwith(fun erlang:register/2, [heavy, light], Pair),
    heavy ! go,
    {Pair, []};
%% For each unit that the boss does, two new processes do one each. The others only wait.
start(["workers", Count]) ->
    Idle = [spawn(timer, sleep, [infinity]) || _ <- lists:seq(1, list_to_integer(Count))],
    Boss = spawn(?MODULE, boss, []),
    true = register(boss, Boss),
    {[Boss | Idle], []};
%% Prints the pid of each, and what it is known by.
start(["named"]) ->
    Long = lists:duplicate(80, $x),
    Labels = [{cart, "cart"},
              {{pool, 7, <<"eu-west">>, "a b", [x, -1.5]}, "{pool,7,<<\"eu-west\">>,\"a b\",[x,-1.5]}"},
              {<<"größe"/utf8>>, "größe"},
              {list_to_binary(Long), Long},
              {{'Elixir.Shop.Cart', self()}, "{Shop.Cart," ++ pid_to_list(self()) ++ "}"}],
    Registered = labelled(ignored),
    true = register('odd name', Registered),
    All = [{Registered, "'odd name'"},
           {spawn(?MODULE, named, []), "crowd:named/0"},
           {proc_lib:spawn(?MODULE, named, []), "crowd:named/0"}
           | [{labelled(Label), Text} || {Label, Text} <- Labels]],
    {[Process || {Process, _} <- All], [[pid_to_list(Process), $\s, Text] || {Process, Text} <- All]}.

%% Its dictionary is large, and its heap is collected all the time.
-spec labelled(term()) -> pid().
labelled(Label) ->
    Starter = self(),
    Process = proc_lib:spawn(fun() ->
                                     _ = [put({key, N}, N) || N <- lists:seq(1, 37)],
                                     _ = put('$process_label', Label),
                                     Starter ! {self(), labelled},
                                     ?MODULE:named()
                             end),
    receive {Process, labelled} -> Process end.

-spec pass(pos_integer(), atom()) -> no_return().
pass(Units, Next) ->
    receive go -> ok = ?MODULE:work(Units * unit()) end,
    _ = [Other ! go || Other <- [whereis(Next)], is_pid(Other)],
    pass(Units, Next).

-spec boss() -> no_return().
boss() ->
    ok = ?MODULE:work(unit()),
    _ = [receive {Worker, done} -> ok end || _ <- [1, 2], Worker <- [proc_lib:spawn(?MODULE, worker, [self()])]],
    boss().

-spec worker(pid()) -> term().
worker(Boss) ->
    ok = ?MODULE:work(unit()),
    Boss ! {self(), done}.

-spec named() -> no_return().
named() ->
    ok = ?MODULE:work(length(lists:seq(1, 100)) * 50),
    named().

%% Well under a millisecond. It varies, or a round could keep step with the profiler's timer.
-spec unit() -> pos_integer().
unit() -> 25000 + erlang:phash2(erlang:unique_integer(), 50000).

-spec work(non_neg_integer()) -> ok.
work(0) -> ok;
work(Left) -> work(Left - 1).
