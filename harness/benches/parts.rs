//! The walk, naming and table building, each alone and with warm caches.

use beamsight_harness::beam::replay::Replay;
use beamsight_harness::bench::stages::{Stages, build_tables};
use beamsight_harness::{bench, repository};
use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use std::time::Duration;

fn a_sample(criterion: &mut Criterion) {
    let file = std::fs::read(repository().join("harness/tests/captures/conda-27.json")).unwrap();
    let snapshot: Replay = serde_json::from_slice(&file).unwrap();
    let new = || Stages::new(&snapshot).unwrap();
    let mut stages = new();
    criterion.bench_function("walk", |bencher| bencher.iter(|| stages.walk()));
    criterion.bench_function("name code seen before", |bencher| bencher.iter(|| stages.name().unwrap()));
    criterion.bench_function("name new code", |bencher| {
        bencher.iter_batched_ref(new, |stages| stages.name().unwrap(), BatchSize::PerIteration);
    });
}

fn tables(criterion: &mut Criterion) {
    let node = bench::node("", &[]).unwrap();
    criterion.bench_function("build a VM's tables", |bencher| bencher.iter(|| build_tables(node.pid()).unwrap()));
}

criterion_group! {
    name = parts;
    config = Criterion::default().sample_size(30).warm_up_time(Duration::from_secs(1));
    targets = a_sample, tables
}
criterion_main!(parts);
