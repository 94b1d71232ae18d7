//! Each benchmark at a tiny size: the shape of what it reports, and that it cleans up.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::skip::requires;
use crate::support::{Sandbox, noise, wait_until};

const ARMS: [&str; 5] = ["(host)", "off", "on", "aes-256-ccm", "fips"];

/// The rows of a benchmark, which must chart them and otherwise leave the directory as it found it.
fn rows(sandbox: &Sandbox, arguments: &str) -> Vec<Value> {
    let before = sandbox.run("find . | sort");
    let printed = sandbox.run(&format!(
        "exec 3>&1; notes=$(cenote bench {arguments} --runs 1 -j --svg chart 2>&1 >&3) || echo $notes"
    ));
    let rows: Vec<Value> = serde_json::from_str(&printed).expect(&printed);
    let chart = sandbox.run("cat chart; rm chart");
    assert!(chart.matches("<rect").count() == rows.len() && !chart.contains("NaN"), "{chart}");
    assert_eq!(sandbox.run("find . | sort"), before);
    rows
}

fn labels<'a>(rows: &'a [Value], key: &str) -> Vec<&'a str> {
    rows.iter().map(|row| row[key].as_str().unwrap()).collect()
}

fn is_positive(figure: &Value) -> bool {
    figure.as_f64().is_some_and(|figure| figure > 0.0)
}

#[test]
fn volume_compares_every_step_and_two_clones() {
    let rows = rows(&Sandbox::new(), "volume --size 2M --seconds 0.05");
    // The other rows are qemu-nbd's.
    let own: Vec<_> =
        rows.iter().filter(|row| !row["case"].as_str().unwrap().starts_with("qemu")).cloned().collect();
    requires(own.len() < rows.len(), "qemu-nbd, to compare with");
    assert_eq!(
        labels(&own, "case"),
        [&["encryption=off", "encryption=on"].repeat(3)[..], &["1M", "2M"]].concat()
    );
    assert!(rows.iter().all(|row| is_positive(&row["iops"]) && is_positive(&row["vs_first"])), "{rows:?}");
    assert!(own[..6].iter().all(|row| is_positive(&row["p99"])), "{rows:?}");
}

#[test]
fn copy_prints_the_datasets_and_then_every_arm_in_both_directions() {
    let sandbox = Sandbox::new();
    let printed = sandbox.run("cenote -q bench copy --size 300K --runs 2 --out-dir . --no-mount");
    let datasets = "NAME           PROPERTY    VALUE        SOURCE\n\
                    bench/encr     encryption  on           local\n\
                    bench/encr256  encryption  aes-256-ccm  local\n\
                    bench/fips     encryption  on           local\n\
                    bench/plain    encryption  off          -\n";
    assert!(printed.starts_with(datasets) && printed.contains("cache:  warm"), "{printed}");
    let results = printed.lines().skip_while(|line| !line.starts_with("COPY")).skip(1);
    assert_eq!(results.count(), 2 * ARMS.len(), "{printed}");
    assert_eq!(sandbox.run("ls -A"), "");
}

#[test]
fn copies_of_a_given_file_and_of_small_files_report_against_both_baselines() {
    let sandbox = Sandbox::new();
    sandbox.write("own", noise(200_000, 1));
    for arguments in ["copy --file own --cold", "files --size 280K"] {
        let rows = rows(&sandbox, &format!("{arguments} --out-dir . --no-mount"));
        assert_eq!(labels(&rows, "encryption"), ARMS.repeat(2));
        assert_eq!(labels(&rows, "copy"), [["in"; 5], ["out"; 5]].concat());
        assert!(rows.iter().all(|row| is_positive(&row["seconds"]) && is_positive(&row["vs_host"])));
        for arms in rows.chunks(ARMS.len()) {
            assert!(arms[0]["vs_host"] == 1.0 && arms[1]["vs_off"] == 1.0);
            assert!(arms[1]["unlock"].is_null() && is_positive(&arms[2]["unlock"]));
        }
    }
    assert_eq!(sandbox.read("own"), noise(200_000, 1));
}

#[test]
fn mounted_benchmarks_report_every_arm() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let files = rows(&sandbox, "files --files 20 --out-dir .");
    assert_eq!(labels(&files, "by")[..9], [&["cp"][..], &["cp-in"; 4], &["mount"; 4]].concat());
    assert!(files[5]["vs_off"] == 1.0 && is_positive(&files[17]["seconds"]));
    assert_eq!(labels(&rows(&sandbox, "stream --size 300K --cold"), "encryption"), ARMS.repeat(2));
    let mounts = rows(&sandbox, "mounts --mounts 2 --many 3 --size 1M");
    assert_eq!(
        labels(&mounts, "step"),
        ["mount", "unmount", "snapshot -r", "worst write", "cp-in"].map(|step| [step; 2]).concat()
    );
    assert!(
        labels(&mounts, "case")[..2] == ["2 mounts, 1 process", "3 mounts, 1 process"]
            && is_positive(&mounts[1]["rss"])
    );
    let oltp = rows(&sandbox, "oltp --size 1M --seconds 0.02");
    assert_eq!(labels(&oltp, "encryption"), ARMS);
    assert!(oltp.iter().all(|row| is_positive(&row["iops"]) && row["p50"].as_f64() <= row["p99"].as_f64()));
    let wide = rows(&sandbox, "wide --files 300");
    assert_eq!(labels(&wide, "case"), ["200 directories", "1 directory"].repeat(2));
    assert!(wide.iter().all(|row| is_positive(&row["ratio"])));
    let phases = sandbox.run("cenote bench oltp --size 1M --beside resilver -H 2>/dev/null | cut -f2 | uniq");
    assert_eq!(phases.lines().collect::<Vec<_>>(), ["on", "resilver", "on"]);
}

