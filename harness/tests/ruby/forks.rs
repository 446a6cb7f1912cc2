//! Forking servers, whose workers may live for only milliseconds.

use super::*;

#[test]
#[ignore = "needs root and downloads"]
fn the_workers_of_a_forking_server_and_their_later_threads() {
    let server = "
        def worker(name); fork { spin(0.3); sleep 0.7; Thread.new { Thread.current.name = name; spin(0.4) }.join; exit! }; end
        worker('first'); puts 'ready'; sleep 1
        worker('second'); Thread.new { worker('from a thread') }.join
        20.times { system('true') }; Process.waitall";
    for name in ["ruby-27", "ruby-debian-31", "ruby-34"] {
        let mut command = script(&ruby(name), server);
        command.env("PATH", "/usr/bin:/bin");
        let node = Node::spawn(command).unwrap();
        let (text, said) = succeeds(&mut beamsight(&format!("{RECORD} --frames vm -g process -s -p {}", node.pid())));
        let profile = Folded::parse(&text).unwrap();
        for thread in ["first", "second", "from a thread"] {
            let own = profile.count(|it| starts(it, &[thread, "block (2 levels) in Object#worker", "Object#spin"]));
            assert!(own >= 200, "{name}, {thread}: {:#?}", profile.examples());
        }
        assert!(
            profile.count(|it| it.0[0] == "main" && it.has("Object#spin")) >= 100,
            "{name}: {:#?}",
            profile.examples()
        );
        assert!(said.matches("Attached to Ruby").count() == 4 && !said.contains("left out"), "{name}: {said}");
    }
}

/// After a line of input it forks for each of 25 jobs, and works as long itself. Each job then runs a class of its own, which has
/// the addresses, serial numbers and source of every other job's.
const JOB_SERVER: &str = r#"
    def job; spin(0.015); end; def master; spin(0.02); end
    def even(task); task.run; end; def odd(task); task.run; end
    def own_code(kind); eval("class Task#{kind.size}; def run; spin(0.005); end; self; end").new.then { |it| send(kind, it) }; end
    $stdin.gets; spin(0.02)
    25.times { |number| $stderr.puts "job #{Process.wait(fork { job; own_code(number.even? ? :even : :odd); exit! })}"; master }"#;

/// Records a script that waits for a line of input, and gives it that once it is sampled. Returns the profile,
/// and what was said since.
fn record_from_attach(wrapper: &[&str], options: &[&str], script: &Command) -> (Folded, String) {
    let record = [&program(), "record", "-F997", "-ffolded", "--frames=vm", "-o-"];
    let mut command = wrapped(&[wrapper, &record, options, &["--"]].concat(), script);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Attached to")));
    let said = std::thread::spawn(move || Vec::from_iter(lines).join("\n"));
    writeln!(child.stdin.as_ref().unwrap()).unwrap();
    let output = child.wait_with_output().unwrap();
    (Folded::parse(str::from_utf8(&output.stdout).unwrap()).unwrap(), said.join().unwrap())
}

fn assert_jobs_are_sampled(name: &str, wrapper: &[&str], sampler: &str) {
    let options = ["--group-by=os-process", "--sampler", sampler];
    let (profile, said) = record_from_attach(wrapper, &options, &script(&ruby(name), JOB_SERVER));
    let [job, master] = ["Object#job", "Object#master"].map(|method| profile.filter(|it| it.has(method)));
    let share = job.total() as f64 / master.total() as f64;
    assert!(master.total() >= 250 && (0.65..0.85).contains(&share), "{name}: {share}, {:#?}", profile.examples());
    let unnamed = job.filter(|it| it.has("[unknown]"));
    assert!(unnamed.total() * 50 <= job.total(), "{name}: {:#?}", unnamed.examples());

    let pids = Vec::from_iter(said.lines().filter_map(|line| line.strip_prefix("job ")));
    let has_samples = |pid: &&str| job.count(|it| it.0[0].contains(&format!("(pid {pid})"))) > 0;
    assert!(pids.len() == 25 && pids.iter().all(has_samples), "{name}: {pids:?}, {:#?}", job.examples());

    let tasks = |caller, method| profile.count(|it| it.has(caller) && it.has(method));
    assert_eq!(tasks("Object#even", "Task3#run") + tasks("Object#odd", "Task4#run"), 0, "{name}");
    assert!(tasks("Object#even", "Task4#run") > 0 && tasks("Object#odd", "Task3#run") > 0, "{name}");
    assert!(!said.contains("note:") && said.matches("Attached to").count() <= 2, "{name}: {said}");
}

