//! The functions in which a server waits for work. A process that waits in one is idle, however often it runs.

/// How their names start.
const LOOPS: &[&str] = &[
    // Behaviours
    "gen_server:loop/",
    "gen_server:loop_hibernate/",
    "gen_statem:loop/",
    "gen_statem:loop_receive/",
    "gen_statem:loop_hibernate/",
    "gen_event:fetch_msg/",
    "gen_event:loop_hibernate/",
    "gen_fsm:loop/",
    "erlang:hibernate/",
    "erts_internal:hibernate/",
    "proc_lib:hibernate/",
    // OTP's services
    "init:loop/",
    "code_server:loop/",
    "erl_prim_loader:loop/",
    "erts_code_purger:wait_for_request/",
    "erts_literal_area_collector:msg_loop/",
    "erts_dirty_process_signal_handler:msg_loop/",
    "application_master:main_loop/",
    "application_master:loop_it/",
    "user:server_loop/",
    "user_drv:server_loop/",
    "group:server_loop/",
    "prim_tty:reader_loop/",
    "prim_tty:writer_loop/",
    "standard_error:server_loop/",
    "file_io_server:server_loop/",
    "prim_file:helper_loop/",
    "timer:interval_loop/",
    "dets:open_file_loop2/",
    "disk_log:loop/",
    "global:loop_the_locker/",
    "global:loop_the_registrar/",
    "inet_gethost_native:main_loop/",
    "dist_util:con_loop/",
    "net_kernel:ticker_loop/",
    "mnesia_locker:loop/",
    "mnesia_tm:doit_loop/",
    "prim_inet:accept0/",
    // Behaviours and connection loops of common servers
    "gen_server2:process_next_msg/",
    "gen_batch_server:loop_wait/",
    "ranch_conns_sup:loop/",
    "cowboy_http:loop/",
    "cowboy_http2:loop/",
    "cowboy_websocket:loop/",
    "rabbit_net:recv/",
];

pub(super) fn is_loop(function: &str) -> bool {
    LOOPS.iter().any(|start| function.starts_with(start))
}