#[test]
fn ciphers_selects_one_kernel_for_each_suite() {
    let mut rows = rows(&Sandbox::new(), "ciphers");
    assert!(rows.iter().all(|row| is_positive(&row["seal"])));
    rows.retain(|row| row["selected"] == "yes");
    let suites = ["ccm", "gcm"].map(|mode| [128, 192, 256].map(|bits| format!("aes-{bits}-{mode}")));
    assert_eq!(labels(&rows, "cipher"), suites.concat());
}

#[test]
fn an_option_that_a_benchmark_cannot_use_is_refused_or_warned_of() {
    let sandbox = Sandbox::new();
    for option in ["--runs", "--seconds"] {
        let (status, said) =
            sandbox.outcome(&format!("cenote bench oltp --size 1M --beside copy {option} 2"));
        assert!(status == 2 && said.contains(&format!("cannot be used with '{option} <N>'")), "{said}");
    }
    let (status, said) = sandbox.outcome("cenote bench ciphers --runs 1 --size 1M");
    assert!(status == 0 && said.contains("--dir and --size have no effect"), "{said}");
}

#[test]
fn scale_and_snapshots_report_the_time_and_memory_of_each_step() {
    let scale = ["cp-in -r", "cp-out -r", "get all", "cp-out of one file", "cp-in", "cp-out"];
    let snapshots = [
        "snapshot",
        "cp-in of 16K",
        "destroy",
        "list -H",
        "send -i of 1M",
        "diff of 1M",
        "all out",
        "all in",
    ];
    for (arguments, expected) in
        [("scale --files 70 --size 1M", &scale[..]), ("snapshots --snapshots 30 --size 2M", &snapshots)]
    {
        let rows = rows(&Sandbox::new(), arguments);
        assert!(rows.iter().all(|row| is_positive(&row["seconds"]) && row["rss"].as_u64() > Some(1 << 20)));
        let mut steps = labels(&rows, "step");
        steps.dedup();
        assert_eq!(steps, expected);
    }
}

#[test]
fn reduction_reports_space_time_and_memory() {
    let sandbox = Sandbox::new();
    sandbox.run("mkdir own; seq 200000 | tee own/one > own/two");
    let rows = rows(&sandbox, "reduction --corpus own --size 2M --entries 300");
    let space = |at: usize| rows[at]["space"].as_u64().unwrap();
    assert_eq!(rows[7]["step"], "corpus, compression=zstd dedup=on");
    assert!(space(1) > space(3) && space(3) > space(5) && space(5) > space(7));
    assert!(rows[9]["case"] == "second copy" && space(9) < space(8) / 10);
    let cases = ["dedup=off", "dedup=on", "cp-in", "dedup=off", "dedup=on", "pool check", "destroy"];
    assert_eq!(labels(&rows[10..], "case"), cases);
    assert!(rows.iter().all(|row| is_positive(&row["seconds"]) && row["rss"].as_u64() > Some(1 << 20)));
}

#[test]
fn a_benchmark_that_cannot_run_says_why_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    for (script, cause) in [
        ("cenote bench copy --size 1E", "free; choose another directory"),
        ("cenote bench copy --size 1E --svg missing/chart", "cannot write 'missing/chart': "),
        ("cenote bench copy --file .", "is not a regular file"),
        ("cenote bench copy --size 1M --out-dir missing", "'missing': no such file"),
        ("ulimit -f 8192; cenote bench copy --size 16M --out-dir .", "file too large"),
    ] {
        let (status, printed) = sandbox.outcome(script);
        assert!(status == 1 && printed.contains(cause), "{script}: {printed}");
        assert_eq!(sandbox.run("ls -A"), "");
    }
}

#[test]
fn an_interrupted_benchmark_leaves_nothing() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.shell("exec cenote -q bench copy --size 1M --runs 100000 --out-dir .");
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    wait_until("a copy has been made", || sandbox.outcome("ls cenote-bench-*/copy").0 == 0);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(sandbox.run("ls -A"), "");
}

#[test]
fn layouts_reports_whole_and_degraded_pools() {
    let rows = rows(&Sandbox::new(), "layouts --size 600K");
    assert_eq!(
        labels(&rows, "members"),
        ["1 of 1", "2 of 2", "6 of 6", "1 of 1", "2 of 2", "6 of 6", "1 of 2", "4 of 6"]
    );
    assert!(rows.iter().all(|row| is_positive(&row["vs_single"])) && is_positive(&rows[7]["vs_whole"]));
}

#[test]
fn recrypt_reports_against_a_copy_out_and_in() {
    let rows = rows(&Sandbox::new(), "recrypt --size 600K --files 20");
    assert_eq!(labels(&rows, "case"), ["cp-out, cp-in", "recrypt"].repeat(2));
    assert!(rows.iter().all(|row| is_positive(&row["ratio"])));
}

#[test]
fn groups_and_open_compare_their_pools() {
    let sandbox = Sandbox::new();
    let groups = rows(&sandbox, "groups --size 2M --second-dir .");
    assert_eq!(labels(&groups, "case"), ["one group on A", "one group on B", "groups on A and B"].repeat(2));
    let open = rows(&sandbox, "open --size 2M");
    assert_eq!(labels(&open, "case"), ["empty", "2M"].repeat(2));
    assert!(groups.iter().chain(&open).all(|row| is_positive(&row["seconds"])), "{groups:?} {open:?}");
}
