%% The worst case of each probe: every scheduler does nothing but the thing that is traced.
%%
%% `storm start KIND' replaces the workers, which outlive the command. `storm count' prints how much they have done.
-module(storm).
-export([start/1, work/2, called/1, cold/0, echo/0]).

-define(BATCH, 20).

-spec start([string()]) -> driver:started().
start(["start", Kind]) ->
    _ = start(["stop"]),
    Counter = counters:new(1, [write_concurrency]),
    Count = erlang:system_info(schedulers_online) * case Kind of "read" -> 4; _ -> 1 end,
    Workers = [spawn(fun() -> work(action(Kind), Counter) end) || _ <- lists:seq(1, Count)],
    persistent_term:put(?MODULE, {Counter, Workers}),
    {[], []};
start(["stop"]) ->
    {_, Workers} = persistent_term:get(?MODULE, {none, []}),
    _ = [exit(Worker, kill) || Worker <- Workers],
    {[], []};
start(["count"]) ->
    {Counter, _} = persistent_term:get(?MODULE),
    {[], [integer_to_list(counters:get(Counter, 1))]}.

-spec action(string()) -> fun(() -> term()).
action("call") -> fun() -> {?MODULE:called(1)} end;
action("native") -> fun() -> natives:spin(1) end;
action("send") ->
    Echo = spawn_link(?MODULE, echo, []),
    fun() -> _ = [Echo ! {Index} || Index <- [1, 2, 3, 4, 5, 6, 7, 8]], Echo ! self(), receive done -> ok end end;
action("copy") ->
    Table = ets:new(?MODULE, []),
    true = ets:insert(Table, {key, value}),
    fun() -> ets:lookup(Table, key) end;
action("gc") -> fun erlang:garbage_collect/0;
action("yield") -> fun erlang:yield/0;
action("syscall") -> fun os:getpid/0;
action("allocate") -> fun() -> binary:copy(<<1:800>>) end;
%% Each read moves the process to a dirty scheduler and back.
action("read") ->
    {ok, File} = file:open("/dev/zero", [read, raw, binary]),
    fun() -> file:read(File, 1) end.

-spec work(fun(() -> term()), counters:counters_ref()) -> no_return().
work(Action, Counter) ->
    ok = repeat(Action, ?BATCH),
    ok = counters:add(Counter, 1, ?BATCH),
    work(Action, Counter).

-spec repeat(fun(() -> term()), non_neg_integer()) -> ok.
repeat(_, 0) -> ok;
repeat(Action, Left) ->
    _ = Action(),
    repeat(Action, Left - 1).

-spec called(integer()) -> {integer()}.
called(Number) -> {Number}.

%% Nothing calls it.
-spec cold() -> ok.
cold() -> ok.

-spec echo() -> no_return().
echo() ->
    _ = receive
            {_} -> ok;
            Sender -> Sender ! done
        end,
    echo().
