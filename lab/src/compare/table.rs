//! A comparison's rows for people, and for programs as JSON and CSV.

use allocheck_model::{Bytes, MIB};
use serde_json::{Value, json};

use super::{Comparison, Row};

/// The headings of [`Comparison::cells`]. Sizes are in MiB.
pub const COLUMNS: [&str; 13] = [
    "policy",
    "peak reserved",
    "by addresses",
    "rounding",
    "holes",
    "idle",
    "unlimited peak",
    "minimum capacity",
    "over bound",
    "OOMs",
    "retries",
    "driver calls",
    "driver ms",
];

fn mibs(size: Bytes) -> String {
    let mibs = size.0 as f64 / MIB as f64;
    format!("{mibs:.*}", usize::from(mibs < 10.0 && !size.0.is_multiple_of(MIB)))
}

impl Comparison {
    /// Each row's text under [`COLUMNS`]. Those with no figures come last.
    pub fn cells(&self) -> Vec<[String; COLUMNS.len()]> {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
        let cells = |(name, row): &(String, Row)| {
            let [least, most] = row.reserved_range;
            [
                name.clone(),
                mibs(row.peak.reserved),
                or_dash((least != most).then(|| format!("{}-{}", mibs(least), mibs(most)))),
                or_dash(row.waste.map(|waste| mibs(waste.rounding))),
                or_dash(row.waste.map(|waste| mibs(waste.holes))),
                or_dash(row.waste.map(|waste| mibs(waste.idle))),
                mibs(row.roomy_peak_reserved),
                or_dash(row.min_capacity.capacity.map(mibs)),
                or_dash(
                    row.gap(self.what_if.lower_bound()).map(|gap| format!("{:.1}%", gap * 100.0)),
                ),
                row.replay.shortages().to_string(),
                or_dash(row.replay.course.retries.map(|count| count.to_string())),
                row.driver_calls.to_string(),
                format!("{:.1}", row.driver_time.as_secs_f64() * 1e3),
            ]
        };
        let marked = |(name, _): &(String, _)| {
            let mut cells = COLUMNS.map(|_| "-".to_owned());
            (cells[0], cells[1]) = (name.clone(), "failed".to_owned());
            cells
        };
        self.rows.iter().map(cells).chain(self.unmeasured.iter().map(marked)).collect()
    }

    /// Each row as keys and values, with sizes in bytes.
    pub fn records(&self) -> impl Iterator<Item = Vec<(&'static str, Value)>> {
        let measured = self.rows.iter().map(|(name, row)| self.record(name, Some(row), None));
        let unmeasured = self.unmeasured.iter();
        measured.chain(unmeasured.map(|(name, why)| self.record(name, None, Some(why.to_string()))))
    }

    fn record(
        &self,
        name: &str,
        row: Option<&Row>,
        error: Option<String>,
    ) -> Vec<(&'static str, Value)> {
        let (bound, waste) = (self.what_if.lower_bound(), row.and_then(|row| row.waste));
        let (peak, replay) = (row.map(|row| row.peak), row.map(|row| &row.replay));
        let search = row.map(|row| row.min_capacity);
        vec![
            ("trace", json!(self.name)),
            ("policy", json!(name)),
            ("peak_requested", json!(peak.map(|peak| peak.requested))),
            ("peak_allocated", json!(peak.map(|peak| peak.allocated))),
            ("peak_reserved", json!(peak.map(|peak| peak.reserved))),
            ("peak_reserved_least", json!(row.map(|row| row.reserved_range[0]))),
            ("peak_reserved_most", json!(row.map(|row| row.reserved_range[1]))),
            ("roomy_peak_reserved", json!(row.map(|row| row.roomy_peak_reserved))),
            ("requested_at_peak", json!(replay.map(|run| run.course.fullest_usage.requested))),
            ("rounding", json!(waste.map(|waste| waste.rounding))),
            ("holes", json!(waste.map(|waste| waste.holes))),
            ("idle", json!(waste.map(|waste| waste.idle))),
            ("min_capacity", json!(search.map(|search| search.capacity))),
            ("capacities_tried", json!(search.map(|search| search.tried))),
            ("every_capacity_tried", json!(search.map(|search| search.exhaustive))),
            ("lower_bound", json!(bound)),
            ("gap", json!(row.map(|row| row.gap(bound)))),
            ("ooms", json!(replay.map(|run| run.ooms))),
            ("refused_claims", json!(replay.map(|run| run.refused_claims))),
            ("retries", json!(replay.map(|run| run.course.retries))),
            ("driver_calls", json!(row.map(|row| row.driver_calls))),
            ("driver_seconds", json!(row.map(|row| row.driver_time.as_secs_f64()))),
            ("recorded_addresses", json!(row.map(|row| row.is_recorded))),
            ("ends_in_oom", json!(self.ends_in_oom)),
            ("error", json!(error)),
        ]
    }
}

/// The records of all the comparisons. A text that a spreadsheet would run gets a `'` in front.
pub fn csv(comparisons: &[Comparison]) -> String {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let mut table = csv::Writer::from_writer(Vec::new());
    for (index, record) in comparisons.iter().flat_map(Comparison::records).enumerate() {
        let header = (index == 0).then(|| record.iter().map(|(key, _)| key.to_string()).collect());
        for cells in
            header.into_iter().chain([record.iter().map(|(_, v)| cell(v)).collect::<Vec<_>>()])
        {
            table.write_record(cells).expect("rows are of one length, and a vector takes all");
        }
    }
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into_owned()
}
