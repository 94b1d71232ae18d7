//! The JSON of `zpool list`, `get` and `status`, as OpenZFS 2.3 has it.

use std::io::{self, Write};

use cenote_store::{Members, PoolStatus, Source};
use clap::Args;
use serde_json::{Map, Value, json};

use super::json::{Numbers, output_version};
use super::pool_status::{LastScan, Report, SCAN_DATE};
use super::pool_vdevs::{self, Vdev};
use crate::commands::pool::parts::Part;
use crate::dialect;
use crate::failure::{Exit, Failure, Result};
use crate::table::Cell;
use crate::text::local_time;

#[derive(Args, Clone, Copy)]
pub struct JsonOptions {
    #[command(flatten)]
    numbers: Numbers,
    /// With -j, list each pool under its guid and not under its name
    #[arg(long, requires = "json", hide = !dialect::is_zfs())]
    json_pool_key_guid: bool,
}

impl JsonOptions {
    /// The document to fill, if the command is to print OpenZFS's JSON.
    pub fn document(self, json: bool, exact: bool) -> Result<Option<Document>> {
        if self.json_pool_key_guid && !dialect::is_zfs() {
            return Err(Failure::new(Exit::Usage, "--json-pool-key-guid applies only to zpool"));
        }
        Ok((json && dialect::is_zfs()).then(|| Document { options: self, exact, pools: Map::new() }))
    }
}

pub struct Document {
    options: JsonOptions,
    exact: bool,
    pools: Map<String, Value>,
}

/// A property's name, value and source.
pub type Row = (String, Cell, Source);

impl Document {
    /// Whether a percentage is to be a bare number.
    pub fn is_exact(&self) -> bool {
        self.exact || self.options.numbers.json_int
    }

    fn value(&self, cell: &Cell) -> Value {
        self.options.numbers.value(cell, self.exact)
    }

    fn number(&self, number: u64) -> Value {
        self.value(&Cell::Number(number))
    }

    fn count(&self, number: u64) -> Value {
        if self.options.numbers.json_int {
            number.into()
        } else {
            pool_vdevs::count(number, self.exact).into()
        }
    }

    fn properties(&self, rows: Vec<Row>) -> Value {
        let property =
            |(name, cell, source): Row| (name, self.options.numbers.property(&cell, &source, self.exact));
        rows.into_iter().filter(|(name, ..)| name != "name").map(property).collect()
    }

    /// Adds a pool, with the keys that every command gives and then its `own`. One that cannot be opened has no `status`.
    fn add(&mut self, tree: &Vdev<'_>, status: Option<&PoolStatus>, mut own: Value) {
        own["name"] = tree.name.as_str().into();
        own["state"] = tree.state.into();
        own["spa_version"] = self.number(5000);
        own["zpl_version"] = self.number(5);
        if let Some(status) = status {
            own["pool_guid"] = self.number(status.guid);
            own["txg"] = self.number(status.txg);
        }
        let guid = status.filter(|_| self.options.json_pool_key_guid).map(|status| status.guid.to_string());
        self.pools.insert(guid.unwrap_or(tree.name.clone()), own);
    }

    /// A vdev under its name, with the keys that `describe` gives it, and with all beneath it. Groups have no guids.
    fn vdev(&self, vdev: &Vdev<'_>, describe: &dyn Fn(&Vdev<'_>) -> Value) -> (String, Value) {
        let mut object = describe(vdev);
        object["name"] = vdev.name.as_str().into();
        object["vdev_type"] = vdev.kind.into();
        object["class"] = "normal".into();
        object["state"] = vdev.state.into();
        match vdev.member {
            Some(member) => {
                object["guid"] = self.number(member.guid);
                object["path"] = member.path.to_string_lossy().into();
            }
            None => object["vdevs"] = vdev.children.iter().map(|child| self.vdev(child, describe)).collect(),
        }
        (vdev.name.clone(), object)
    }

    /// Adds a pool of `list` or `get`. With `verbose`, its groups and members have their properties too.
    pub fn add_properties(
        &mut self,
        tree: &Vdev<'_>,
        status: Option<&PoolStatus>,
        verbose: bool,
        rows_of: impl Fn(Part<'_>) -> Vec<Row>,
    ) {
        let describe = |vdev: &Vdev<'_>| json!({ "properties": self.properties(vdev.part.map(&rows_of).unwrap_or_default()) });
        let mut own = describe(tree);
        own["type"] = "POOL".into();
        if verbose {
            own["vdevs"] = tree.children.iter().map(|child| self.vdev(child, &describe)).collect();
        }
        self.add(tree, status, own);
    }

    fn scan(&self, scan: &LastScan) -> Value {
        let time = |time: i64| -> Value {
            if self.options.numbers.json_int { time.into() } else { local_time(time, SCAN_DATE).into() }
        };
        let mut object = json!({
            "function": if scan.is_resilver { "RESILVER" } else { "SCRUB" },
            "state": if scan.outcome.is_some() { "FINISHED" } else { "SCANNING" },
        });
        if let Some(started) = scan.started {
            object["start_time"] = time(started);
        }
        if let Some(outcome) = scan.outcome {
            object["end_time"] = time(outcome.finished);
            object["processed"] = self.value(&Cell::Bytes(outcome.bytes));
            object["errors"] = self.count(outcome.errors);
        }
        object
    }

    /// Adds a pool of `status`. If `is_flat`, no vdev is within another.
    pub fn add_status(
        &mut self,
        report: &Report<'_>,
        (status, members): (Option<&PoolStatus>, &Members),
        verbose: bool,
        is_flat: bool,
    ) {
        let describe = |vdev: &Vdev<'_>| {
            let mut object = json!({
                "read_errors": self.count(vdev.errors.read),
                "write_errors": self.count(vdev.errors.write),
                "checksum_errors": self.count(vdev.errors.checksum),
            });
            if let Some((allocated, free)) = status.and(vdev.part).and_then(|part| part.space(members)) {
                object["alloc_space"] = self.value(&Cell::Bytes(allocated));
                object["total_space"] = self.value(&Cell::Bytes(allocated + free));
                object["def_space"] = object["total_space"].clone();
            }
            if let (Some(Part::Pool), Some(status)) = (vdev.part, status) {
                object["guid"] = self.number(status.guid);
            }
            object
        };
        let listed = report.tree.walk().into_iter().filter(|(depth, _)| is_flat || *depth == 0);
        let mut vdevs: Map<_, _> = listed.map(|(_, vdev)| self.vdev(vdev, &describe)).collect();
        if is_flat {
            vdevs.values_mut().filter_map(Value::as_object_mut).for_each(|vdev| _ = vdev.remove("vdevs"));
        }
        let mut own = json!({ "vdevs": vdevs });
        if !report.troubles.is_empty() {
            [own["status"], own["action"]] = report.advice().map(|lines| lines.join(" ").into());
        }
        if let Some(scan) = &report.scan {
            own["scan_stats"] = self.scan(scan);
        }
        if let Some(errors) = &report.errors {
            own["error_count"] = self.count(errors.len() as u64);
            if verbose && !errors.is_empty() {
                own["errlist"] = json!(errors);
            }
        }
        self.add(&report.tree, status, own);
    }

    pub fn print(self, command: &str) -> io::Result<()> {
        let version = output_version(&format!("zpool {command}"));
        writeln!(io::stdout(), "{}", json!({ "output_version": version, "pools": self.pools }))
    }
}
