//! The properties of ZFS that cenote does not have.

const BY_OWNER: &str = "it does not count space by user, group or project";

/// Why cenote lacks a property, if ZFS has one of that name.
pub(super) fn reason(name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    let by_owner = |name: &str, measures: &[&str]| {
        let measure = ["user", "group", "project"].iter().find_map(|owner| name.strip_prefix(owner));
        measure.is_some_and(|it| measures.contains(&it.strip_prefix("obj").unwrap_or(it)))
    };
    if let Some((kind, _owner)) = name.split_once('@') {
        return by_owner(kind, &["quota", "used"]).then_some(BY_OWNER);
    }
    Some(match name.as_str() {
        "snapshots_changed" => "it does not record when a snapshot was last destroyed",
        "redact_snaps" => "it has no redacted streams",
        "ivsetguid" => "every block carries its own nonce",
        "jailed" => "it has no jails",
        "direct" | "prefetch" => "caching and reading ahead cannot be set for a dataset",
        "volthreading" => "a volume's threads cannot be set",
        other if other.strip_prefix("default").is_some_and(|it| by_owner(it, &["quota"])) => BY_OWNER,
        _ => return None,
    })
}
