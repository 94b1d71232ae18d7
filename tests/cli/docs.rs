//! Runs the `sh` and `console` blocks of the README and the docs. docs/testing.md gives the rules.

use std::fs;
use std::path::Path;

use crate::support::{Sandbox, join_private_keyring, noise};

/// A line that has one of these builds, installs, measures or needs privileges, and is left out.
const NOT_RUN: [&str; 5] = ["cargo ", "git clone ", "sudo ", "tests/", "cenote bench "];

/// The user, who answers every prompt and remembers a changed passphrase, and the other host, which is a directory.
const STAND_INS: &str = r#"
export HOME=$PWD
pass() { cat ~/.passphrase 2> /dev/null || echo 'the correct horse'; }
cenote() {
    [ /dev/stdin -ef /dev/null ] || { command cenote "$@"; return; }
    local new="another secret $RANDOM$RANDOM"
    command cenote "$@" <<< "$(pass)"$'\n'"$new" || return
    [ "$1" != change-key ] || echo "$new" > ~/.passphrase
}
ssh() (shift; mkdir -p ~/remote; cd ~/remote; CENOTE_HOME=$PWD/home "$@")
"#;

/// The one file that a page asks its reader to bring.
const DISK_IMAGE: &str = "debian.raw";

#[derive(Default)]
struct Example {
    place: String,
    is_console: bool,
    is_skipped: bool,
    output_varies: bool,
    text: String,
}

fn examples(page: &str, markdown: &str) -> Vec<Example> {
    let (mut found, mut next) = (Vec::new(), Example::default());
    let mut lines = markdown.lines().map(str::trim_start).zip(1..);
    while let Some((line, number)) = lines.next() {
        if let Some(mark) = line.strip_prefix("<!-- test: ").and_then(|rest| rest.strip_suffix(" -->")) {
            match mark.split_once(' ').unwrap_or((mark, "")) {
                ("skip", reason) if !reason.is_empty() => next.is_skipped = true,
                ("output", "varies") => next.output_varies = true,
                _ => panic!("{page}:{number}: unknown mark, or a skip without a reason"),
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
}

/// Runs a page's examples in order, with nothing set up for them, and returns how many there were.
fn follow(page: &str, markdown: &str) -> usize {
    let mut steps: Vec<_> = examples(page, markdown).into_iter().map(|it| (it.split(), it)).collect();
    steps.retain(|((script, _), _)| !script.is_empty());
    let uses = |text: &str| steps.iter().any(|((script, _), _)| script.contains(text));
    if uses("cenote mount") && Sandbox::with_mount().is_none() || uses("load-key") && !join_private_keyring()
    {
        return 0;
    }
    let sandbox = Sandbox::new();
    if uses(DISK_IMAGE) {
        sandbox.write(DISK_IMAGE, noise(1 << 20, 0));
    }
    for ((script, shown), example) in &steps {
        let printed = sandbox.run(&format!("# {}{STAND_INS}{script}", example.place));
        if example.is_console && !example.output_varies {
            assert_eq!(&printed, shown, "{}", example.place);
        }
    }
    steps.len()
}

#[test]
fn the_examples_work() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|page| page.extension().is_some_and(|extension| extension == "md"));
    let mut ran = 0;
    for page in pages.chain([root.join("README.md")]) {
        let name = page.strip_prefix(root).unwrap().display().to_string();
        ran += follow(&name, &fs::read_to_string(&page).unwrap());
    }
    assert!(ran >= 10, "only {ran} examples were found");
}
