//! Times, sizes and frequencies, read as people type them. Each function is the `value_parser` of an option.

use beamsight_profile::formats::capture::Moment;
use std::time::{Duration, UNIX_EPOCH};

/// How long to record. A bare number is seconds, as in py-spy and rbspy.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => time_with_unit(text),
    };
    parsed
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a time above zero, such as 30s, 500ms or 5m".into())
}

/// A time that events are compared with. Only 0 needs no unit: any other number could be meant in several units.
pub(crate) fn threshold(text: &str) -> Result<Duration, String> {
    let parsed = if text.trim().parse() == Ok(0.0) { Some(Duration::ZERO) } else { time_with_unit(text) };
    parsed.ok_or_else(|| "expected a time with its unit, such as 500us or 20ms".into())
}

/// A time after the start of a capture, where a bare number is seconds, or a date and time in UTC.
pub(crate) fn moment(text: &str) -> Result<Moment, String> {
    let after_start = duration(text).or_else(|_| threshold(text)).ok().map(Moment::AfterStart);
    let date =
        || humantime::parse_rfc3339_weak(text.trim()).ok()?.duration_since(UNIX_EPOCH).ok().map(Moment::AfterUnixEpoch);
    after_start
        .or_else(date)
        .ok_or_else(|| "expected a time after the start, such as 30s or 2m, or one such as 2025-01-31T12:00:00Z".into())
}

/// Units may be in either case. That makes `5M` five minutes, where `humantime` alone reads five months.
fn time_with_unit(text: &str) -> Option<Duration> {
    let mut text = text.trim().to_lowercase();
    // Rewrites the spellings that `humantime` lacks. U+03BC is the Greek mu, which looks just like the micro sign.
    for (typed, known) in [("milli", "m"), ("micro", "u"), ("nano", "n"), ("\u{3bc}", "u")] {
        for second in ["seconds", "second", "secs", "sec", "s"] {
            text = text.replace(&format!("{typed}{second}"), &format!("{known}s"));
        }
    }
    if text.starts_with('.') {
        text.insert(0, '0');
    }
    humantime::parse_duration(&text).ok()
}

/// A size. `k` and `kB` are 1,000 bytes, `Ki` and `KiB` are 1,024, and so on, in either case.
pub(crate) fn bytes(text: &str) -> Result<u64, String> {
    let text = text.to_lowercase().replace("bytes", "b");
    parse_size::parse_size(text.trim()).map_err(|_| "expected a size, such as 4096, 100k or 1.5MiB".into())
}

/// Samples in a second: `99`, `99Hz`, `1k` or `1kHz`.
pub(crate) fn frequency(text: &str) -> Result<u32, String> {
    let text = text.trim().to_lowercase();
    let number = text.strip_suffix("hz").unwrap_or(&text);
    let (number, scale) = number.strip_suffix('k').map_or((number, 1.0), |thousands| (thousands, 1000.0));
    let hertz = number.trim().parse::<f64>().map_or(0.0, |number| number * scale);
    let is_whole = (hertz - hertz.round()).abs() < 1e-6;
    if is_whole && (1.0..=f64::from(u32::MAX)).contains(&hertz) {
        Ok(hertz.round() as u32)
    } else {
        Err("expected a whole number of samples a second, such as 99, 499Hz or 1kHz".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_type_them() {
        let milliseconds = |text| duration(text).ok().map(|duration| duration.as_millis());
        for (expected, texts) in [
            (30_000, &["30", "30s", "30S", " 30 s ", "30 Seconds", "30SEC"][..]),
            (1500, &["1.5", "1.5s", "1s500ms"]),
            (500, &["500ms", "500MS", ".5s", ".5", "500 milliseconds", "500millis", "500000\u{3bc}s", "500000µs"]),
            (90_000, &["1m 30s", "1M30S", "1.5min"]),
            (300_000, &["5m", "5M"]),
        ] {
            texts.iter().for_each(|text| assert_eq!(milliseconds(text), Some(expected), "{text}"));
        }
        assert_eq!(["0", "0s", "-1", "inf", "NaN", "soon", "", "1,5s"].map(milliseconds), [None; 8]);
    }

    #[test]
    fn a_threshold_needs_its_unit_unless_it_is_zero() {
        let microseconds = |text| threshold(text).ok().map(|duration| duration.as_micros());
        let good = ["0", "0.0", "0ms", "20MS", "500 us", "0.5ms", "1S"].map(microseconds);
        assert_eq!(good, [0, 0, 0, 20_000, 500, 500, 1_000_000].map(Some));
        assert_eq!(["5", "0.5", "-1ms", ""].map(microseconds), [None; 4]);
    }

    #[test]
    fn sizes_read_as_people_type_them() {
        let read = |text| bytes(text).ok();
        let thousands = ["100000", "100_000", "100k", "100K", "100kb", " 100 kB ", "0.1M", "1e5", "100000 bytes"];
        assert_eq!(thousands.map(read), [Some(100_000); 9]);
        assert_eq!(["0", "64KiB", "64ki", "1.5MiB"].map(read), [0, 65_536, 65_536, 1_572_864].map(Some));
        assert_eq!(["", "k", "-1", "big", "100x", "1e30"].map(read), [None; 6]);
    }

    #[test]
    fn frequencies_read_as_people_type_them() {
        let read = |text| frequency(text).ok();
        let good = ["99", " 99 ", "99Hz", "99 hz", "1k", "1kHz", "4.999 KHZ"].map(read);
        assert_eq!(good, [99, 99, 99, 99, 1000, 1000, 4999].map(Some));
        assert_eq!(["0", "0.5", "99.5", "-1", "Hz", "10ms", "inf", "NaN", "1e10"].map(read), [None; 9]);
    }
}
