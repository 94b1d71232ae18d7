//! The library's errors can be told apart without their text, which names no flag and no command.

use std::fs;
use std::path::Path;

use cenote_store::{Condition, DatasetName, DestroyOptions, Error, Pool, Remedy};

use crate::support::Sandbox;

/// The string literals of some Rust source, outside its comments.
fn literals(source: &str) -> Vec<String> {
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n").replace(r"\\", "").replace("\\\"", "").replace("'\"'", "");
    code.split('"').skip(1).step_by(2).map(Into::into).collect()
}

fn names_flag_or_command(text: &str) -> bool {
    const COMMANDS: &[&str] =
        &["pool", "send", "receive", "recrypt", "snapshot", "mount", "unmount", "zfs", "zpool"];
    let words: Vec<_> = text.split(|it: char| it.is_whitespace() || "'(),;".contains(it)).collect();
    let is_flag =
        |word: &str| word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphabetic);
    let is_quoted =
        |command| [format!("'{command} "), format!("'{command}'")].iter().any(|it| text.contains(it));
    let is_hyphenated =
        |word: &str| word.ends_with("-key") && word != "server-key" || word.starts_with("cp-");
    text.contains("'cenote ")
        || COMMANDS.iter().any(is_quoted)
        || words.iter().any(|word| is_flag(word) || is_hyphenated(word))
}

/// Whether a literal is no message, but a word or a part of a line in the pool's history, which does hold commands.
fn is_no_message(text: &str) -> bool {
    let words = text.split_whitespace().filter(|word| !word.starts_with('-') && !word.contains('{'));
    words.count() <= 1 && !text.starts_with([';', ',', ' ']) && !text.starts_with("use ")
}

fn scan(path: &Path, found: &mut Vec<String>) -> usize {
    // The table of properties holds the command's help on each.
    if ["sim", "tests", "tests.rs", "host_tests.rs", "property/table.rs"].iter().any(|it| path.ends_with(it))
    {
        return 0;
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| scan(&entry.unwrap().path(), found)).sum();
    }
    let texts = literals(&fs::read_to_string(path).unwrap());
    let bad = texts.iter().filter(|text| !is_no_message(text) && names_flag_or_command(text));
    found.extend(bad.map(|text| format!("{}: {text}", path.display())));
    texts.len()
}

#[test]
fn no_message_of_the_library_names_a_flag_or_a_command() {
    for text in [
        "; use -f",
        "use -r",
        "name it with --pool",
        "run 'cenote pool sync'",
        "awaits 'pool scrub'",
        "or use change-key",
    ] {
        assert!(!is_no_message(text) && names_flag_or_command(text), "{text}");
    }
    let mut found = Vec::new();
    let scanned = scan(&Path::new(env!("CARGO_MANIFEST_DIR")).join("store/src"), &mut found);
    assert!(scanned > 500 && found.is_empty(), "{scanned} texts: {found:#?}");
}

fn check_conditions(sandbox: &Sandbox) {
    sandbox.run(
        "cenote create tank/plain/kid; cenote snapshot tank/plain/kid@a; cenote hold keep tank/plain/kid@a",
    );
    let (pool, plain) =
        (Pool::open(sandbox.path("tank.pool")).unwrap(), "tank/plain".parse::<DatasetName>().unwrap());
    let mut options = DestroyOptions::default();
    let error = pool.destroy_dataset(&plain, &options).unwrap_err();
    assert!(
        matches!(&error, Error::Refused { name, reason } if name == "tank/plain" && reason.contains("children"))
    );
    assert_eq!((error.condition(), error.remedy()), (Some(Condition::HasChildren), Some(Remedy::Recurse)));
    assert_eq!(error.details(), ["tank/plain/kid"]);

    options.recursive = true;
    let error = pool.destroy_dataset(&plain, &options).unwrap_err();
    assert_eq!((error.condition(), error.remedy()), (Some(Condition::Held), Some(Remedy::Release)));
    assert_eq!((error.subject(), error.details()), (Some("tank/plain/kid@a"), vec!["keep".into()]));

    let error = pool.create_dataset(&"tank/a/b".parse().unwrap(), &Default::default(), None).unwrap_err();
    assert_eq!((error.condition(), error.remedy()), (None, Some(Remedy::CreateParents)));
    assert_eq!(pool.unmount(&plain.into()).unwrap_err().condition(), Some(Condition::NotMounted));
}

#[test]
fn a_refusal_has_a_condition_and_a_remedy() {
    check_conditions(&Sandbox::with_pool());
}

#[test]
fn a_refusal_from_a_server_has_them_too() {
    Sandbox::with_mount().inspect(check_conditions);
}
