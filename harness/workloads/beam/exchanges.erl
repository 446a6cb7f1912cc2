%% Does I/O and takes signals, each with a result that it checks. It goes on until `results', which prints a line for each
%% kind of exchange: its name, how many there were, and how many went wrong.
-module(exchanges).
-export([start/1, repeat/4]).
-export([init/1, handle_event/2, handle_call/2]).

-define(KINDS, [socket, pipe, file, signal]).
-define(TIMEOUT, 10000).

-spec start([string()]) -> driver:started().
start(["checked", Folder]) ->
    _ = [register(name(Kind), spawn(fun() -> repeat(open(Kind, Folder), Kind, 0, 0) end)) || Kind <- ?KINDS],
    {[], []};
start(["results"]) ->
    Result = fun(Kind) ->
        name(Kind) ! {results, self()},
        receive {Kind, Count, Wrong} -> io_lib:format("~s ~b ~b", [Kind, Count, Wrong]) end
    end,
    {[], lists:map(Result, ?KINDS)}.

-spec name(atom()) -> atom().
name(Kind) -> list_to_atom("exchanges_" ++ atom_to_list(Kind)).

-spec repeat(fun((binary()) -> boolean()), atom(), integer(), integer()) -> term().
repeat(Exchange, Kind, Count, Wrong) ->
    Data = binary:copy(<<Count:32>>, 1 + Count * 7919 rem 20000),
    Now = Wrong + length([wrong || not Exchange(Data)]),
    receive {results, To} -> To ! {Kind, Count + 1, Now} after 0 -> repeat(Exchange, Kind, Count + 1, Now) end.

%% The fun sends its data somewhere, and says whether the same came back.
-spec open(atom(), string()) -> fun((binary()) -> boolean()).
open(socket, _) ->
    Options = [binary, {packet, 4}, {active, false}, {nodelay, true}, {ip, {127, 0, 0, 1}}],
    {ok, Listener} = gen_tcp:listen(0, Options),
    {ok, Port} = inet:port(Listener),
    {ok, Near} = gen_tcp:connect({127, 0, 0, 1}, Port, Options),
    {ok, Far} = gen_tcp:accept(Listener),
    fun(Data) -> {gen_tcp:send(Near, Data), gen_tcp:recv(Far, 0, ?TIMEOUT)} =:= {ok, {ok, Data}} end;
open(pipe, _) ->
    Port = open_port({spawn, "cat"}, [binary, {packet, 4}]),
    fun(Data) -> port_command(Port, Data) andalso receive {Port, Back} -> Back =:= {data, Data} after ?TIMEOUT -> false end end;
open(file, Folder) ->
    Path = filename:join(Folder, "exchanged"),
    fun(Data) -> {file:write_file(Path, Data, [raw]), file:read_file(Path)} =:= {ok, {ok, Data}} end;
open(signal, _) ->
    ok = gen_event:add_handler(erl_signal_server, ?MODULE, self()),
    _ = [ok = os:set_signal(Signal, handle) || Signal <- [sighup, sigusr2]],
    Shell = open_port({spawn, "sh"}, []),
    fun(Data) ->
        {Name, Signal} = element(1 + erlang:phash2(Data, 2), {{"HUP", sighup}, {"USR2", sigusr2}}),
        true = port_command(Shell, ["kill -", Name, " ", os:getpid(), $\n]),
        receive {signal, Taken} -> Taken =:= Signal after ?TIMEOUT -> false end
    end.

%% A `gen_event' handler that passes each signal on.
-spec init(pid()) -> {ok, pid()}.
init(To) -> {ok, To}.

-spec handle_event(atom(), pid()) -> {ok, pid()}.
handle_event(Signal, To) ->
    To ! {signal, Signal},
    {ok, To}.

-spec handle_call(term(), pid()) -> {ok, ok, pid()}.
handle_call(_, To) -> {ok, ok, To}.
