%% OTP's own compiler, at work on a large module: deep, varied stacks, with over half the time in C.
-module(compiling).
-export([start/1, run/1, check/3, forms/1]).

-define(FUNCTIONS, 150).

-spec start([string()]) -> driver:started().
start([]) ->
    %% This loads the compiler.
    {ok, large, _} = compile:forms(forms(1), []),
    {[spawn(?MODULE, run, [forms(?FUNCTIONS)])], []};
%% These two print the microseconds of one compilation.
start(["once"]) ->
    Forms = forms(?FUNCTIONS),
    {[], [integer_to_list(element(1, timer:tc(fun() -> compile:forms(Forms, []) end)))]};
start(["tprof"]) ->
    Options = #{type => call_time, report => return},
    {Started, _} = apply(list_to_atom("tprof"), profile, [?MODULE, start, [["once"]], Options]),
    Started;
%% It goes on until `results', which prints how many compilations there were, and how many differed from the first.
start(["checked"]) ->
    Forms = forms(?FUNCTIONS div 10),
    {ok, large, First} = compile:forms(Forms, [deterministic]),
    true = register(?MODULE, spawn(?MODULE, check, [Forms, First, []])),
    {[], []};
start(["results"]) ->
    ?MODULE ! {results, self()},
    Results = receive {?MODULE, All} -> All end,
    {[], [integer_to_list(length(Results)), integer_to_list(length([x || false <- Results]))]}.

-spec check([erl_parse:abstract_form()], binary(), [boolean()]) -> term().
check(Forms, First, Results) ->
    Now = [compile:forms(Forms, [deterministic]) =:= {ok, large, First} | Results],
    receive {results, To} -> To ! {?MODULE, Now} after 0 -> check(Forms, First, Now) end.

-spec run([erl_parse:abstract_form()]) -> no_return().
run(Forms) ->
    {ok, large, _} = compile:forms(Forms, [no_spawn_compiler_process]),
    run(Forms).

-spec forms(pos_integer()) -> [erl_parse:abstract_form()].
forms(Count) ->
    Head = ["-module(large).", "-export([f1/2]).", "-record(state, {name, count = 0, items = [], table = #{}})."],
    [parse(Text) || Text <- Head ++ [function(N, N rem Count + 1) || N <- lists:seq(1, Count)]].

-spec function(pos_integer(), pos_integer()) -> string().
function(N, Next) ->
    Template =
        "fN({add, Key, <<Size:16, Body:Size/binary, Rest/bits>>}, #state{table = Table} = State) when Size > N ->"
        "    fM({more, Rest}, State#state{table = Table#{Key => <<Body/binary, N:32/little>>}});"
        "fN({more, [_ | _] = List}, #state{count = Count, items = Items} = State) ->"
        "    Kept = [{X, Y * N} || {X, Y} <- List, is_atom(X), Y rem 2 =:= 0],"
        "    try lists:foldl(fun({_, V}, Sum) -> V + Sum + Count end, 0, Kept) of"
        "        Total when Total > N -> fM(Total, State#state{items = Kept ++ Items});"
        "        Total -> {ok, Total}"
        "    catch error:Reason:Trace -> {error, Reason, Trace} end;"
        "fN(Other, #state{name = Name} = State) ->"
        "    receive {Name, #{id := N, value := Value}} -> fM({Other, Value}, State); stop -> ok"
        "    after N -> case Other of 1 -> a; 2 -> b; 3 -> c; \"text\" -> d; _ -> {timeout, Name} end end.",
    Fill = fun(Text, Word, Value) -> re:replace(Text, Word, Value, [global, {return, list}]) end,
    Fill(Fill(Fill(Template, "fM", [$f | integer_to_list(Next)]), "fN", [$f | integer_to_list(N)]), "\\bN\\b", integer_to_list(N)).

-spec parse(string()) -> erl_parse:abstract_form().
parse(Text) ->
    {ok, Tokens, _} = erl_scan:string(Text),
    {ok, Form} = erl_parse:parse_form(Tokens),
    Form.
