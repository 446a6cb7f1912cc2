%% Threads that block for known times. It needs the NIFs of `natives'.
-module(blocking).
-export([start/1, run/0, short/0, long/0, stuck/1]).

-spec start([string()]) -> driver:started().
start([]) ->
    Stuck = spawn(?MODULE, stuck, [3600000]),
    timer:sleep(20),
    {[spawn(?MODULE, run, []), Stuck], []}.

-spec run() -> no_return().
run() ->
    _ = {?MODULE:short(), ?MODULE:long()},
    run().

-spec short() -> {pos_integer()}.
short() -> {natives:sleep(10)}.

-spec long() -> {pos_integer()}.
long() -> {natives:io_sleep(30)}.

%% It is blocked from before any recording until after it.
-spec stuck(pos_integer()) -> {pos_integer()}.
stuck(Time) -> {natives:io_sleep(Time)}.
