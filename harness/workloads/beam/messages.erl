%% Messages of every kind, for `trace sends'. Each has a sender and a receiver of its own, which exchange nothing else.
%%
%% It prints a line for each, from what the receiver got: a name, the sender, the receiver, the address that was used,
%% how it was sent, its bytes, and the bytes and the number of its off-heap binaries.
-module(messages).
-export([start/1]).

%% Where the VM puts a message: on the receiver's heap if that has room, in a heap fragment, or in the message itself.
-define(QUEUES, [on_heap, fragment, off_heap]).
-define(PAYLOADS, [atom, list, binary, slice, mixed, many]).
-define(LONGEST_HEAP_BINARY, 64).

-type way() :: atom().
-type address() :: pid() | atom() | reference().

-spec start([string()]) -> driver:started().
start(["all"]) -> {[], [exchange(Way, Queue, Payload) || Way <- ways(), Queue <- ?QUEUES, Payload <- ?PAYLOADS]};
start(["few"]) -> {[], [exchange(Way, on_heap, mixed) || Way <- ways()]};
start(["ports"]) ->
    Packets = [{binary, 10}, {binary, 1001}, {list, 20}, {list, 1001}],
    {[], [packet(Queue, Mode, Bytes) || Queue <- ?QUEUES, {Mode, Bytes} <- Packets]};
%% It prints a process that sends nothing, though it tries.
start(["undelivered"]) ->
    Done = ets:new(?MODULE, [public]),
    Process = spawn(fun() -> receive Tail -> _ = undelivered(Tail), ets:insert(Done, {done}) end end),
    Process ! [self()],
    wait_for_row(Done),
    {[], [pid_to_list(Process)]}.

-spec ways() -> [way()].
ways() ->
    %% Otherwise the first sender to need it would ask the code server.
    {module, _} = code:ensure_loaded(seq_trace),
    Newer = [Way || list_to_integer(erlang:system_info(otp_release)) >= 28, Way <- [priority_to_pid, exit_to_alias]],
    [pid, name, alias, with_token, table_gift, send_after, send_after_to_name, start_timer, exit, link, monitor | Newer].

-spec payload(atom()) -> term().
payload(atom) -> hello;
payload(list) -> lists:seq(1, 1000);
payload(binary) -> {upload, binary:copy(<<1>>, 1000001)};
payload(slice) -> binary:part(binary:copy(<<1>>, 1000000), 7, 200001);
payload(mixed) ->
    %% The reference is an off-heap object too, and no binary.
    {Whole, Counters} = {binary:copy(<<1>>, 50000), atomics:new(1, [])},
    [{binary:copy(<<1>>, Size), binary:part(Whole, Size, 100 + Size), Counters} || Size <- lists:seq(50, 89)];
payload(many) ->
    Whole = binary:copy(<<1>>, 202000),
    [Part || <<Part:101/binary>> <= Whole].

-spec exchange(way(), atom(), atom()) -> unicode:chardata().
exchange(Way, Queue, Payload) ->
    Main = self(),
    Sender = spawn(fun() -> receive {go, To} -> send(Way, To, payload(Payload)) end end),
    Receiver = receiver(Queue, fun() ->
        process_flag(trap_exit, true),
        Main ! {ready, address(Way, Sender)},
        receive Message -> Main ! {got, sizes(contents(Way, Message))} end
    end),
    Address = receive {ready, Own} -> Own end,
    Sender ! {go, Address},
    Sizes = receive {got, Facts} -> Facts end,
    %% A name is resolved only when its timer runs out.
    Shown = case Way of send_after_to_name -> Address; _ -> Receiver end,
    line({Way, Queue, Payload}, [Sender, Receiver, Shown, via(Way) | Sizes]).

-spec receiver(atom(), fun(() -> term())) -> pid().
receiver(Queue, Body) ->
    Options = case Queue of
        on_heap -> [{min_heap_size, 100000}];
        fragment -> [];
        off_heap -> [{message_queue_data, off_heap}]
    end,
    case spawn_opt(Body, Options) of Process when is_pid(Process) -> Process end.

%% Not for a monitor's 'DOWN', which would be a message.
-spec wait_for_row(ets:tid()) -> ok.
wait_for_row(Table) ->
    case ets:member(Table, done) of
        true -> ok;
        false -> timer:sleep(1), wait_for_row(Table)
    end.

-spec new_name() -> atom().
new_name() -> list_to_atom("name" ++ integer_to_list(erlang:unique_integer([positive]))).

-spec address(way(), pid()) -> address().
address(Way, _) when Way =:= name; Way =:= send_after_to_name -> Name = new_name(), register(Name, self()), Name;
address(Way, _) when Way =:= alias; Way =:= exit_to_alias -> alias();
address(link, Sender) -> link(Sender), self();
address(monitor, Sender) -> monitor(process, Sender), self();
address(_, _) -> self().

-spec send(way(), address(), term()) -> term().
send(Way, To, Term) when Way =:= pid; Way =:= name; Way =:= alias -> To ! Term;
send(with_token, To, Term) -> _ = seq_trace:set_token(label, 1), To ! Term;
send(table_gift, To, Term) -> ets:give_away(ets:new(new_name(), [named_table]), To, Term);
send(Way, To, Term) when Way =:= send_after; Way =:= send_after_to_name -> erlang:send_after(0, To, Term);
send(start_timer, To, Term) -> erlang:start_timer(0, To, Term, []);
send(exit, To, Term) -> exit(To, Term);
send(Way, _, Term) when Way =:= link; Way =:= monitor -> exit(Term);
%% Through `apply', since dialyzer knows these arguments only from OTP 28.
send(priority_to_pid, To, Term) -> apply(erlang, list_to_atom("send"), [To, Term, [priority]]);
send(exit_to_alias, To, Term) -> apply(erlang, list_to_atom("exit"), [To, Term, []]).

