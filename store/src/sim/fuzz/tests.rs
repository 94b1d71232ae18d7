//! Replays the inputs that are kept in `fuzz/`.

use std::path::Path;

use super::{TARGETS, fuzz};

/// Returns how many of the inputs in a directory the store refuses, and how many it accepts.
fn replay(target: &str, directory: &Path) -> [usize; 2] {
    let mut outcomes = [0, 0];
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        // The last line names the input that has failed.
        println!("{}", path.display());
        outcomes[usize::from(fuzz(target, &std::fs::read(path).unwrap()))] += 1;
    }
    outcomes
}

#[test]
fn kept_inputs_cause_only_errors() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz");
    for (target, _) in TARGETS {
        let [refused, accepted] = replay(target, &top.join("corpus").join(target));
        assert!(
            refused > 0 && accepted > 0,
            "{target}: {refused} inputs were refused, and {accepted} accepted"
        );
    }
    for directory in top.join("regressions").read_dir().into_iter().flatten().map(Result::unwrap) {
        replay(directory.file_name().to_str().unwrap(), &directory.path());
    }
}
