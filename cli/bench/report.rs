//! A benchmark's results, held until it has cleaned up and then handed to the table printer and the chart.

use std::io;

use super::measure::Summary;
use crate::table::{self, Cell, Column, Style, Table};

pub enum Figure {
    Label(String),
    Seconds(f64),
    /// Bytes per second, shown in millions.
    Rate(f64),
    Ratio(f64),
    /// In a unit that its column or the legend names.
    Number(f64),
    Count(u64),
    Bytes(u64),
    Absent,
}

impl From<&str> for Figure {
    fn from(label: &str) -> Self {
        Self::Label(label.into())
    }
}

impl Figure {
    /// The median time to move `bytes` and its spread, the rate, the CPU time, and the ratios to two baselines.
    pub fn of_transfer(own: &Summary, bytes: u64, plain: Option<&Summary>, host: &Summary) -> [Self; 7] {
        [
            Self::Seconds(own.typical.seconds),
            Self::Seconds(own.fastest_seconds),
            Self::Seconds(own.slowest_seconds),
            Self::Rate(bytes as f64 / own.typical.seconds),
            Self::Seconds(own.typical.cpu_seconds),
            plain.map_or(Self::Absent, |plain| Self::Ratio(own.over(plain))),
            Self::Ratio(own.over(host)),
        ]
    }

    fn cell(&self) -> Cell {
        match *self {
            Self::Label(ref label) => table::text(label),
            Self::Seconds(seconds) => table::text(format_args!("{seconds:.4}")),
            Self::Rate(rate) => table::text(format_args!("{:.1}", rate / 1e6)),
            Self::Ratio(ratio) => table::text(format_args!("{ratio:.3}")),
            Self::Number(number) => table::text(format_args!("{number:.1}")),
            Self::Count(count) => table::text(count),
            Self::Bytes(bytes) => Cell::Bytes(bytes),
            Self::Absent => Cell::Absent,
        }
    }
}

pub struct Report {
    keys: &'static [&'static str],
    rows: Vec<Vec<Figure>>,
}

impl Report {
    pub fn new(keys: &'static [&'static str]) -> Self {
        Self { keys, rows: Vec::new() }
    }

    pub fn push(&mut self, row: impl Into<Vec<Figure>>) {
        self.rows.push(row.into());
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.rows.iter().map(|figures| Row { keys: self.keys, figures })
    }

    pub fn print(&self, style: Style) -> io::Result<()> {
        let columns = self.keys.iter().enumerate().map(|(index, key)| {
            let has_labels = self.rows.iter().any(|row| matches!(row[index], Figure::Label(_)));
            if has_labels { Column::left(key) } else { Column::right(key) }
        });
        let mut table = Table::new(style, columns);
        for row in &self.rows {
            table.row(&row.iter().map(Figure::cell).collect::<Vec<_>>())?;
        }
        table.finish()
    }
}

pub struct Row<'a> {
    keys: &'static [&'static str],
    figures: &'a [Figure],
}

impl Row<'_> {
    fn figure(&self, key: &str) -> &Figure {
        self.keys.iter().position(|own| *own == key).map_or(&Figure::Absent, |index| &self.figures[index])
    }

    /// Empty where the column is missing or holds no label.
    pub fn label(&self, key: &str) -> &str {
        if let Figure::Label(label) = self.figure(key) { label } else { "" }
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        match *self.figure(key) {
            Figure::Seconds(number)
            | Figure::Rate(number)
            | Figure::Ratio(number)
            | Figure::Number(number) => Some(number),
            Figure::Count(number) | Figure::Bytes(number) => Some(number as f64),
            Figure::Label(_) | Figure::Absent => None,
        }
    }
}
