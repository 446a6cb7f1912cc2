%% `KEEP_FORTY(N, Call)' computes 40 values before `Call' and needs each of them after it, which
%% makes a frame of at least 40 slots.
-define(TEN(N, K), N + K, N + K + 1, N + K + 2, N + K + 3, N + K + 4,
        N + K + 5, N + K + 6, N + K + 7, N + K + 8, N + K + 9).
-define(KEEP_FORTY(N, Call), {?TEN(N, 10), ?TEN(N, 20), ?TEN(N, 30), ?TEN(N, 40), Call}).
