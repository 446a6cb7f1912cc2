%% A selective `receive' that passes over a long queue each time, or one that always takes the first message.
-module(scans).
-export([start/1, take/0]).

-spec start([string()]) -> driver:started().
start([Count]) ->
    Backlog = lists:seq(1, list_to_integer(Count)),
    {[spawn(fun() -> _ = [self() ! {other, Index} || Index <- Backlog], ?MODULE:take() end)], []}.

-spec take() -> no_return().
take() ->
    self() ! {mine, first},
    receive
        {mine, first} -> take();
        {mine, Other, _} when is_integer(Other) -> take()
    end.
