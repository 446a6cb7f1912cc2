%% Runs one workload at a time, as told on standard input.
%%
%% A command is a line such as `deep narrow 900'. It ends the last workload and calls
%% `deep:start(["narrow", "900"])', which returns the processes that it started and lines to print.
%% The answer ends with the line `ready'.
-module(driver).
-export([main/0]).
-export_type([started/0]).

-type started() :: {[pid()], [unicode:chardata()]}.

-spec main() -> no_return().
main() ->
    ok = io:setopts([{encoding, unicode}]),
    answer([os:getpid()]),
    serve([]).

-spec serve([pid()]) -> no_return().
serve(Running) ->
    case io:get_line("") of
        Line when is_list(Line) ->
            lists:foreach(fun stop/1, Running),
            {Started, Lines} = start(string:lexemes(Line, " \n")),
            answer(Lines),
            serve(Started);
        _ ->
            halt()
    end.

-spec start([string()]) -> started().
start([]) -> {[], []};
start([Module | Arguments]) -> (list_to_atom(Module)):start(Arguments).

-spec stop(pid()) -> ok.
stop(Process) ->
    Monitor = monitor(process, Process),
    exit(Process, kill),
    receive {'DOWN', Monitor, _, _, _} -> ok end.

-spec answer([unicode:chardata()]) -> ok.
answer(Lines) ->
    io:put_chars([[Line, $\n] || Line <- Lines ++ ["ready"]]).
