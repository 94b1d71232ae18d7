//! `cenote inspect`: where things lie in a pool's members.

use std::ffi::OsString;

use cenote_store::DatasetName;
use clap::Subcommand;

use crate::context::Context;
use crate::failure::{About, Result, host};
use crate::location::Location;
use crate::table::{Cell, Column, Style, Table, text};

#[derive(Subcommand)]
pub enum Command {
    /// Show a row for each stored piece of a file, in bytes
    Blocks {
        #[command(flatten)]
        style: Style,
        #[arg(value_name = "DATASET[@SNAPSHOT]:/PATH")]
        file: OsString,
    },
    /// Show a row for each copy of each slot of a dataset's key, in bytes
    Slots {
        #[command(flatten)]
        style: Style,
        dataset: String,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        match self {
            Self::Blocks { style, file } => {
                let file = Location::find(context, &file)?;
                blocks(context, &file, style).about("inspect", &file)
            }
            Self::Slots { style, dataset } => slots(context, &dataset, style).about("inspect", &dataset),
        }
    }
}

fn slots(context: &Context, name: &str, style: Style) -> Result {
    let name: DatasetName = name.parse()?;
    let copies = context.pool(&name)?.slot_copies(&name)?;
    let columns = [
        Column::right("slot"),
        Column::left("member"),
        Column::right("member_offset"),
        Column::right("stored"),
    ];
    let mut table = Table::new(style, columns);
    for copy in copies {
        let slot = copy.slot.map_or(Cell::Absent, |number| Cell::Number(number.into()));
        table.row(&[
            slot,
            text(copy.member.display()),
            Cell::Number(copy.member_offset),
            Cell::Number(copy.stored),
        ])?;
    }
    Ok(table.finish()?)
}

fn blocks(context: &Context, file: &Location, style: Style) -> Result {
    let reader = context.unlocked(&file.name)?.read(&file.name)?;
    let columns = [
        Column::right("file_offset"),
        Column::right("length"),
        Column::left("member"),
        Column::right("member_offset"),
        Column::right("stored"),
    ];
    let mut table = Table::new(style, columns);
    let listed = reader.blocks(&file.path, |block| {
        let [file_offset, length, member_offset, stored] =
            [block.file_offset, block.length, block.member_offset, block.stored].map(Cell::Number);
        table.row(&[file_offset, length, text(block.member.display()), member_offset, stored]).map_err(host)
    });
    table.finish()?;
    Ok(listed?)
}
