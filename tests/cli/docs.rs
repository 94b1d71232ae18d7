//! Runs the `sh` and `console` blocks of the README and the docs. docs/testing.md gives the rules.

use std::fs;
use std::path::Path;

use crate::support::{Sandbox, join_private_keyring};

/// A line that has one of these builds, installs, measures or needs privileges, and is left out.
const NOT_RUN: [&str; 5] = ["cargo ", "git clone ", "sudo ", "tests/", "cenote bench "];

/// The user, who answers every prompt, and the other host, which is a directory.
const STAND_INS: &str = r#"
export HOME=$PWD; old='the correct horse' new='battery staple'
cenote() {
    if [ /dev/stdin -ef /dev/null ]; then command cenote "$@" <<< "$old"$'\n'"another secret $RANDOM"
    else command cenote "$@"; fi
}
pass() { echo "$old"; }
ssh() (shift; mkdir -p ~/remote; cd ~/remote; CENOTE_HOME=$PWD/home "$@")
"#;

/// What every example may take for granted.
const GIVEN: &str = "
mkdir Documents images src
for file in Documents/letter images/disk src/main.c notes.txt draft.txt report.pdf big.zip; do seq 999 > $file; done
cenote pool create tank
cenote create $ENCRYPTED tank/vault
cenote cp-in notes.txt draft.txt tank/vault
";

#[derive(Default)]
struct Example {
    place: String,
    is_console: bool,
    is_skipped: bool,
    output_varies: bool,
    given: String,
    text: String,
}

fn examples(page: &str, markdown: &str) -> Vec<Example> {
    let (mut found, mut next) = (Vec::new(), Example::default());
    let mut lines = markdown.lines().map(str::trim_start).zip(1..);
    while let Some((line, number)) = lines.next() {
        if let Some(mark) = line.strip_prefix("<!-- test: ").and_then(|rest| rest.strip_suffix(" -->")) {
            match mark.split_once(' ').unwrap_or((mark, "")) {
                ("skip", _) => next.is_skipped = true,
                ("output", "varies") => next.output_varies = true,
                ("given", commands) => next.given.extend([commands, "\n"]),
                _ => panic!("{page}:{number}: unknown mark"),
            }
        } else if let Some(language) = line.strip_prefix("```") {
            let body = lines.by_ref().map(|(line, _)| line).take_while(|&line| line != "```");
            let text = body.flat_map(|line| [line, "\n"]).collect::<String>().replace("\\\n", " ");
            let (place, is_console) = (format!("{page}:{number}"), language == "console");
            let example = Example { place, is_console, text, ..std::mem::take(&mut next) };
            if matches!(language, "sh" | "console") && !example.is_skipped {
                found.push(example);
            }
        }
    }
    found
}

impl Example {
    /// The commands that can run, and what they are shown to print.
    fn split(&self) -> (String, String) {
        let (mut script, mut output, mut is_run) = (String::new(), String::new(), false);
        for line in self.text.lines() {
            let command = if self.is_console { line.strip_prefix("$ ") } else { Some(line) };
            if let Some(command) = command {
                let code = command.split(" # ").next().unwrap();
                is_run =
                    !code.is_empty() && !code.starts_with('#') && !NOT_RUN.iter().any(|it| code.contains(it));
                let mut paths =
                    code.split([' ', '=', '>', '"', '\'']).map(|word| word.trim_start_matches("file://"));
                let escapes = paths.any(|word| word.starts_with('/') && !word.starts_with("/dev/"));
                assert!(!(is_run && escapes), "{}: use a relative path, or skip the block", self.place);
            }
            if is_run {
                if command.is_some() { &mut script } else { &mut output }
                    .extend([command.unwrap_or(line), "\n"]);
            }
        }
        (script, output)
    }

    /// Says whether there was anything that could run here.
    fn run(&self) -> bool {
        let (script, shown) = self.split();
        if script.is_empty()
            || script.contains("cenote mount") && Sandbox::with_mount().is_none()
            || script.contains("load-key") && !join_private_keyring()
        {
            return false;
        }
        let (sandbox, place) = (Sandbox::new(), &self.place);
        let run = |script: &str| sandbox.run(&format!("# {place}\numask 077{STAND_INS}{script}"));
        run(&format!("{GIVEN}{}", self.given));
        if script.contains("cenote pool create tank") {
            run("cenote pool destroy tank");
        }
        let printed = run(&script);
        if self.is_console && !self.output_varies {
            assert_eq!(printed, shown, "{place}");
        }
        true
    }
}

#[test]
fn the_examples_work() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|page| page.extension().is_some_and(|extension| extension == "md"));
    let mut ran = 0;
    for page in pages.chain([root.join("README.md")]) {
        let name = page.strip_prefix(root).unwrap().display().to_string();
        ran += examples(&name, &fs::read_to_string(&page).unwrap()).into_iter().filter(Example::run).count();
    }
    assert!(ran >= 10, "only {ran} examples were found");
}
