//! Tests of all formats, through [`Profile::write`] and [`capture::read`].

use super::*;
use crate::model::{Frame, Kind, Location, Measure, Package, Sample, SampleKey, Tier};
use proptest::prelude::*;

fn bytes(profile: &Profile, format: Format, view: View) -> Vec<u8> {
    let mut out = Vec::new();
    profile.write(format, view, &mut out).unwrap();
    out
}

fn text(profile: &Profile, format: Format, view: View) -> String {
    String::from_utf8(bytes(profile, format, view)).unwrap()
}

fn reopen(capture: &[u8]) -> Result<(Profile, bool), String> {
    let selection = capture::Selection { keeps_timeline: true, ..Default::default() };
    let mut read = capture::read(capture, capture.len() as u64, selection).map_err(|error| error.to_string())?;
    Ok((read.profiles.remove(0), read.is_whole))
}

fn titles(svg: &str) -> Vec<String> {
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let document = roxmltree::Document::parse_with_options(svg, options).unwrap();
    document.descendants().filter(|node| node.has_tag_name("title")).map(|node| node.text().unwrap().into()).collect()
}

fn mixed() -> Profile {
    let mut profile = Profile::new(Default::default(), true);
    profile.packages.insert("m:'a;b'/0".into(), Package::new("shop", Tier::Own));
    let mut at = |line| {
        let location = Some(Location { file: "m.erl".into(), line });
        profile.frames.intern(Frame { kind: Kind::function("erlang"), name: "m:'a;b'/0".into(), location })
    };
    let (first, second) = (at(3), at(4));
    let [gc, native, kernel] = [(Kind::Collection, "[gc]"), (Kind::Native, "sweep"), (Kind::Kernel, "clear_page")]
        .map(|(kind, name)| profile.frames.named(kind, name));
    profile.add_named(&[first, gc, native, kernel], Some("cart"));
    profile.add_named(&[second, gc], Some("cart"));
    profile.add_named(&[second, gc], Some("tax;es"));
    profile
}

#[test]
fn views_merge_what_they_make_alike() {
    let folded =
        |lines, vm_frames_only| text(&mixed(), Format::Folded, View { lines, vm_frames_only, ..View::default() });
    assert_eq!(folded(false, false), "m:'a\\x{3B}b'/0;[gc] 2\nm:'a\\x{3B}b'/0;[gc];sweep;clear_page_[k] 1\n");
    assert_eq!(folded(false, true), "m:'a\\x{3B}b'/0;[gc] 3\n");
    assert_eq!(folded(true, true), "m:'a\\x{3B}b'/0 (m.erl:3);[gc] 1\nm:'a\\x{3B}b'/0 (m.erl:4);[gc] 2\n");
}

#[test]
fn a_flame_graph_shows_a_semicolon_as_it_is() {
    let titles = titles(&text(&mixed(), Format::Svg, View::default()));
    assert!(titles.contains(&"m:'a;b'/0 (3 samples, 100.00%)".into()), "{titles:?}");
}

