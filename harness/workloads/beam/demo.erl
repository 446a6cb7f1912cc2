%% A small shop, for `cargo xtask demo': some time in Erlang, some in BIFs and ETS, some collecting.
-module(demo).
-export([start/1, serve/2]).

-type order() :: #{id := integer(), items := [{binary(), pos_integer()}]}.

-spec start([string()]) -> driver:started().
start([]) ->
    Prices = ets:new(prices, [public]),
    ets:insert(Prices, [{product(N), N rem 97 + 1} || N <- lists:seq(0, 999)]),
    {[spawn(?MODULE, serve, [Prices, 0])], []}.

-spec serve(ets:tid(), integer()) -> no_return().
serve(Prices, Id) ->
    _ = handle_request(Prices, term_to_binary(#{id => Id, items => [{product(Id * N), N} || N <- lists:seq(1, 40)]})),
    serve(Prices, (Id + 1) rem 100000).

-spec handle_request(ets:tid(), binary()) -> {binary(), [integer()]}.
handle_request(Prices, Request) ->
    Order = binary_to_term(Request),
    {erlang:md5(receipt(Order, total(Prices, Order))), recommend(Order)}.

-spec total(ets:tid(), order()) -> integer().
total(Prices, #{items := Items}) ->
    lists:sum([ets:lookup_element(Prices, Product, 2) * Count || {Product, Count} <- Items]) * 120 div 100.

-spec receipt(order(), integer()) -> binary().
receipt(#{id := Id, items := Items}, Total) ->
    Lines = [io_lib:format("~-16s ~3b~n", [Product, Count]) || {Product, Count} <- lists:sublist(Items, 12)],
    iolist_to_binary([integer_to_binary(Id), Lines, integer_to_binary(Total)]).

-spec recommend(order()) -> [integer()].
recommend(#{items := Items}) ->
    Scores = lists:sort([erlang:phash2({A, B}) || {A, _} <- lists:sublist(Items, 6), {B, _} <- Items]),
    [Score rem 1000 || Score <- lists:sublist(Scores, 3)].

-spec product(integer()) -> binary().
product(N) -> <<"product-", (integer_to_binary(N rem 1000))/binary>>.
