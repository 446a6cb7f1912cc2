%% Next to no work for any process: a message now and then, or a port that reads as fast as it can.
-module(sparse).
-export([start/1, tick/0, drain/1]).

-spec start([string()]) -> driver:started().
start(["messages"]) ->
    {[spawn(?MODULE, tick, [])], []};
start(["port"]) ->
    {[spawn(fun() -> drain(open_port({spawn, "cat /dev/zero 2>&-"}, [binary, in])) end)], []}.

-spec tick() -> no_return().
tick() ->
    _ = erlang:send_after(2, self(), tick),
    receive tick -> tick() end.

-spec drain(port()) -> no_return().
drain(Port) ->
    receive {Port, {data, _}} -> drain(Port) end.
