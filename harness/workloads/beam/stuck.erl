%% Processes that stay in calls of many kinds, three deadlocks, and processes that only watch each other.
%%
%% For each process it prints the pid, and then that of its callee or `none'. A line that starts with `ring' has the
%% members of one deadlock.
-module(stuck).
-behaviour(gen_server).
-export([start/1, init/1, handle_call/3, handle_cast/2, handle_info/2, callback_mode/0, asked/3]).

-type edge() :: {pid(), pid() | port() | none}.

-spec start([string()]) -> driver:started().
%% This many more processes call one server.
start(["crowd", Count]) ->
    Server = server(),
    true = register(popular, Server),
    {[Server | [spawn(gen_server, call, [Server, hang, infinity]) || _ <- lists:seq(1, list_to_integer(Count))]], []};
%% The callee has no name, and a label with a user's data.
start(["labelled"]) ->
    Callee = spawn(fun() -> put('$process_label', {session, binary:copy(<<"secret">>)}), timer:sleep(infinity) end),
    {[Callee, spawn(gen_server, call, [Callee, hang, infinity])], []};
%% Processes that only `global' names. Each line has a pid and its name.
start(["global", Count]) ->
    Long = binary:copy(<<"0123456789">>, 10),
    Keys = [pricing, {cart, <<"ab">>}, "text", Long, binary:part(Long, 3, 80) | lists:seq(1, list_to_integer(Count))],
    Named = [{spawn(timer, sleep, [infinity]), Key} || Key <- Keys],
    _ = [yes = global:register_name(Key, Process) || {Process, Key} <- Named],
    Lines = [io_lib:format("~p ~0p", [Process, {global, Key}]) || {Process, Key} <- Named],
    {[Process || {Process, _} <- Named], Lines};
%% The callee is on another node, and is named in each of the ways that there are.
start(["remote", Name]) ->
    Node = list_to_atom(Name),
    Server = erpc:call(Node, fun() -> Own = server(), true = register(far, Own), Own end),
    Calls = [{by_pid, gen_server, call, [Server, hang, infinity]},
             {by_name, gen_server, call, [{far, Node}, hang, 1000000]},
             {by_erpc, erpc, call, [Node, timer, sleep, [infinity]]}],
    Callers = [spawn(fun() -> true = register(Caller, self()), apply(M, F, A) end) || {Caller, M, F, A} <- Calls],
    timer:sleep(200),
    {Callers, [pid_to_list(Server)]};
start([]) ->
    Rings = [ring(Size) || Size <- [2, 3, 50]],
    Edges = lists:append([lists:zip(Ring, tl(Ring) ++ [hd(Ring)]) || Ring <- Rings]) ++ calls() ++ decoys(),
    ok = settle([Process || {Process, _} <- Edges]),
    Lines = [io_lib:format("~p ~p", [Process, Callee]) || {Process, Callee} <- Edges],
    {[Process || {Process, _} <- Edges], Lines ++ [["ring" | [[$\s, pid_to_list(P)] || P <- Ring]] || Ring <- Rings]}.

%% Returns once all have been found waiting twice in a row.
-spec settle([pid()]) -> ok.
settle(Processes) ->
    IsWaiting = fun(Process) -> process_info(Process, status) =:= {status, waiting} end,
    AreWaiting = fun() -> timer:sleep(20), lists:all(IsWaiting, Processes) end,
    case AreWaiting() andalso AreWaiting() of
        true -> ok;
        false -> settle(Processes)
    end.

%% Each is held in its callback until all are, and then calls the next.
-spec ring(pos_integer()) -> [pid()].
ring(Size) ->
    Ring = [server() || _ <- lists:seq(1, Size)],
    _ = [begin Server ! {call, Next, self()}, receive {Server, held} -> ok end end
         || {Server, Next} <- lists:zip(Ring, tl(Ring) ++ [hd(Ring)])],
    _ = [Server ! go || Server <- Ring],
    Ring.

-spec calls() -> [edge()].
calls() ->
    Starter = self(),
    Server = server(),
    {ok, Machine} = gen_statem:start(?MODULE, machine, []),
    Deaf = spawn(timer, sleep, [infinity]),
    Owner = spawn(fun() ->
                          {ok, Port} = gen_udp:open(0, [{ip, loopback}]),
                          Monitor = monitor(port, Port),
                          Starter ! {self(), Port},
                          receive {'DOWN', Monitor, _, _, _} -> ok; {udp, Port, _, _, _} -> ok end
                  end),
    [{Server, none}, {Machine, none}, {Deaf, none},
     {spawn(fun() ->
                    _ = [monitor(process, Decoy) || Decoy <- [Deaf, Machine, Starter]],
                    gen_server:call(Server, hang, 1000000)
            end), Server},
     {spawn(fun() -> gen_server:receive_response(gen_server:send_request(Server, hang), infinity) end), Server},
     {spawn(gen_statem, call, [Machine, hang]), Machine},
     {spawn(io, put_chars, [Deaf, "text"]), Deaf},
     {spawn(fun() -> own_protocol(Deaf, Server) end), Deaf},
     receive {Owner, Socket} -> {Owner, Socket} end].

%% It has two references in its frame, and has sent only one.
-spec own_protocol(pid(), pid()) -> ok.
own_protocol(Callee, Watched) ->
    Watch = monitor(process, Watched),
    Monitor = monitor(process, Callee),
    Callee ! {request, self(), Monitor},
    receive {Monitor, _} -> ok; {'DOWN', Monitor, _, _, _} -> ok; {'DOWN', Watch, _, _, _} -> ok end.

-spec decoys() -> [edge()].
decoys() ->
    Watch = fun() ->
                    Monitor = receive Other -> monitor(process, Other) end,
                    receive {'DOWN', Monitor, _, _, _} -> ok end
            end,
    Watchers = [spawn(Watch), spawn(Watch)],
    Servers = [server(), server()],
    _ = [One ! Other || {One, Other} <- lists:zip(Watchers, lists:reverse(Watchers))],
    _ = [One ! {watch, Other} || {One, Other} <- lists:zip(Servers, lists:reverse(Servers))],
    TimedOut = spawn(fun() ->
                             try gen_server:call(hd(Servers), hang, 0) catch exit:_ -> receive never -> ok end end
                     end),
    Manager = spawn(fun() -> {_, Monitor} = spawn_monitor(timer, sleep, [infinity]), manage(Monitor) end),
    [{Process, none} || Process <- [TimedOut, Manager | Watchers ++ Servers]].

%% It watches its child, and waits for work from anyone.
-spec manage(reference()) -> ok.
manage(Monitor) ->
    receive
        {'DOWN', Monitor, _, _, _} -> ok;
        work -> manage(Monitor)
    end.

-spec server() -> pid().
server() ->
    {ok, Server} = gen_server:start(?MODULE, server, []),
    Server.

-spec init(server | machine) -> {ok, term()} | {ok, asked, none}.
init(server) -> {ok, none};
init(machine) -> {ok, asked, none}.

-spec handle_call(term(), {pid(), term()}, term()) -> {noreply, term()}.
handle_call(_, _, State) -> {noreply, State}.

-spec handle_cast(term(), term()) -> {noreply, term()}.
handle_cast(_, State) -> {noreply, State}.

%% A server that watches has the monitor's reference as its whole state, which puts that in the frame of its loop.
-spec handle_info(term(), term()) -> {noreply, term()}.
handle_info({watch, Other}, _) -> {noreply, monitor(process, Other)};
handle_info({call, Next, Starter}, _) ->
    Starter ! {self(), held},
    receive go -> {noreply, gen_server:call(Next, hang, infinity)} end;
handle_info(_, State) -> {noreply, State}.

-spec callback_mode() -> state_functions.
callback_mode() -> state_functions.

-spec asked(term(), term(), none) -> keep_state_and_data.
asked(_, _, none) -> keep_state_and_data.
