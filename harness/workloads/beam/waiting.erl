%% Processes that stand still, each in its own way, and what process_info says of them.
-module(waiting).
-export([start/1, outer/2, inner/1, init/1, handle_call/3, handle_cast/2]).

-spec start([string()]) -> driver:started().
start([]) ->
    _ = erlang:system_flag(backtrace_depth, 64),
    {ok, Server} = gen_server:start({local, server}, ?MODULE, [], []),
    [Large, Flooded, Linked, Suspended] = Own = [spawn(?MODULE, outer, [Size, 3]) || Size <- [200000, 0, 10, 20]],
    true = register(large, Large),
    Watchers = [spawn(fun() -> link(Linked), _ = monitor(process, Linked), ?MODULE:outer(0, 0) end) || _ <- [1, 2, 3]],
    %% Its first messages say nothing about the size of its last.
    _ = [Flooded ! {message, lists:seq(1, max(0, N - 12000))} || N <- lists:seq(1, 12300)],
    lists:foreach(fun await_rest/1, Own ++ Watchers),
    true = erlang:suspend_process(Suspended),
    All = [Server, whereis(code_server) | Own ++ Watchers],
    %% Loading code would wake the code server, and so would the first question to each of these.
    _ = lists:map(fun describe/1, All),
    lists:foreach(fun await_rest/1, All),
    {[Server | Own ++ Watchers], lists:map(fun describe/1, All)}.

-spec await_rest(pid()) -> ok.
await_rest(Process) ->
    timer:sleep(5),
    case process_info(Process, status) of
        {status, Status} when Status =:= waiting; Status =:= suspended -> ok;
        _ -> await_rest(Process)
    end.

%% Fields with tabs between them. The stack is from its root.
-spec describe(pid()) -> unicode:chardata().
describe(Process) ->
    [Name, {_, State}, {_, Queued}, {_, Stack}, {_, Memory}] =
        process_info(Process, [registered_name, status, message_queue_len, current_stacktrace, memory]),
    Call = case proc_lib:initial_call(Process) of
               false -> element(2, process_info(Process, initial_call));
               _ -> proc_lib:translate_initial_call(Process)
           end,
    Function = fun({Module, Fun, Arity}) -> io_lib:format("~tp:~tp/~b", [Module, Fun, Arity]) end,
    lists:join($\t, [pid_to_list(Process), [atom_to_list(Atom) || {_, Atom} <- [Name], is_atom(Atom)], Function(Call),
                     atom_to_list(State), integer_to_list(Queued), integer_to_list(Memory)
                     | [Function({Module, Fun, Arity}) || {Module, Fun, Arity, _} <- lists:reverse(Stack)]]).

-spec outer(non_neg_integer(), non_neg_integer()) -> {term()}.
outer(Size, Entries) ->
    _ = [put(Key, Key) || Key <- lists:seq(1, Entries)],
    {?MODULE:inner(lists:seq(1, Size))}.

-spec inner([integer()]) -> [integer()].
inner(Held) ->
    receive never -> Held end.

-spec init([]) -> {ok, none}.
init([]) -> {ok, none}.

-spec handle_call(term(), term(), none) -> {reply, ok, none}.
handle_call(_, _, none) -> {reply, ok, none}.

-spec handle_cast(term(), none) -> {noreply, none}.
handle_cast(_, none) -> {noreply, none}.
