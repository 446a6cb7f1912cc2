%% Makes every field of an offset table inferable: it keeps a scheduler busy, has a long atom and
%% an ordered_set with a row, and prints the purger's reduction count, which no invariant tells from other counters.
-module(calibration).
-export([start/1]).

-spec start([string()]) -> driver:started().
start([]) ->
    _ = list_to_atom(lists:duplicate(100, $a)),
    %% Its functions come from two files, which in OTP 24 is what tells file names from locations.
    {module, _} = code:ensure_loaded(erl_parse),
    true = ets:insert(ets:new(?MODULE, [ordered_set]), {key}),
    %% Purging something makes the count larger than the small numbers around it.
    _ = [code:purge(swapped) || _ <- lists:seq(1, 20)],
    {Busy, []} = calls:start([]),
    {Busy, [integer_to_list(settled(none))]}.

%% Asking may itself cost the purger a few reductions.
-spec settled(non_neg_integer() | none) -> non_neg_integer().
settled(Last) ->
    timer:sleep(50),
    case process_info(whereis(erts_code_purger), reductions) of
        {reductions, Last} -> Last;
        {reductions, Count} -> settled(Count)
    end.
