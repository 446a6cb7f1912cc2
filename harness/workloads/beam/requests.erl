%% Requests of about a millisecond, whose labels are built at run time, among processes that hold a secret.
%%
%% Each kind of request runs under a function of its own, so a sample's stack tells which label is right.
%% It prints each function's name and the text of its label.
-module(requests).
-export([start/1, loop/1, serve/1, keep/0, collect/1, moved/0]).
-export([tuple/0, string/0, binary/0, large/0, part/0, nested/0]).

-define(KINDS, [tuple, string, binary, large, part, nested]).

-spec start([string()]) -> driver:started().
start(["collected"]) ->
    Text = lists:append(lists:duplicate(3, ",<<\"/a/long/path/a/long/path/a/long/path/a/long/path\">>")),
    {[spawn(?MODULE, collect, [Which]) || Which <- [label, secret]], ["moved {req" ++ Text ++ "}"]};
start([How]) ->
    Long = lists:append(lists:duplicate(10, "/a/long/path")),
    Lines = ["tuple {req,<<\"/index\">>,7}", "string /index.html", "binary /about", "large " ++ Long,
             "part " ++ lists:sublist(Long, 4, 90), "nested {user,[{id,\"alice\"},2.5]}"],
    {[spawn(?MODULE, loop, [list_to_atom(How)])], Lines}.

%% With `spawned' each request is a new process. With `reused' one process changes its label for each.
-spec loop(spawned | reused) -> no_return().
loop(How) ->
    Serve = case How of
                spawned -> fun(Kind) -> await(serve, [Kind]) end;
                reused -> fun ?MODULE:serve/1
            end,
    _ = [{Serve(Kind), await(keep, [])} || Kind <- ?KINDS],
    loop(How).

%% Two processes that do nothing but collect, so that samples find a term of the label half moved. The place that it
%% is moved to has just held the other process's secret, laid out in the same way.
-spec collect(label | secret) -> no_return().
collect(Which) ->
    {Key, Part} = case Which of
                      label -> {'$process_label', <<"/a/long/path">>};
                      secret -> {key, <<"secretsecret">>}
                  end,
    _ = put(Key, {req, binary:copy(Part, 4), binary:copy(Part, 4), binary:copy(Part, 4)}),
    case Which of
        label -> ?MODULE:moved();
        secret -> collect_secret()
    end.

-spec moved() -> no_return().
moved() ->
    true = garbage_collect(),
    true = erlang:yield(),
    moved().

-spec collect_secret() -> no_return().
collect_secret() ->
    true = garbage_collect(),
    true = erlang:yield(),
    collect_secret().

-spec await(atom(), [atom()]) -> ok.
await(Function, Arguments) ->
    {_, Monitor} = spawn_monitor(?MODULE, Function, Arguments),
    receive {'DOWN', Monitor, _, _, _} -> ok end.

%% This is what `proc_lib:set_label/1' does, and Elixir's `Process.set_label/1' on any release.
-spec serve(atom()) -> {{ok}}.
serve(Kind) ->
    _ = put('$process_label', label(Kind)),
    {?MODULE:Kind()}.

-spec label(atom()) -> term().
label(tuple) -> {req, binary:copy(<<"/index">>), 7};
label(string) -> binary_to_list(binary:copy(<<"/index.html">>));
label(binary) -> binary:copy(<<"/about">>);
label(large) -> binary:copy(<<"/a/long/path">>, 10);
label(part) -> binary:part(label(large), 3, 90);
label(nested) -> {user, [{id, binary_to_list(binary:copy(<<"alice">>))}, byte_size(label(binary)) / 2.4]}.

%% It has no label, and takes the memory that a request has just given back.
-spec keep() -> ok.
keep() ->
    Secret = binary:copy(<<"secret">>, 2),
    _ = put(padding, erlang:make_tuple(erlang:phash2(erlang:unique_integer(), 9), 0)),
    _ = put(key, [{binary_to_list(Secret), binary:copy(Secret), binary:copy(Secret, 10)} || _ <- [1, 2, 3]]),
    work(30).

-spec tuple() -> {ok}.
tuple() -> {work(150)}.

-spec string() -> {ok}.
string() -> {work(150)}.

-spec binary() -> {ok}.
binary() -> {work(150)}.

-spec large() -> {ok}.
large() -> {work(150)}.

-spec part() -> {ok}.
part() -> {work(150)}.

-spec nested() -> {ok}.
nested() -> {work(150)}.

%% Its garbage has the label moved by collections.
-spec work(non_neg_integer()) -> ok.
work(0) -> ok;
work(Left) ->
    ok = crowd:work(100 * length(lists:seq(1, 20))),
    work(Left - 1).
