//! The table of the benchmarks that run whole commands: a row for each step in each case.

use super::measure::{Sample, Summary};
use super::report::{Figure, Report};
use crate::table::Style;

pub struct Steps(pub Report);

impl Steps {
    const LEGEND: &str = "Each step is a whole command on a dataset with encryption=on and a raw key; the cache is warm.\n\
        Times are in seconds. RSS is the peak resident size. RATIO is over the step's first row.\n";

    pub fn begin(style: Style) -> Self {
        Self::with_legend(style, Self::LEGEND)
    }

    pub fn with_legend(style: Style, legend: &str) -> Self {
        super::note(style, legend);
        Self(Report::new(&["step", "case", "seconds", "min", "max", "cpu", "rss", "ratio", "output"]))
    }

    /// The figures up to the ratio.
    pub fn row(step: &str, case: &str, summary: &Summary, ratio: Option<f64>) -> Vec<Figure> {
        vec![
            step.into(),
            case.into(),
            Figure::Seconds(summary.typical.seconds),
            Figure::Seconds(summary.fastest_seconds),
            Figure::Seconds(summary.slowest_seconds),
            Figure::Seconds(summary.typical.cpu_seconds),
            // Work that is done by no command of its own has no such size.
            Some(summary.typical.peak_resident_bytes)
                .filter(|&it| it > 0)
                .map_or(Figure::Absent, Figure::Bytes),
            ratio.map_or(Figure::Absent, Figure::Ratio),
        ]
    }

    fn push(&mut self, step: &str, case: &str, summary: &Summary, ratio: Option<f64>) {
        let mut row = Self::row(step, case, summary, ratio);
        row.push(summary.typical.output_bytes.map_or(Figure::Absent, Figure::Bytes));
        self.0.push(row);
    }

    /// A step that ran once, for the sake of its memory.
    pub fn once(&mut self, step: &str, case: &str, sample: Sample) {
        self.push(step, case, &Summary::of(&[sample]), None);
    }

    /// Steps that ran in several cases, of which the first is the baseline.
    pub fn compare<const STEPS: usize>(
        &mut self,
        steps: [&str; STEPS],
        cases: &[&str],
        summaries: &[[Summary; STEPS]],
    ) {
        for (index, step) in steps.into_iter().enumerate() {
            for (case, summary) in cases.iter().zip(summaries) {
                self.push(step, case, &summary[index], Some(summary[index].over(&summaries[0][index])));
            }
        }
    }
}
