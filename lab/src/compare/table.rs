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
    "on roomy card",
    "smallest card",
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
    /// Each row's text under [`COLUMNS`].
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
                or_dash(row.smallest_card.capacity.map(mibs)),
                or_dash(
                    row.gap(self.what_if.lower_bound()).map(|gap| format!("{:.1}%", gap * 100.0)),
                ),
                row.replay.shortages().to_string(),
                or_dash(row.replay.course.retries.map(|count| count.to_string())),
                row.driver_calls.to_string(),
                format!("{:.1}", row.driver_time.as_secs_f64() * 1e3),
            ]
        };
        self.rows.iter().map(cells).collect()
    }

    /// Each row as keys and values, with sizes in bytes.
    pub fn records(&self) -> impl Iterator<Item = Vec<(&'static str, Value)>> {
        self.rows.iter().map(|(name, row)| {
            vec![
                ("trace", json!(self.name)),
                ("policy", json!(name)),
                ("peak_requested", json!(row.peak.requested)),
                ("peak_allocated", json!(row.peak.allocated)),
                ("peak_reserved", json!(row.peak.reserved)),
                ("peak_reserved_least", json!(row.reserved_range[0])),
                ("peak_reserved_most", json!(row.reserved_range[1])),
                ("roomy_peak_reserved", json!(row.roomy_peak_reserved)),
                ("requested_at_peak", json!(row.replay.course.fullest_usage.requested)),
                ("rounding", json!(row.waste.map(|waste| waste.rounding))),
                ("holes", json!(row.waste.map(|waste| waste.holes))),
                ("idle", json!(row.waste.map(|waste| waste.idle))),
                ("min_capacity", json!(row.smallest_card.capacity)),
                ("capacities_tried", json!(row.smallest_card.tried)),
                ("every_capacity_tried", json!(row.smallest_card.exhaustive)),
                ("lower_bound", json!(self.what_if.lower_bound())),
                ("gap", json!(row.gap(self.what_if.lower_bound()))),
                ("ooms", json!(row.replay.ooms)),
                ("refused_claims", json!(row.replay.refused_claims)),
                ("retries", json!(row.replay.course.retries)),
                ("driver_calls", json!(row.driver_calls)),
                ("driver_seconds", json!(row.driver_time.as_secs_f64())),
                ("recorded_addresses", json!(row.is_recorded)),
                ("ends_in_oom", json!(self.ends_in_oom)),
            ]
        })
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
