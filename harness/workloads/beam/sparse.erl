%% Next to no work for any process: a message now and then, or a port that reads as fast as it can.
-module(sparse).
-export([start/1, tick/0, drain/1]).

%% The VM takes the option `scheduler`, which the type of spawn_opt/4 leaves out.
-dialyzer({nowarn_function, start/1}).
-spec start([string()]) -> driver:started().
start(["messages"]) ->
    %% Whichever scheduler holds the poll set sleeps in it without spinning, so two of them are woken.
    {[spawn_opt(?MODULE, tick, [], [{scheduler, Id}]) || Id <- [1, 2]], []};
start(["port"]) ->
    {[spawn(fun() -> drain(open_port({spawn, "cat /dev/zero 2>&-"}, [binary, in])) end)], []}.

-spec tick() -> no_return().
tick() ->
    _ = erlang:send_after(2, self(), tick),
    receive tick -> tick() end.

-spec drain(port()) -> no_return().
drain(Port) ->
    receive {Port, {data, _}} -> drain(Port) end.
