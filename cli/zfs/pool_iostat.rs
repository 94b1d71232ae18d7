//! The table of `zpool iostat`.

use std::io::{self, Write};

use super::pool_vdevs::count;
use crate::table::{Cell, Style, show};

/// Prints reports under one heading, or each under its own if they show groups and members.
pub struct Printer {
    pub style: Style,
    pub verbose: bool,
    pub has_one_heading: bool,
    pub is_first: bool,
}

impl Printer {
    /// Prints one report, which has for each pool rows of a name and six figures.
    pub fn print(&mut self, pools: &[Vec<Vec<Cell>>]) -> io::Result<()> {
        let Style { scripted, exact, .. } = self.style;
        let field = |cell: &Cell| match cell {
            Cell::Number(number) | Cell::Bytes(number @ 0) => count(*number, exact),
            cell => show(cell, exact),
        };
        let fields = |row: &Vec<Cell>| row.iter().map(field).collect::<Vec<_>>();
        let mut out = io::stdout().lock();
        if scripted {
            return pools.iter().flatten().try_for_each(|row| writeln!(out, "{}", fields(row).join("\t")));
        }
        let names = pools.iter().flatten().map(|row| field(&row[0]).chars().count());
        let (width, each) = (names.fold(10, usize::max), if exact { 15 } else { 5 });
        let line = |name: &str, figures: &[String]| {
            figures.iter().fold(format!("{name:width$}"), |line, figure| format!("{line}  {figure:>each$}"))
        };
        let rule = line(&"-".repeat(width), &vec!["-".repeat(each); 6]);
        if std::mem::take(&mut self.is_first) || (self.verbose && !self.has_one_heading) {
            let pair = 2 * each + 2;
            writeln!(
                out,
                "{:width$}  {:^pair$}  {:^pair$}  {:^pair$}",
                "", "capacity", "operations", "bandwidth"
            )?;
            let headings = ["alloc", "free", "read", "write", "read", "write"].map(String::from);
            writeln!(out, "{}\n{rule}", line("pool", &headings))?;
        }
        for (at, rows) in pools.iter().enumerate() {
            rows.iter().map(fields).try_for_each(|row| writeln!(out, "{}", line(&row[0], &row[1..])))?;
            if self.verbose || (at > 0 && at + 1 == pools.len()) {
                writeln!(out, "{rule}")?;
            }
        }
        Ok(())
    }
}
