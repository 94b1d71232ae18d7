//! `--svg`: which of a report's figures its chart shows, and against what.

use super::report::{Report, Row};
use super::svg::{self, Bar, Group, Point, Role, Unit};

/// The shape of a report.
#[derive(Clone, Copy)]
pub enum Kind {
    Copies,
    Stream,
    Layouts,
    Operations,
    Timeline,
    Ciphers,
    Steps,
    Volume,
}

pub struct Chart {
    pub kind: Kind,
    pub title: String,
}

impl Chart {
    pub fn draw(&self, report: &Report, runs: u32) -> String {
        let rows: Vec<_> = report.rows().collect();
        let spread = |count: &str| match runs {
            1 => "One run.".into(),
            _ => format!("The median of {count}{runs} runs; whiskers span all of them."),
        };
        let legend = match self.kind {
            Kind::Timeline => {
                let point = |row: &Row<'_>| Point {
                    seconds: row.number("seconds").unwrap_or_default(),
                    rate: row.number("iops").unwrap_or_default(),
                    phase: encryption(row.label("phase")),
                };
                let legend = "Operations per second; higher is better. Dashed: the mean before the job.";
                return svg::line(&self.title, legend, &rows.iter().map(point).collect::<Vec<_>>());
            }
            Kind::Ciphers => "Longer is better. One run. Faint kernels are not selected.".into(),
            Kind::Steps => format!("Shorter is better; each step has its own scale. {}", spread("up to ")),
            _ => format!("Longer is better. {}", spread("")),
        };
        let group = |rows: &[Row<'_>]| Group {
            heading: self.heading(&rows[0]),
            scale: match self.kind {
                // What follows a comma names a variant of the step.
                Kind::Steps | Kind::Volume => rows[0].label("step").split(',').take(1).collect(),
                _ => String::new(),
            },
            bars: rows.iter().enumerate().map(|(index, row)| self.bar(row, index)).collect(),
        };
        let groups: Vec<_> = rows.chunk_by(|a, b| self.heading(a) == self.heading(b)).map(group).collect();
        svg::bars(&self.title, &legend, &groups)
    }

    fn heading(&self, row: &Row<'_>) -> String {
        match self.kind {
            Kind::Copies => format!("copy {}", row.label("copy")),
            Kind::Ciphers => row.label("cipher").into(),
            _ => row.label("step").into(),
        }
    }

    /// `index` is the row's place in its group.
    fn bar(&self, row: &Row<'_>, index: usize) -> Bar {
        let by_encryption = match row.label("encryption") {
            "(host)" => Role::Aside,
            "off" => Role::Baseline,
            _ => Role::Compared,
        };
        let by_place = if index == 0 { Role::Baseline } else { Role::Compared };
        let (label, role) = match self.kind {
            Kind::Copies => {
                (format!("{}, {}", row.label("by"), encryption(row.label("encryption"))), by_encryption)
            }
            Kind::Stream | Kind::Operations | Kind::Timeline => {
                (encryption(row.label("encryption")), by_encryption)
            }
            Kind::Layouts => (format!("{}, {} members", row.label("layout"), row.label("members")), by_place),
            Kind::Ciphers => match (row.label("kernel"), row.label("selected")) {
                ("(openssl)", _) => ("OpenSSL".into(), Role::Baseline),
                (kernel, "yes") => (kernel.into(), Role::Compared),
                (kernel, _) => (kernel.into(), Role::Aside),
            },
            Kind::Volume if row.label("case").starts_with("qemu") => (row.label("case").into(), Role::Aside),
            Kind::Volume => (row.label("case").into(), by_place),
            Kind::Steps => (row.label("case").into(), row.number("ratio").map_or(Role::Alone, |_| by_place)),
        };

        let [seconds, min, max] = ["seconds", "min", "max"].map(|key| row.number(key).unwrap_or_default());
        let (unit, value, low, high) = if let Some(rate) = row.number("mb_per_s") {
            (Unit::BytesPerSecond, rate, rate * seconds / max, rate * seconds / min)
        } else if let Some(rate) = row.number("seal") {
            (Unit::BytesPerSecond, rate, rate, rate)
        } else if let Some(rate) = row.number("iops") {
            (Unit::OperationsPerSecond, rate, min, max)
        } else if let Some(bytes) = row.number("space") {
            (Unit::Bytes, bytes, bytes, bytes)
        } else {
            (Unit::Seconds, seconds, min, max)
        };
        Bar { label, role, unit, value, low, high }
    }
}

/// A value of the property, for a reader who has no column heading to go by.
fn encryption(label: &str) -> String {
    match label {
        "(host)" => "host file system".into(),
        "recrypt" => label.into(),
        value => super::setting(value),
    }
}

#[cfg(test)]
mod tests {
    use super::super::report::Figure::{Number, Rate, Seconds};
    use super::*;

    #[test]
    fn a_stall_is_drawn_at_its_full_length() {
        let mut report = Report::new(&["seconds", "phase", "iops"]);
        for (seconds, phase, rate) in [(0.0, "off", 90.0), (1.0, "recrypt", 0.0), (3.0, "on", 90.0)] {
            report.push([Number(seconds), phase.into(), Number(rate)]);
        }
        let drawn = Chart { kind: Kind::Timeline, title: String::new() }.draw(&report, 1);
        assert!(drawn.contains("H257.0V330.0H603.0V115.8H776"), "{drawn}");
    }

    #[test]
    fn a_bar_is_compared_with_the_baseline_above_it_and_its_whisker_spans_the_runs() {
        let mut report = Report::new(&["copy", "by", "encryption", "seconds", "min", "max", "mb_per_s"]);
        for (by, encryption, seconds) in [
            ("cp", "(host)", 4.0),
            ("cp-in", "off", 1.0),
            ("cp-in", "on", 2.0),
            ("mount", "off", 4.0),
            ("mount", "on", 5.0),
        ] {
            let [typical, min, max] = [seconds, seconds / 2.0, seconds * 2.0].map(Seconds);
            report.push(["in".into(), by.into(), encryption.into(), typical, min, max, Rate(2e9 / seconds)]);
        }
        let chart = Chart { kind: Kind::Copies, title: "a <b> & c".into() };
        let Bar { low, high, .. } = chart.bar(&report.rows().nth(2).unwrap(), 2);
        assert_eq!((low, high), (5e8, 2e9));

        let drawn = chart.draw(&report, 3);
        let texts = drawn.lines().filter_map(|line| Some(line.strip_suffix("</text>")?.split_once('>')?.1));
        assert_eq!(
            texts.collect::<Vec<_>>().join("|"),
            "a &lt;b&gt; &amp; c|Longer is better. The median of 3 runs; whiskers span all of them.|copy in|\
             cp, host file system|500 MB/s|\
             cp-in, encryption=off|2,000 MB/s|baseline|cp-in, encryption=on|1,000 MB/s|0.50×|\
             mount, encryption=off|500 MB/s|baseline|mount, encryption=on|400 MB/s|0.80×"
        );
    }
}
