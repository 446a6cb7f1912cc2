//! Sound inputs for each fuzz target.

use crate::supply::host::{self, quietly};
use crate::supply::scratch;
use anyhow::Result;
use beamsight_offsets::AnyTable;
use xshell::{Shell, cmd};

pub fn seeds(target: &str) -> Result<Vec<Vec<u8>>> {
    Ok(match target {
        "elf" => libraries()?,
        "code" => code(),
        "maps" => vec![MAPS.into(), PERF_MAP.into(), jitdump()],
        "tables" => AnyTable::built_in().iter().map(|it| it.to_json().into()).chain(BANNERS.map(Vec::from)).collect(),
        "captures" => captures()?,
        "cores" => vec![super::cores::seed()?],
        // A scene, and an edit that adds 0.
        _ => (0..128).map(|scene| [&[scene, 0, 0, 0, 0, 0, 0, 1][..], &[0; 9]].concat()).collect(),
    })
}

/// With each source of unwind rules, for both architectures.
fn libraries() -> Result<Vec<Vec<u8>>> {
    const SMALL: &str = "-O2 -shared -fPIC -nostdlib -Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=16";
    const BARE: [&str; 2] = ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];
    let (shell, work) = (Shell::new()?, scratch()?);
    let (source, library) = (crate::repository().join("harness/workloads/seed.c"), work.path().join("seed.so"));
    let mut all = Vec::new();
    for arch in ["x86_64", "aarch64"] {
        let gcc =
            host::require(&format!("{arch}-linux-gnu-gcc"), &format!("gcc-{}-linux-gnu", arch.replace('_', "-")))?;
        let build = |flags: &[&str]| -> Result<_> {
            quietly(cmd!(shell, "{gcc} {flags...} {source} -o {library}").args(SMALL.split(' ')))?;
            Ok(std::fs::read(&library)?)
        };
        let compressed = [BARE[0], BARE[1], "-g1", "-Wl,--compress-debug-sections=zlib"];
        all.extend([build(&[])?, build(&BARE)?, build(&compressed)?]);
    }
    Ok(all)
}

/// For each architecture a frame of two slots, a load, a return, a call and a computed jump, and then as much data.
fn code() -> Vec<Vec<u8>> {
    let x86_64 = [
        &[0x48, 0x83, 0xec, 0x10][..],    // sub rsp, 16
        &[0x48, 0x8b, 0x0d, 48, 0, 0, 0], // mov rcx, [rip + 48]
        &[0x48, 0x83, 0xff, 1, 0x77, 15], // cmp rdi, 1; ja 1f
        &[0x48, 0x83, 0xc4, 0x10, 0xc3],  // add rsp, 16; ret
        &[0x48, 0x8d, 0x05, 11, 0, 0, 0], // lea rax, [table]
        &[0xff, 0x24, 0xf8],              // jmp [rax + rdi * 8]
        &[0xe8, 0xeb, 0xf7, 0xff, 0xff],  // 1: call a fragment
        &[0x90; 3],
    ];
    let aarch64 = [
        0xf81f_8e9eu32, // str x30, [x20, #-8]!
        0xd100_2294,    // sub x20, x20, #8
        0x1000_00c0,    // adr x0, #24
        0xf940_0003,    // ldr x3, [x0]
        0xb400_0043,    // cbz x3, 1f
        0xd65f_03c0,    // ret
        0x97ff_fe00,    // 1: bl a fragment
        0xd61f_0060,    // br x3
    ];
    let with_data = |code: Vec<u8>| [&code[..], &0x1016u64.to_le_bytes().repeat(code.len() / 8)].concat();
    vec![with_data(x86_64.concat()), with_data(aarch64.map(u32::to_le_bytes).concat())]
}

const MAPS: &str = "1000-2000 r-xp 00003000 fe:00 12    /opt/beam.smp (deleted)
2000-3000 r-xs 00000000 00:01 13    /memfd:vmem (deleted)
3000-4000 r-xp 00000000 fe:00 14    /tmp/jit-7.dump
7ffd0000-7ffd1000 r-xp 00000000 00:00 0    [vdso]
";

