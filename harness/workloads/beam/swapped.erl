%% The module that `swaps' loads over and over, each time with other digits in `g00000'.
-module(swapped).
-export([run/1, g00000/1]).

-spec run(non_neg_integer()) -> {ok}.
run(Rounds) -> {?MODULE:g00000(Rounds)}.

-spec g00000(non_neg_integer()) -> ok.
g00000(0) -> ok;
g00000(Left) -> g00000(Left - 1).