-spec via(way()) -> atom().
via(Way) when Way =:= send_after; Way =:= send_after_to_name; Way =:= start_timer -> timer;
via(Way) when Way =:= exit; Way =:= link; Way =:= monitor -> Way;
via(exit_to_alias) -> exit;
via(_) -> send.

%% What counts as the message. Of a signal that is its reason.
-spec contents(way(), term()) -> term().
contents(_, {'EXIT', _, Reason}) -> Reason;
contents(monitor, {'DOWN', _, process, _, Reason}) -> Reason;
contents(_, Message) -> Message.

-spec sizes(term()) -> [non_neg_integer()].
sizes(Term) ->
    Binaries = off_heap(Term),
    [8 * erts_debug:flat_size(Term), lists:sum(Binaries), length(Binaries)].

-spec off_heap(term()) -> [pos_integer()].
off_heap(Term) when is_binary(Term), byte_size(Term) > ?LONGEST_HEAP_BINARY -> [byte_size(Term)];
off_heap(Term) when is_tuple(Term) -> off_heap(tuple_to_list(Term));
off_heap(Term) when is_list(Term) -> lists:flatmap(fun off_heap/1, Term);
off_heap(_) -> [].

%% A datagram on loopback, which the socket's driver delivers.
-spec packet(atom(), binary | list, pos_integer()) -> unicode:chardata().
packet(Queue, Mode, Bytes) ->
    {Main, Loopback} = {self(), {127, 0, 0, 1}},
    Receiver = receiver(Queue, fun() -> receive Message -> Main ! {got, sizes(Message)} end end),
    {ok, In} = gen_udp:open(0, [Mode, {ip, Loopback}]),
    {ok, Out} = gen_udp:open(0, [{ip, Loopback}]),
    {ok, Port} = inet:port(In),
    true = erlang:port_connect(In, Receiver),
    ok = gen_udp:send(Out, Loopback, Port, binary:copy(<<1>>, Bytes)),
    Sizes = receive {got, Facts} -> Facts end,
    ok = gen_udp:close(Out),
    line({Mode, Queue, Bytes}, [none, Receiver, Receiver, port | Sizes]).

%% The word after the reference is an atom, where an alias would have its process.
-spec undelivered([pid()]) -> term().
undelivered(Tail) ->
    Reference = make_ref(),
    Neighbour = [secret | Tail],
    Reference ! hello,
    Reference ! Neighbour,
    _ = ets:insert(ets:new(?MODULE, []), {Neighbour, Tail}),
    try erlang:send_after(-length(Neighbour), hd(Tail), Neighbour) catch error:badarg -> ok end.

-spec line(tuple(), [term()]) -> unicode:chardata().
line(Name, Facts) -> lists:join(" ", [io_lib:format("~w", [Fact]) || Fact <- [Name | Facts]]).