const PERF_MAP: &str = "100 20 old\n0xf0 0x20 JS:*f a.js:1\r\n200\t8\ttabbed\n400 8 $lists:map/2\n";

/// Its header, code that is loaded at 0x100, and its move to 0x200.
fn jitdump() -> Vec<u8> {
    let header = [1 << 32 | 0x4a69_5444, 62 << 32 | 40, 7 << 32, 0, 0];
    let load = [64 << 32, 0, 7, 0x100, 0x100, 2, 0, u64::from_le_bytes(*b"moved\0\x90\xc3")];
    let moved = [64 << 32 | 1, 0, 7, 0, 0x100, 0x200, 2, 0];
    [&header[..], &load, &moved].concat().into_iter().flat_map(u64::to_le_bytes).collect()
}

const BANNERS: [&str; 2] =
    ["Erlang/OTP 27%s [erts-15.2.7] [source] [jit:ns%s]", "ruby 3.1.2p20 (2022-04-12 revision 4491bb740a)"];

/// One block of a capture.
const ENTRIES: &str = r#"{"heading":{"measure":"cpu","period_ns":1000,"start_unix_ns":1,"host":"h"}}
{"frame":{"kind":"erlang","name":"m:f/1","location":{"file":"m.erl","line":3}}}
{"frame":{"kind":"kernel","name":"a;<b>","location":null}}
{"stack":[0,1]}
{"stack":[0]}
{"origin":{"os_process":{"pid":7,"name":"beam.smp","runtime":"OTP 27","node":"n","container":null},"thread":8,"thread_name":"t","process":{"pid":"<0.1.0>","name":null,"label":"l","initial_call":null}}}
{"origin":{"os_process":{"pid":9,"name":"ruby","runtime":"Ruby 3.4","node":null,"container":"c"},"thread":9,"thread_name":"u","process":null}}
{"sample":[10,0,0,2,2000]}
{"sample":[18446744073709551615,1,1,1,1000]}
{"progress":{"duration_ns":30,"lost":1,"cut_short":[[1,1]]}}
"end"
"#;

/// Of a VM that ran out of memory.
const FACTS: &str = r#"{"facts":{"seconds":9,"resident":[[0,100],[9,9000]],"memory_limit":{"limit":9000,"used":8900},
"cpu":{"cores":1,"quota":{"cores":1,"throttled_periods":0.5}},"counters":[{"name":"atoms","count":[[0,90],[9,99]],"limit":100}],
"memory":{"processes":[{"who":{"name":"a"},"bytes":[[0,1],[9,8000]],"queue":[[0,1],[9,500]],"shapes":[["_",500]]}],
"tables":[{"name":"t","bytes":[[0,0],[1,200000],[2,400000],[3,600000],[4,800000],[5,1000000],[6,1200000],[7,1400000]]}]},
"calls":[{"runnable":90,"seen":[{"who":{"name":"b"},"callers":20,"waiters":30}],"edges":[["c","b",20]],
"deadlocks":[{"members":[{"who":{"name":"d"}}],"size":1}]}],"schedulers":{"used":2,"holds":[{"total":5,"spans":[[0,5]]}]},
"ending":{"oom_kill":true}}}"#;

/// Each after the byte that chooses its view.
fn captures() -> Result<Vec<Vec<u8>>> {
    let whole = std::fs::read(crate::repository().join("crates/profile/src/formats/capture/format-1.beamsight"))?;
    let blocks = ["cpu", "blocked", "duration", "bytes", "count"].map(|it| ENTRIES.replace("cpu", it).into_bytes());
    let with_facts = format!("{}\n{ENTRIES}", FACTS.replace('\n', "")).into_bytes();
    let views = [0x00, 0x82, 0xa0, 0xc4, 0xe1, 0x00, 0x08];
    let all = blocks.into_iter().chain([whole, with_facts]);
    Ok(views.into_iter().zip(all).map(|(view, it)| [vec![view], it].concat()).collect())
}