#[test]
fn an_empty_profile_is_still_a_file_of_its_format() {
    assert!(titles(&text(&Profile::default(), Format::Svg, View::default())).is_empty());
    assert_eq!(text(&Profile::default(), Format::Folded, View::default()), "");
    assert!(text(&Profile::default(), Format::Speedscope, View::default()).contains(r#""samples":[]"#));
    assert!(reopen(&bytes(&Profile::default(), Format::Capture, View::default())).unwrap().1);
}

#[test]
fn a_group_is_one_frame_at_the_root_of_what_a_process_did() {
    let mut profile = mixed();
    let scheduler = profile.frames.named(Kind::Marker, "[scheduler]");
    profile.add_named(&[scheduler], None);
    let roots = |group| {
        let folded =
            text(&profile, Format::Folded, View { vm_frames_only: true, group_by: Some(group), ..View::default() });
        folded.replace(";m:'a\\x{3B}b'/0;[gc]", "").lines().collect::<Vec<_>>().join("|")
    };
    assert_eq!(roots(GroupBy::Process), "[scheduler] 1|cart 2|tax\\x{3B}es 1");
    assert_eq!(roots(GroupBy::Pid), "<0.4.0> 2|<0.6.0> 1|[scheduler] 1");
    assert_eq!(roots(GroupBy::Thread), "erts_sched_1 (tid 8);[scheduler] 1|erts_sched_1 (tid 8) 3");
    assert_eq!(roots(GroupBy::OsProcess), "beam.smp (pid 7);[scheduler] 1|beam.smp (pid 7) 3");
}

#[test]
fn a_capture_gives_every_format_as_the_recording_did() {
    let profile = mixed();
    let (copy, whole) = reopen(&bytes(&profile, Format::Capture, View::default())).unwrap();
    let view = View { lines: true, vm_frames_only: false, group_by: Some(GroupBy::Pid), ..View::default() };
    // Samples have no durations to make a Chrome trace of.
    let mut formats = Format::ALL.iter().filter(|&&it| it != Format::Chrome);
    assert!(whole && formats.all(|&it| bytes(&copy, it, view) == bytes(&profile, it, view)));
}

/// The file is a real recording of an Erlang VM, and is unchanged since before commit 13e557c.
#[test]
fn a_capture_of_format_1_still_opens() {
    let (profile, whole) = reopen(include_bytes!("capture/format-1.beamsight")).unwrap();
    let view = View { lines: true, vm_frames_only: true, group_by: Some(GroupBy::Process), ..View::default() };
    assert!(whole);
    insta::assert_snapshot!(format!("{}\n{}", profile.title(), text(&profile, Format::Folded, view)));
}

/// The capture writer of commit 13e557c wrote this file, from a made-up profile with all that the one above lacks: the
/// other kinds of frame, an unknown line, a node, a container, a block in parts, lost samples, and every reason for an
/// incomplete stack.
#[test]
fn a_capture_of_format_1_with_every_other_kind_of_entry_still_opens() {
    let (profile, whole) = reopen(include_bytes!("capture/format-1-off-cpu.beamsight")).unwrap();
    assert!(whole);
    let mut lines = vec![
        format!("{:?}", profile.heading),
        format!("{} samples and {} lost in {:?}", profile.samples, profile.lost, profile.duration),
    ];
    for frame in &profile.frames.0 {
        let location = frame.location.as_ref().map(|location| format!(" at {}:{}", location.file, location.line));
        lines.push(format!("{:?} {}{}", frame.kind, frame.name, location.unwrap_or_default()));
    }
    for origin in &profile.origins {
        let (vm, process) = (&origin.os_process, origin.process.as_ref().unwrap());
        let names = [&process.pid, &process.name, &process.label, &process.initial_call];
        lines.push(format!("{} {}, {}, {names:?}", vm.runtime, vm.label(), origin.thread_label()));
    }
    lines.extend(profile.timeline.iter().map(|sample| {
        let (stack, origin) = (sample.place.stack, sample.place.origin);
        format!(
            "at {} ns, stack {stack} of origin {origin}: {} of weight {}",
            sample.time_ns, sample.count, sample.weight
        )
    }));
    lines.extend(profile.cut_short.iter().map(|(stop, count)| format!("{count}: {}", stop.text())));
    lines.push(text(&profile, Format::Folded, View::default()));
    insta::assert_snapshot!(lines.join("\n"));
}

fn assert_stored_as<T>(value: T, name: &str)
where
    T: serde::Serialize + serde::de::DeserializeOwned + PartialEq + std::fmt::Debug,
{
    let json = format!("\"{name}\"");
    assert_eq!(serde_json::to_string(&value).unwrap(), json);
    assert_eq!(serde_json::from_str::<T>(&json).unwrap(), value);
}

#[test]
fn kinds_and_measures_are_stored_under_the_names_of_format_1() {
    assert_stored_as(Kind::function("erlang"), "erlang");
    assert_stored_as(Kind::function("ruby"), "ruby");
    assert_stored_as(Kind::Fragment, "fragment");
    assert_stored_as(Kind::Native, "native");
    assert_stored_as(Kind::Kernel, "kernel");
    assert_stored_as(Kind::Collection, "collection");
    assert_stored_as(Kind::Marker, "marker");
    assert_stored_as(Kind::NativeMarker, "native_marker");
    assert_stored_as(Kind::Group, "group");

    assert_stored_as(Measure::Cpu, "cpu");
    assert_stored_as(Measure::Blocked, "blocked");
    assert_stored_as(Measure::Wall, "wall");
    assert_stored_as(Measure::Duration, "duration");
    assert_stored_as(Measure::Bytes, "bytes");
    assert_stored_as(Measure::Count, "count");
}

#[test]
fn any_other_kind_must_be_the_name_of_a_language() {
    assert_stored_as(Kind::function("lua"), "lua");
    for json in [r#""""#, r#""Ruby""#, r#""two_words""#, r#""sixteenlettersxx""#, "7", r#"{"function":"ruby"}"#] {
        assert!(serde_json::from_str::<Kind>(json).is_err(), "{json}");
    }
}

#[test]
fn a_capture_that_is_cut_anywhere_reads_up_to_the_cut() {
    let (profile, mut capture) = (mixed(), Vec::new());
    let mut writer = capture::Writer::start(&mut capture, &profile).unwrap();
    writer.append(&profile, &profile.timeline[..1]).unwrap();
    writer.finish(&profile, &profile.timeline[1..]).unwrap();
    let mut seen: Vec<_> = (0..=capture.len())
        .map(|end| reopen(&capture[..end]).ok().map(|(part, whole)| (part.samples, whole)))
        .collect();
    seen.dedup();
    assert_eq!(seen, [None, Some((0, false)), Some((1, false)), Some((3, false)), Some((3, true))]);
}

#[test]
fn any_changed_byte_of_a_capture_is_reported() {
    let capture = bytes(&mixed(), Format::Capture, View::default());
    for at in 0..capture.len() {
        let mut damaged = capture.clone();
        damaged[at] ^= 0x10;
        let expected =
            ["not a capture", "upgrade beamsight", "damaged at byte"][(at >= 12) as usize + (at >= 16) as usize];
        assert!(reopen(&damaged).err().is_some_and(|error| error.contains(expected)), "{at}");
    }
    assert!(
        capture::read(&capture[..], 5 << 30, Default::default()).err().unwrap().to_string().contains("limit of 4 GiB")
    );
}

#[test]
fn a_long_host_name_is_cut_when_it_is_read() {
    let mut profile = Profile::default();
    profile.heading.host = "h".repeat(100_000);
    assert_eq!(reopen(&bytes(&profile, Format::Capture, View::default())).unwrap().0.heading.host.len(), 8192);
}

#[test]
fn a_small_profile_that_stands_for_a_huge_file_is_refused() {
    let error = |profile: &Profile, format| profile.write(format, View::default(), &mut io::sink()).err();
    let mut profile = Profile::default();
    let frame = profile.frames.named(Kind::Native, &"x".repeat(1 << 20));
    profile.add_named(&[frame; 4096], None);
    assert!(error(&profile, Format::Folded).unwrap().to_string().contains("2 GiB"));
    assert!(error(&profile, Format::Speedscope).is_none());

    let sample = profile.sums()[0];
    for origin in 1..=1 << 16 {
        profile.add(Sample { place: SampleKey { origin, ..sample.place }, ..sample }, None);
    }
    assert!(error(&profile, Format::Pprof).unwrap().to_string().contains("268 million frames"));
}

#[test]
fn a_recursion_is_one_bar_in_a_picture_and_whole_in_data() {
    let mut profile = Profile::default();
    let [main, map, hot] = ["main", "map", "hot"].map(|name| profile.frames.named(Kind::function("lua"), name));
    (1..=300).for_each(|depth| profile.add_named(&[&[main][..], &vec![map; depth], &[hot]].concat(), None));
    let bars = ["all", "main", "map", "hot"].map(|name| format!("{name} (300 samples, 100.00%)"));
    assert_eq!(titles(&text(&profile, Format::Svg, View::default())), bars);
    assert_eq!(titles(&text(&profile, Format::Svg, View { keeps_recursion: true, ..View::default() })).len(), 602);
    assert_eq!(text(&profile, Format::Folded, View::default()).lines().count(), 300);
}

#[test]
fn the_legend_has_only_what_is_drawn() {
    let legend = |vm_frames_only| {
        let svg = text(&mixed(), Format::Svg, View { vm_frames_only, ..View::default() });
        let document = roxmltree::Document::parse(&svg).unwrap();
        let entries = document.descendants().filter(|node| node.attribute("class") == Some("legend"));
        Vec::from_iter(entries.filter_map(|node| node.text())).join(", ")
    };
    assert_eq!([legend(false), legend(true)], ["shop, GC, native, kernel", "shop, GC"]);
}

#[test]
fn a_selection_keeps_the_samples_of_its_range_and_its_focus() {
    let capture = bytes(&mixed(), Format::Capture, View::default());
    let times = |selection: capture::Selection| {
        let read = capture::read(&capture[..], 0, capture::Selection { keeps_timeline: true, ..selection }).unwrap();
        let profile = &read.profiles[0];
        (Vec::from_iter(profile.timeline.iter().map(|it| it.time_ns / 1_000_000)), profile.duration.as_millis())
    };
    let at = |time| Some(capture::Moment::AfterStart(std::time::Duration::from_millis(time)));
    let all = capture::Selection::default();
    assert_eq!(times(capture::Selection { from: at(5), ..all }), (vec![5, 15], 25));
    assert_eq!(times(capture::Selection { from: at(10), to: at(20), ..all }), (vec![0], 10));
    assert_eq!(
        times(capture::Selection { focus: Some(&|name| name == "sweep" || name == "tax;es"), ..all }),
        (vec![0, 20], 30)
    );
}

#[test]
fn the_parts_of_one_measure_are_read_as_one_profile() {
    let (mut capture, mut later, mut wall) = (Vec::new(), mixed(), mixed());
    (later.heading.start_unix_ns, later.lost, wall.heading.measure) = (30_000_000, 2, Measure::Wall);
    let parts = |out: &mut dyn Write| [mixed(), wall, later].iter().try_for_each(|part| capture::write_part(part, out));
    capture::write_with_facts(&mut capture, serde_json::json!({"name": ["a\nb"]}), parts).unwrap();
    let read =
        capture::read(&capture[..], 0, capture::Selection { keeps_timeline: true, ..Default::default() }).unwrap();
    let [cpu, wall] = &read.profiles[..] else { panic!() };
    assert_eq!(Vec::from_iter(cpu.timeline.iter().map(|it| it.time_ns / 10_000_000)), [0, 1, 2, 3, 4, 5]);
    assert_eq!((cpu.stacks.len(), cpu.lost, cpu.duration.as_millis(), wall.samples), (2, 2, 60, 3));
    assert_eq!((read.facts, read.is_whole), (Some(serde_json::json!({"name": ["a\\x{A}b"]})), true));
}

proptest! {
    #[test]
    fn any_name_stays_one_frame(name in "x[\\x00-\\x7f\u{85}\u{2028}\u{fdd0}\u{ffff}é<&;]{0,12}x") {
        let mut profile = Profile::default();
        let frame = profile.frames.named(Kind::Native, &name);
        profile.add_named(&[frame], None);
        let folded = text(&profile, Format::Folded, View::default());
        prop_assert!(folded.lines().count() == 1 && !folded.contains(';') && folded.ends_with("x 1\n"));
        let expected = format!("{} (1 samples, 100.00%)", profile.frames.get(frame).name);
        prop_assert!(titles(&text(&profile, Format::Svg, View::default())).contains(&expected));
    }
}
