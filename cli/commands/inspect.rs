//! `cenote inspect`: where things lie in a pool's members.

use std::ffi::OsString;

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
}

impl Command {
    pub fn run(self, context: &Context) -> Result {
        let Self::Blocks { style, file } = self;
        let file = Location::find(context, &file)?;
        blocks(context, &file, style).about("inspect", &file)
    }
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
