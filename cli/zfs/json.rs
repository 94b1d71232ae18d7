//! The JSON of OpenZFS 2.3: its envelope, and how it gives values and their sources.

use std::io::{self, BufWriter, StdoutLock, Write};

use cenote_store::{Entry, Error, Name, Property, Source};
use clap::Args;
use serde_json::{Value, json};

use crate::dialect;
use crate::table::{Cell, Style, show};

#[derive(Args, Clone, Copy, Default)]
pub struct Numbers {
    /// With -j, give numbers as integers and not as strings
    #[arg(long, requires = "json", hide = !dialect::is_zfs())]
    pub json_int: bool,
}

impl Numbers {
    pub fn value(self, cell: &Cell, exact: bool) -> Value {
        match cell {
            Cell::Bytes(number) | Cell::Number(number) if self.json_int => (*number).into(),
            Cell::Time(seconds) if self.json_int => (*seconds).into(),
            Cell::NoLimit if self.json_int => 0.into(),
            Cell::Text(text) => text.as_str().into(),
            cell => show(cell, exact || self.json_int).into(),
        }
    }

    pub fn property(self, cell: &Cell, source: &Source, exact: bool) -> Value {
        let (kind, data) = match source {
            Source::None => ("NONE".into(), "-"),
            Source::Inherited(from) => ("INHERITED".into(), from.as_str()),
            source => (source.to_string().to_uppercase(), "-"),
        };
        json!({ "value": self.value(cell, exact), "source": { "type": kind, "data": data } })
    }

    /// A dataset, snapshot or bookmark of `list` or `get`, under its name.
    pub fn dataset(
        self,
        entry: &Entry<'_>,
        shown: &[(&Property, Cell, Source)],
        exact: bool,
    ) -> Result<Member, Error> {
        let (name, own) = (entry.name(), |name: &str| Ok::<_, Error>(entry.get(&name.parse()?)?.0));
        let properties = shown.iter().filter(|(property, ..)| property.name() != "name");
        let properties =
            properties.map(|(property, cell, source)| (property.name(), self.property(cell, source, exact)));
        let mut object = json!({
            "name": name.to_string(), "type": show(&own("type")?, true).to_uppercase(), "pool": name.dataset().pool(),
            "createtxg": self.value(&own("createtxg")?, true), "properties": properties.collect::<Value>(),
        });
        if let Name::Snapshot(snapshot) = name {
            object["dataset"] = snapshot.dataset().as_str().into();
            object["snapshot_name"] = snapshot.short().into();
        }
        Ok((name.to_string(), object))
    }
}

/// An object, and the key that it is listed under.
pub type Member = (String, Value);

pub fn output_version(command: &str) -> Value {
    json!({ "command": command, "vers_major": 0, "vers_minor": 1 })
}

/// A command's output, whose members are printed as they come and in that order.
pub struct Document {
    /// What precedes the first member, until that has been printed.
    opening: Option<String>,
    out: BufWriter<StdoutLock<'static>>,
}

impl Document {
    /// `None` unless the command is to print OpenZFS's JSON. The members go under `key`.
    pub fn begin(command: &str, key: &str, style: Style) -> Option<Self> {
        (style.json && dialect::is_zfs()).then(|| Self {
            opening: Some(format!("{{\"output_version\":{},\"{key}\":{{", output_version(command))),
            out: BufWriter::new(io::stdout().lock()),
        })
    }

    pub fn add(&mut self, (key, object): &Member) -> io::Result<()> {
        write!(
            self.out,
            "{}{}:{object}",
            self.opening.take().as_deref().unwrap_or(","),
            Value::from(key.as_str())
        )
    }

    pub fn finish(mut self) -> io::Result<()> {
        writeln!(self.out, "{}}}}}", self.opening.unwrap_or_default())?;
        self.out.flush()
    }
}
