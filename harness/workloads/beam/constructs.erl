%% Each kind of code that the JIT emits differently: handlers, jump tables, funs, receives, and the
%% fragments and C functions behind maps, binaries, big numbers and guard BIFs.
-module(constructs).
-export([start/1, run/1, catches/1, raises/1, selects/1, closures/1, applies/1, receives/1,
         maps/1, binaries/1, numbers/1, guards/1, leaf/1, opaque/1]).

-spec start([string()]) -> driver:started().
start([]) -> {[spawn(?MODULE, run, [1])], []}.

-spec run(integer()) -> no_return().
run(N) ->
    Sum = catches(N) + selects(N) + closures(N) + applies(N) + receives(N)
        + maps(N) + binaries(N) + numbers(N) + guards(N),
    run((N + 1 + Sum band 16) band 1023).

-spec catches(integer()) -> integer().
catches(N) ->
    try raises(N) of
        Result -> leaf(Result) + N
    catch
        throw:Thrown -> leaf(Thrown) + leaf(N);
        error:{badmatch, _} -> leaf(N) + 2
    end.

-spec raises(integer()) -> integer().
raises(N) when N band 15 =:= 0 -> throw(N);
raises(N) -> {true, Result} = {leaf(N) band 63 > 0, N}, Result.

-spec selects(integer()) -> integer().
selects(N) ->
    Chosen = case leaf(N) band 15 of
                 0 -> leaf(3); 1 -> 5; 2 -> leaf(N) + N; 3 -> 7; 4 -> 11; 5 -> leaf(13);
                 6 -> 17; 7 -> 19; 8 -> N + 23; 9 -> 29; 10 -> leaf(31); 11 -> 37; _ -> 41
             end,
    Chosen + N.

-spec closures(integer()) -> integer().
closures(N) ->
    Other = leaf(N),
    {Fun} = ?MODULE:opaque({fun(X) -> leaf(X) + N + Other end}),
    Fun(1) + Fun(2).

%% The compiler cannot see through an external call.
-spec opaque(T) -> T.
opaque(Term) -> Term.

-spec applies(integer()) -> integer().
applies(N) -> (?MODULE:opaque(?MODULE)):leaf(N) + 1.

-spec receives(integer()) -> integer().
receives(N) ->
    self() ! skipped,
    self() ! {wanted, N},
    receive {wanted, Got} -> ok end,
    receive skipped -> leaf(Got) + 1 after 0 -> N end.

-spec maps(integer()) -> integer().
maps(N) ->
    Map = ?MODULE:opaque(#{N => a, {N} => b}),
    #{{N} := _} = Updated = Map#{N + 1 => c},
    leaf(map_size(Updated#{N := d})) + N.

-spec binaries(integer()) -> integer().
binaries(N) ->
    Size = leaf(N) band 15,
    <<Head:Size, _:3, Rest/bits>> = ?MODULE:opaque(<<N:Size, N:19, N/utf8, N:64/float>>),
    leaf(Head + bit_size(Rest)) + N.

-spec numbers(integer()) -> integer().
numbers(N) ->
    Big = (leaf(N) + 1) bsl 70,
    leaf((Big * Big + N) div (Big - 1) band 255) + trunc(N / 3).

-spec guards(integer()) -> integer().
guards(N) ->
    {List, Binary} = ?MODULE:opaque({[N, N, N], <<"some bytes">>}),
    Equal = if List =:= [leaf, N] -> 1; List < [N, N, 500] -> 2; true -> 3 end,
    leaf(length(List) + Equal + byte_size(binary_part(Binary, 1, N band 7))) + N.

-spec leaf(integer()) -> integer().
leaf(N) -> N + 1.
