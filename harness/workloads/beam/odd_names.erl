%% Function names that would break an output that took them for anything but text.
%% It prints them as the shell does.
-module(odd_names).
-export([start/1, 'größe_函数_🔥'/0, '<script>alert("&amp;")</script>'/0, 'semi;colon 7'/0, 'new\nline\e[31m'/0,
         a_name_of_more_than_sixty_four_bytes_which_newer_releases_keep_off_the_heap/1]).

-spec start([string()]) -> driver:started().
start([]) ->
    Functions = [Function || {Name, _} = Function <- ?MODULE:module_info(exports), Name =/= start, Name =/= module_info],
    Printed = [io_lib:format("odd_names:~tp/~b", [Name, Arity]) || {Name, Arity} <- Functions],
    {[spawn(?MODULE, 'größe_函数_🔥', [])], Printed}.

-spec 'größe_函数_🔥'() -> {term()}.
'größe_函数_🔥'() -> {'<script>alert("&amp;")</script>'()}.

-spec '<script>alert("&amp;")</script>'() -> {term()}.
'<script>alert("&amp;")</script>'() -> {'semi;colon 7'()}.

-spec 'semi;colon 7'() -> {term()}.
'semi;colon 7'() -> {'new\nline\e[31m'()}.

-spec 'new\nline\e[31m'() -> {ok}.
'new\nline\e[31m'() -> {?MODULE:a_name_of_more_than_sixty_four_bytes_which_newer_releases_keep_off_the_heap(0)}.

-spec a_name_of_more_than_sixty_four_bytes_which_newer_releases_keep_off_the_heap(integer()) -> ok.
a_name_of_more_than_sixty_four_bytes_which_newer_releases_keep_off_the_heap(1 bsl 58) -> ok;
a_name_of_more_than_sixty_four_bytes_which_newer_releases_keep_off_the_heap(N) ->
    a_name_of_more_than_sixty_four_bytes_which_newer_releases_keep_off_the_heap(N + 1).
