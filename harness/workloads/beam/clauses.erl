%% Spends its time in guards, between clauses that never match.
%%
%% The VM's line table has no entry for a guard, so the entry before one is that of a clause that never runs.
-module(clauses).
-export([start/1, run/3, choose/3, never/0]).

-spec start([string()]) -> driver:started().
start([]) ->
    Steps = lists:append(lists:duplicate(20, [equal, ordered, equal | lists:duplicate(6, sum)])),
    {[spawn(?MODULE, run, [Steps, lists:seq(1, 40), lists:seq(1, 40)])], []}.

-spec run([atom()], [integer()], [integer()]) -> no_return().
run(Steps, Left, Right) ->
    ok = ?MODULE:choose(Steps, Left, Right),
    run(Steps, Left, Right).

-spec never() -> ok.
never() -> ok.

%% The check knows these lines by their numbers: the head is 1002, and `length' is called on 1014.
-file("clauses.erl", 1000).
-spec choose([atom()], [integer()], [integer()]) -> ok.
choose([a_unused | Steps], Left, Right) ->
    ok = ?MODULE:never(),
    choose(Steps, Left, Right);
choose([equal | Steps], Left, Right) when Left =:= Right ->
    choose(Steps, Left, Right);
choose([f_unused | Steps], Left, Right) ->
    ok = ?MODULE:never(),
    choose(Steps, Left, Right);
choose([ordered | Steps], Left, Right) when Left >= Right ->
    choose(Steps, Left, Right);
choose([sum | Steps], Left, Right) ->
    %% An operation that can fail has an entry of its own.
    _ = length(Left),
    choose(Steps, Left, Right);
choose([z_unused | Steps], Left, Right) ->
    ok = ?MODULE:never(),
    choose(Steps, Left, Right);
choose([], _, _) ->
    ok.