#[test]
#[ignore = "needs root and downloads"]
fn short_forks_are_sampled_from_their_start_and_named_after_their_end() {
    for name in ["ruby-27", "ruby-34"] {
        assert_jobs_are_sampled(name, &[], "ebpf");
    }
    assert_jobs_are_sampled("ruby-34", &[], "ptrace");
}

#[test]
#[ignore = "needs root and downloads"]
fn short_forks_have_their_pids_inside_a_pid_namespace() {
    assert_jobs_are_sampled("ruby-33", &["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"], "ebpf");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_fork_that_is_attached_to_while_it_is_blocked_counts_once() {
    let text = "def brief; sleep 0.1; end; def lasting; start = Time.now; sleep 1; spin(0.001); Time.now - start; end
        $stdin.gets; sleep 0.02; fork { brief; exit! }; fork { took = lasting; brief; $stderr.puts \"took #{took}\"; exit! }; Process.waitall";
    let (profile, said) = record_from_attach(&[], &["--off-cpu"], &script(&ruby("ruby-34"), text));
    let [brief, lasting] =
        ["Object#brief", "Object#lasting"].map(|it| profile.count(|stack| stack.has(it)) as f64 / 1e6);
    let took: f64 = said.lines().find_map(|line| line.strip_prefix("took ")?.parse().ok()).unwrap();
    assert!(brief > 0.15 && (0.7..took + 0.1).contains(&lasting), "{:#?}\n{said}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn system_calls_of_short_forks_are_traced_and_other_probes_say_that_they_came_late() {
    let text = "def job = Process.getpriority(0, 0); $stdout.sync = true; puts 'ready'
        $stdin.gets; 20.times { Process.wait(fork { job; exit! }) }; puts 'ready'; sleep";
    for (probe, expected) in [("syscalls getpriority --json", "20 events"), ("calls rb_gc_start", "note: 20 forks")] {
        let node = &mut Node::spawn(script(&ruby("ruby-34"), text)).unwrap();
        let tracing = Tracing::start(Path::new(&program()), &format!("{probe} -s"), node.pid()).unwrap();
        node.run("").unwrap();
        let (printed, said) = tracing.end().unwrap();
        assert!(said.contains(expected), "{said}");
        assert_eq!(printed.matches("Object#job").count(), if expected == "20 events" { 20 } else { 0 }, "{printed}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_diagnosis_of_a_master_names_its_workers() {
    let server = "fork { $stdin.read }; puts 'ready'; sleep";
    let node = Node::spawn(script(&ruby("ruby-34"), server)).unwrap();
    let worker = beamsight_process::LiveProcess::open(node.pid()).unwrap().descendants()[0];
    let (text, _) = succeeds(&mut beamsight(&format!("diagnose -d 300ms -p {}", node.pid())));
    assert!(text.contains("Its workers") && text.contains(&format!(" {worker}.")), "{text}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_that_has_stopped_itself_still_gets_to_clean_up() {
    let stopping = script(&ruby("ruby-34"), "trap('TERM') { exit 5 }; spin(0.3); Process.kill('STOP', $$); sleep");
    let output = wrapped(&[&program(), "record", "-d1500ms", "-o/dev/null", "--"], &stopping).output().unwrap();
    assert_eq!(output.status.code(), Some(5), "{}", errors(&output));
}
