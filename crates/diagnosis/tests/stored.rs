//! A capture of format 2 must keep opening whole. The file is a real diagnosis of a bottleneck. Never write it anew.

use beamsight_diagnosis::{Case, Facts, findings};
use beamsight_profile::formats::capture::{self, Selection};
use serde_json::Value;

/// Whether `read` has all that `stored` has. Later releases may add fields.
fn has_all(read: &Value, stored: &Value) -> bool {
    match (read, stored) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, field)| has_all(&read[name], field)),
        (Value::Array(read), Value::Array(stored)) => {
            read.len() == stored.len() && read.iter().zip(stored).all(|(read, stored)| has_all(read, stored))
        }
        _ => read == stored,
    }
}

#[test]
fn a_stored_diagnosis_keeps_its_facts_its_samples_and_its_finding() {
    let file = flate2::read::GzDecoder::new(&include_bytes!("format-2.beamsight.gz")[..]);
    let capture = capture::read(file, 0, Selection::default()).unwrap();
    let stored = capture.facts.unwrap();
    let facts: Facts = serde_json::from_value(stored.clone()).unwrap();
    assert!(capture.is_whole && has_all(&serde_json::to_value(&facts).unwrap(), &stored));
    assert_eq!(Vec::from_iter(capture.profiles.iter().map(|profile| profile.samples)), [7, 654]);
    let summary = &findings(&Case::new(&facts, &capture.profiles))[0].summary;
    assert!(
        summary.starts_with("299 processes wait on pricing, which waits on culprit, which spends 100% "),
        "{summary}"
    );
}
