//! The one table printer, behind `-H`, `-p` and `-j`.

use std::io::{self, BufWriter, StdoutLock, Write};

use cenote_store::{Property, PropertyValue, format_size};
use clap::{Args, ValueEnum};
use serde_json::Value;

use crate::text::{PROPERTY_DATE, escape, local_time};

/// Rows are aligned this many at a time, so that a listing of any length takes bounded memory.
const BATCH_ROWS: usize = 10_000;

pub type Cell = PropertyValue;

pub fn text(value: impl ToString) -> Cell {
    Cell::Text(value.to_string())
}

#[derive(Args, Clone, Copy, Default)]
pub struct Style {
    /// Print no header, and a tab between fields
    #[arg(short = 'H')]
    pub scripted: bool,
    /// Print exact numbers
    #[arg(short = 'p')]
    pub exact: bool,
    /// Print a JSON array with an object for each row
    #[arg(short = 'j', long)]
    pub json: bool,
}

pub struct Column {
    /// Its name in JSON.
    pub key: String,
    pub heading: String,
    pub is_right_aligned: bool,
}

impl Column {
    pub fn left(key: &str) -> Self {
        Self { key: key.into(), heading: key.to_ascii_uppercase(), is_right_aligned: false }
    }

    pub fn right(key: &str) -> Self {
        Self { is_right_aligned: true, ..Self::left(key) }
    }
}

impl From<&Property> for Column {
    fn from(property: &Property) -> Self {
        Self {
            key: property.to_string(),
            heading: property.heading(),
            is_right_aligned: property.is_numeric(),
        }
    }
}

/// The word that selects a choice on the command line.
pub fn word(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is hidden").get_name().into()
}

/// A cell as people read it, or with `exact` as scripts do.
pub fn show(cell: &Cell, exact: bool) -> String {
    match *cell {
        Cell::Text(ref text) => escape(text).into_owned(),
        Cell::Bytes(bytes) if !exact => format_size(bytes),
        Cell::Bytes(number) | Cell::Number(number) => number.to_string(),
        Cell::Time(seconds) if exact => seconds.to_string(),
        Cell::Time(seconds) => local_time(seconds, PROPERTY_DATE),
        Cell::Ratio(ratio) => format!("{ratio:.2}{}", if exact { "" } else { "x" }),
        Cell::NoLimit => if exact { "0" } else { "none" }.into(),
        _ => "-".into(),
    }
}

fn to_json(cell: &Cell, column: &Column) -> Value {
    match *cell {
        // A fraction comes as text, already rounded, in a column of numbers.
        Cell::Text(ref text) if column.is_right_aligned => {
            text.parse::<f64>().map_or_else(|_| text.as_str().into(), Value::from)
        }
        Cell::Text(ref text) => text.as_str().into(),
        Cell::Bytes(number) | Cell::Number(number) => number.into(),
        Cell::Time(seconds) => seconds.into(),
        Cell::Ratio(ratio) => ((ratio * 100.0).round() / 100.0).into(),
        Cell::NoLimit => 0.into(),
        _ => Value::Null,
    }
}

/// Rows on their way to stdout. A table without rows has no header either.
pub struct Table {
    style: Style,
    columns: Vec<Column>,
    widths: Vec<usize>,
    batch: Vec<Vec<String>>,
    is_empty: bool,
    out: BufWriter<StdoutLock<'static>>,
}

impl Table {
    pub fn new(style: Style, columns: impl IntoIterator<Item = Column>) -> Self {
        let columns: Vec<_> = columns.into_iter().collect();
        let (widths, out) = (vec![0; columns.len()], BufWriter::new(io::stdout().lock()));
        Self { style, columns, widths, batch: Vec::new(), is_empty: true, out }
    }

    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    pub fn row(&mut self, cells: &[Cell]) -> io::Result<()> {
        self.property_row("", cells)
    }

    /// A row whose column `value` holds `property`.
    pub fn property_row(&mut self, property: &str, cells: &[Cell]) -> io::Result<()> {
        let is_first = std::mem::take(&mut self.is_empty);
        if self.style.json {
            write!(self.out, "{}\n  ", if is_first { '[' } else { ',' })?;
            for (index, (column, cell)) in self.columns.iter().zip(cells).enumerate() {
                let opening = if index == 0 { '{' } else { ',' };
                write!(self.out, "{opening}{}:{}", Value::from(column.key.as_str()), to_json(cell, column))?;
                // Many readers of JSON round a number of 64 bits, so each guid is given as a string too.
                if let Cell::Number(guid) = cell
                    && (if column.key == "value" { property } else { &column.key }).ends_with("guid")
                {
                    write!(self.out, ",\"{}_string\":\"{guid}\"", column.key)?;
                }
            }
            return write!(self.out, "}}");
        }
        let fields: Vec<_> = cells.iter().map(|cell| show(cell, self.style.exact)).collect();
        if self.style.scripted {
            return writeln!(self.out, "{}", fields.join("\t"));
        }
        if is_first {
            self.batch.push(self.columns.iter().map(|column| column.heading.clone()).collect());
        }
        self.batch.push(fields);
        if self.batch.len() < BATCH_ROWS { Ok(()) } else { self.write_batch() }
    }

    fn write_batch(&mut self) -> io::Result<()> {
        for row in &self.batch {
            for (width, field) in self.widths.iter_mut().zip(row) {
                *width = field.chars().count().max(*width);
            }
        }
        for row in self.batch.drain(..) {
            for (index, field) in row.iter().enumerate() {
                let (width, is_last) = (self.widths[index], index + 1 == row.len());
                match self.columns[index].is_right_aligned {
                    true => write!(self.out, "{field:>width$}"),
                    false if is_last => write!(self.out, "{field}"),
                    false => write!(self.out, "{field:<width$}"),
                }?;
                self.out.write_all(if is_last { b"\n" } else { b"  " })?;
            }
        }
        Ok(())
    }

    /// Prints the rows so far. More may follow.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write_batch()?;
        self.out.flush()
    }

    pub fn finish(mut self) -> io::Result<()> {
        if self.style.json {
            writeln!(self.out, "{}]", if self.is_empty { '[' } else { '\n' })?;
        }
        self.flush()
    }
}
