//! Text in Prometheus's format.

#[derive(Default)]
pub(super) struct Page(pub String);

impl Page {
    /// Starts a metric. By Prometheus's convention, it is a counter if its name ends in `_total`.
    pub fn describe(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    /// Adds a whole metric that has no labels.
    pub fn add(&mut self, name: &str, help: &str, value: f64) {
        self.describe(name, help);
        self.0 += &format!("{name} {value}\n");
    }

    /// Adds one series to the metric that was last described. The labels' values must need no escaping.
    pub fn add_labelled(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        let labels = Vec::from_iter(labels.iter().map(|(label, value)| format!("{label}=\"{value}\""))).join(",");
        self.0 += &format!("{name}{{{labels}}} {value}\n");
    }
}
