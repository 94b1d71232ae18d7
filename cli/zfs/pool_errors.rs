//! The errors of `zpool`, whose first lines scripts match.

use crate::failure::{Exit, Failure, Parts};
use crate::text::escape;

/// Advice with the commands that a user of `zpool` types.
pub fn respell(advice: &str) -> String {
    advice.replace("'cenote pool ", "'zpool ").replace("'cenote receive ", "'zfs receive ")
}

/// The text between the first two quotes, and what follows them.
fn quoted(cause: &str) -> Option<(&str, &str)> {
    cause.split_once('\'')?.1.split_once('\'')
}

/// OpenZFS's first line, where it differs from cenote's.
fn first_line(Parts { verb, name, cause, .. }: Parts<'_>) -> Option<String> {
    let has = |part: &str| cause.contains(part);
    let about_property =
        |what: &str| Some(format!("cannot {verb} '{name}': property '{}' {what}", quoted(cause)?.0));
    let of_member = |what: &str| Some(format!("cannot {verb} {name}: {what}"));
    let is_of_member =
        ["attach", "detach", "replace", "offline", "online", "clear errors for"].contains(&verb);
    let is_given_members = ["create", "add to", "attach", "replace"].contains(&verb);
    let is_taken = has("is not empty") || has("is already a member") || has("is part of active pool");
    match verb {
        "create" if cause.starts_with("mountpoint '") => Some(cause.into()),
        "unmount" if has("is busy") => Some(format!("cannot unmount '{name}': pool or dataset is busy")),
        _ if has("must begin with a letter") => {
            Some(format!("cannot {verb} '{name}': name must begin with a letter"))
        }
        _ if has("is reserved for a layout") => Some(format!("cannot {verb} '{name}': name is reserved")),
        "resolve path" => Some(format!("cannot resolve path '{name}'")),
        _ if is_given_members && (is_taken || has("has less redundancy")) => {
            Some("invalid vdev specification".into())
        }
        _ if has("needs at least") => {
            let (layout, rest) = cause.split_once(" needs at least ")?;
            let least = rest.split(' ').next()?;
            Some(format!("invalid vdev specification: {layout} requires at least {least} devices"))
        }
        _ if has("is the same file as") => {
            Some(format!("cannot {verb} '{name}': one or more vdevs refer to the same device"))
        }
        "create" if has("'size' must be at least") => {
            Some(format!("cannot create '{name}': one or more devices is less than the minimum size (8M)"))
        }
        "create" if has("pool already exists") => {
            Some(format!("cannot create '{name}': pool already exists"))
        }
        "create" | "import" if has("invalid pool property") => {
            Some(format!("property '{}' is not a valid pool property", quoted(cause)?.0))
        }
        "" if has("invalid pool property") => {
            Some(format!("bad property list: invalid property '{}'", quoted(cause)?.0))
        }
        _ if has("invalid pool property") => {
            Some(format!("cannot {verb} '{name}': invalid property '{}'", quoted(cause)?.0))
        }
        _ if cause.ends_with("' is read-only") && !has("dataset '") => about_property("is readonly"),
        _ if cause.starts_with("the pool is read-only") => {
            Some(format!("cannot {verb} '{name}': pool is read-only"))
        }
        "import" if has("no such pool") => Some(format!("cannot import '{name}': no such pool available")),
        "import" if has("more than one pool") => {
            Some(format!("cannot import '{name}': more than one matching pool"))
        }
        "import" if has("is already imported") => {
            Some(format!("cannot import '{name}': a pool with that name already exists"))
        }
        "import" if has("the pool is FAULTED") => {
            Some(format!("cannot import '{name}': one or more devices is currently unavailable"))
        }
        "open" if has("the pool is FAULTED") => Some(format!("cannot open '{name}': pool is unavailable")),
        "export" | "destroy" if has("is served") || has("in use") || has("is busy") => {
            Some(format!("cannot {verb} '{name}': pool is busy"))
        }
        "split" if has("is not a mirror") => {
            Some(format!("Unable to split {name}: Source pool must be composed only of mirrors"))
        }
        "split" if has("exists already") => Some(format!("Unable to split {name}: pool already exists")),
        _ if !is_of_member => None,
        _ if has("is not a member of") => of_member("no such device in pool"),
        "detach" if has("is the only member") || has("is no copy of") => {
            of_member("only applicable to mirror and replacing vdevs")
        }
        "detach" if has("has no copy") => of_member("no valid replicas"),
        "offline" if has("holds data that no other member") => of_member("no valid replicas"),
        "attach" if has("a raidz group keeps") => of_member("can only attach to mirrors and top-level disks"),
        _ if has("is too small") => of_member("device is too small"),
        _ => of_member(cause),
    }
}

/// OpenZFS's words and exit status for a failure. cenote's own words follow where they say more.
pub fn reword(failure: &Failure) -> (String, u8) {
    let (own, parts) = (respell(&failure.to_string()), failure.parts());
    let text = match first_line(parts) {
        None => own,
        Some(line) if line.ends_with(parts.cause) => [respell(&escape(&line)).as_str()]
            .into_iter()
            .chain(own.lines().skip(1))
            .collect::<Vec<_>>()
            .join("\n"),
        Some(line) => {
            let (line, cause) = (escape(&line), respell(&escape(parts.cause)));
            [&*line, &cause].into_iter().chain(own.lines().skip(1)).collect::<Vec<_>>().join("\n")
        }
    };
    match failure.exit() {
        Exit::Key | Exit::Damage => (text, Exit::Failure as u8),
        exit => (text, exit as u8),
    }
}
