//! Help, completions and manual pages.

use crate::support::Sandbox;

#[test]
fn help_ends_with_examples() {
    Sandbox::new().transcript(
        "
        $ cenote pool check -h | tail -2
        Examples:
          cenote pool check tank
        $ cenote help dataset create | grep -c '^Properties:\\|^  cenote dataset create '
        6
        $ [ \"$(cenote version)\" = \"$(cenote --version)\" ]
        ",
    );
}

#[test]
fn bash_completes_commands_and_options() {
    let sandbox = Sandbox::new();
    sandbox.run("cenote completions bash > script; for shell in zsh fish; do cenote completions $shell | grep load-key; done");
    for (words, expected) in [("pool scr", "scrub\n"), ("cp-in --sta", "--stats\n")] {
        let call =
            r#"COMP_CWORD=2; _cenote cenote "${COMP_WORDS[2]}" "${COMP_WORDS[1]}"; echo "${COMPREPLY[@]}""#;
        assert_eq!(sandbox.run(&format!(". ./script; COMP_WORDS=(cenote {words}); {call}")), expected);
    }
}

#[test]
fn every_page_that_the_manual_refers_to_is_written() {
    Sandbox::new().transcript(
        r"
        $ cenote man --dir pages/man1 && cd pages/man1 && cenote man | cmp - cenote.1
        $ cd pages/man1; sed -n 's/\\//g; s/^\(cenote-.*\)(1)$/\1.1/p' * | sort | diff - <(ls cenote-*)
        $ cenote man pool check | tail -4
        .SH EXAMPLES
        .nf
        cenote pool check tank
        .fi
        $ cenote man pool nope
        cannot describe 'pool nope': no such command
        [2]
        ",
    );
}
