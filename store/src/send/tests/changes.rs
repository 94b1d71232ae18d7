//! Comparing a snapshot with a later state.

use super::*;

fn changes(site: &Site, from: &str, to: &str) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    site.pool.diff(&from.parse()?, &to.parse()?, |change| {
        lines.push(format!("{:?} {}", change.kind, change.path.display()));
        Ok(())
    })?;
    Ok(lines)
}

#[test]
fn each_changed_file_is_listed_once() {
    let site = Site::source(ENCRYPTED);
    assert_eq!(
        changes(&site, "tank/a@1", "tank/a@3").unwrap(),
        ["Modified /", "Removed /one", "Modified /two", "Added /five"]
    );
    assert_eq!(changes(&site, "tank/a@3", "tank/a").unwrap(), [""; 0]);
    site.edit("tank/a", |writer| {
        writer.open("four")?.write_all(b"in place").unwrap();
        writer.create_dir("dir")?;
        writer.rename("small", "dir/moved")
    });
    let expected = ["Modified /", "Renamed(\"/dir/moved\") /small", "Modified /four", "Added /dir"];
    assert_eq!(changes(&site, "tank/a@3", "tank/a").unwrap(), expected);
}

#[test]
fn it_takes_the_key_and_an_earlier_snapshot_of_the_dataset_or_its_origin() {
    let site = Site::source(ENCRYPTED);
    site.pool
        .clone_snapshot(&"tank/a@2".parse().unwrap(), &"tank/b".parse().unwrap(), &Default::default())
        .unwrap();
    assert_eq!(changes(&site, "tank/a@1", "tank/b").unwrap(), ["Modified /", "Modified /two", "Added /five"]);
    for to in ["tank/a@1", "tank/b", "tank"] {
        assert_refused(changes(&site, "tank/a@3", to), "not an earlier snapshot");
    }
    assert_refused(changes(&site.copy(), "tank/a@1", "tank/a"), "not available");
}
