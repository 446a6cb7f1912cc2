//! Rubies that have no built-in offset table, and tables that are wrong.

use super::*;

#[test]
#[ignore = "needs root and downloads"]
fn a_new_patch_release_works_whatever_its_files_are_called() {
    let folder = scratch().unwrap();
    let node = disguised(folder.path(), "3.4.9");
    assert_spins(&node, "-s");
    let info: serde_json::Value =
        serde_json::from_str(&succeeds(&mut beamsight(&format!("info --json -p {}", node.pid()))).0).unwrap();
    assert_eq!(["runtime", "version", "table"].map(|field| &info["vm"][field]), ["ruby", "3.4.9", "ruby-3.4"]);
}

#[test]
#[ignore = "needs root and downloads"]
fn an_unknown_minor_version_is_refused_until_it_has_a_table() {
    let (old, new) = (scratch().unwrap(), scratch().unwrap());
    let node = disguised(old.path(), "2.5.9");
    let line = fails(&mut beamsight(&format!("{RECORD} -p {}", node.pid())));
    assert!(line.contains("runs Ruby 2.5.9, and beamsight supports Ruby 2.6 and later"), "{line}");

    let node = disguised(new.path(), "4.9.0");
    let line = fails(&mut beamsight(&format!("{RECORD} -p {}", node.pid())));
    assert!(line.contains("runs Ruby 4.9.0") && line.contains("`cargo xtask offsets --ruby "), "{line}");
    let tables = beamsight_harness::repository().join("offsets/tables");
    let with = |name| fails(beamsight(&format!("{RECORD} -p {} --offsets", node.pid())).arg(tables.join(name)));
    assert!(with("ruby-3.4.json").contains("the given offset table is for 3.4"));

    let table = new.path().join("table.json");
    std::fs::write(
        &table,
        std::fs::read_to_string(tables.join("ruby-3.4.json")).unwrap().replace("\"3.4\"", "\"4.9\""),
    )
    .unwrap();
    assert_spins(&node, &format!("--offsets {}", table.display()));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_table_of_the_other_runtime_is_refused() {
    let tables = beamsight_harness::repository().join("offsets/tables");
    let ruby = ruby("ruby-34").start(&workloads().unwrap(), &[]).unwrap();
    for (node, table, runs) in
        [(ruby, "otp-25-x86_64.json", "Ruby 3.4"), (node("debian-25", ""), "ruby-3.4.json", "OTP 25")]
    {
        let line = fails(beamsight(&format!("{RECORD} -p {} --offsets", node.pid())).arg(tables.join(table)));
        assert!(line.contains("for another runtime") && line.contains(runs), "{line}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_table_with_any_wrong_offset_is_refused_or_changes_no_frame() {
    let folder = scratch().unwrap();
    let path = folder.path().join("table.json");
    let nodes = [("ruby-26", "2.6"), ("ruby-32", "3.2"), ("ruby-40", "4.0")].map(|(name, version)| {
        let mut node = ruby(name).start(&workloads().unwrap(), &[]).unwrap();
        node.run("parked sleeping in_a_fiber").unwrap();
        (node, beamsight_harness::repository().join(format!("offsets/tables/ruby-{version}.json")))
    });
    // A younger VM is waited for.
    std::thread::sleep(std::time::Duration::from_secs(5));
    let mut unnoticed = Vec::new();
    for (node, table) in nodes {
        let dump =
            |table: &Path| beamsight(&format!("dump --each -p {} --offsets", node.pid())).arg(table).output().unwrap();
        let (right, original) = (dump(&table).stdout, std::fs::read(&table).unwrap());
        let original: serde_json::Value = serde_json::from_slice(&original).unwrap();
        let mut refused = 0;
        for (field, offset) in original["offsets"].as_object().unwrap() {
            let mut wrong = original.clone();
            wrong["offsets"][field] = (offset.as_u64().unwrap() + 8).into();
            std::fs::write(&path, wrong.to_string()).unwrap();
            let output = dump(&path);
            let is_refused = output.status.code() == Some(1) && errors(&output).contains("could not be proved");
            unnoticed
                .extend((!is_refused && output.stdout != right).then(|| format!("{field} in {}", table.display())));
            refused += usize::from(is_refused);
        }
        assert!(refused >= 30 && String::from_utf8_lossy(&right).contains("Parked.sleeping"), "{refused}");
    }
    assert!(unnoticed.is_empty(), "{unnoticed:#?}");
}
