%% Does one small thing many times, and prints the nanoseconds that each took.
-module(costs).
-export([start/1, called/1]).

-define(TIMES, 5000).

-spec start([string()]) -> driver:started().
start([Name]) ->
    Sink = spawn(timer, sleep, [infinity]),
    Table = ets:new(?MODULE, []),
    true = ets:insert(Table, {key, Name}),
    Action = action(Name, Sink, Table),
    Start = erlang:monotonic_time(nanosecond),
    ok = repeat(Action, ?TIMES),
    Each = (erlang:monotonic_time(nanosecond) - Start) div ?TIMES,
    true = ets:delete(Table),
    {[Sink], [integer_to_list(Each)]}.

-spec action(string(), pid(), ets:tid()) -> fun(() -> term()).
action("call", _, _) -> fun() -> {?MODULE:called(1)} end;
action("native", _, _) -> fun() -> natives:spin(1) end;
action("send", Sink, _) -> fun() -> Sink ! {Sink} end;
action("copy", _, Table) -> fun() -> ets:lookup(Table, key) end;
action("gc", _, _) -> fun erlang:garbage_collect/0;
action("yield", _, _) -> fun erlang:yield/0;
action("syscall", _, _) -> fun os:getpid/0;
action("allocate", _, _) -> fun() -> binary:copy(<<1>>, 1000) end.

-spec repeat(fun(() -> term()), non_neg_integer()) -> ok.
repeat(_, 0) -> ok;
repeat(Action, Left) ->
    _ = Action(),
    repeat(Action, Left - 1).

-spec called(integer()) -> {integer()}.
called(Number) -> {Number}.
