//! Compression and deduplication, as a user sees them.

use crate::support::{Sandbox, noise};

const ALLOCATED: &str = "cenote pool get -Hp -o value allocated tank";
const MEGABYTE: u64 = 1 << 20;

/// The bytes by which a script makes the pool grow.
fn growth(sandbox: &Sandbox, script: &str) -> u64 {
    let before = sandbox.number(ALLOCATED);
    sandbox.run(script);
    sandbox.number(ALLOCATED).saturating_sub(before)
}

/// Words that repeat, in an order that does not.
fn prose(length: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    let word =
        |rng: &mut fastrand::Rng| (0..rng.usize(2..10)).map(|_| rng.lowercase()).chain([' ']).collect();
    let words: Vec<String> = (0..500).map(|_| word(&mut rng)).collect();
    std::iter::repeat_with(|| words[rng.usize(..500)].bytes()).flatten().take(length).collect()
}

#[test]
fn each_codec_reports_the_space_that_it_saves_whether_encrypted_or_not() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("prose", prose(2 << 20));
    sandbox.write("noise", noise(1 << 20, 1));
    sandbox.write("dull", vec![7; 2 << 20]);
    let store = |parent: &str, codec: &str, file: &str| {
        let name = format!("tank/{parent}/{codec}-{file}");
        sandbox.run(&format!(
            "cenote create -o compression={codec} {name}; cenote cp-in {file} {name}; cenote cp-out {name}:/{file} - | cmp {file}"
        ));
        let printed = sandbox.run(&format!("cenote get -Hp -o value used,logicalused,compressratio {name}"));
        let figures: Vec<f64> = printed.lines().map(|it| it.trim_end_matches('x').parse().unwrap()).collect();
        let (used, logical, ratio, length) =
            (figures[0], figures[1], figures[2], sandbox.read(file).len() as f64);
        assert!((length..length * 1.01).contains(&logical), "{name}: {printed}");
        // Beside the records there is one node, in two copies.
        assert!((ratio * (used - 8192.0) / length - 1.0).abs() < 0.03, "{name}: {printed}");
        used
    };
    let sizes = ["off", "lz4", "zstd-1", "zstd-19"].map(|codec| store("vault", codec, "prose"));
    assert!(sizes.is_sorted_by(|a, b| a > b), "{sizes:?}");
    assert_eq!(store("plain", "zstd", "prose"), store("vault", "zstd", "prose"));
    assert_eq!(store("plain", "zstd-19", "noise"), store("vault", "off", "noise"));
    store("vault", "zstd", "dull");
}

#[test]
fn records_are_shared_under_one_key_and_never_across_keys() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(4 << 20, 1));
    sandbox.run(
        "cenote set dedup=on tank
         cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/other
         cenote create -o encryption=aes-128-ccm tank/vault/ccm
         cenote create -o compression=zstd tank/vault/child",
    );
    let copy = |name: &str| growth(&sandbox, &format!("cenote cp-in data tank/{name}"));
    let firsts = ["plain", "vault", "other", "vault/ccm"];
    for first in firsts {
        assert!(copy(first) >= 4 * MEGABYTE, "{first}");
    }
    assert_eq!(sandbox.run("cenote pool list -H -o dedupratio"), "1.00x\n");
    sandbox.run("cenote snapshot tank/other@s; cenote clone tank/other@s tank/clone");
    for second in ["plain:/again", "vault/child", "clone:/again", "vault/ccm:/again"] {
        assert!(copy(second) < 4 * MEGABYTE * 3 / 100, "{second}");
    }
    assert_eq!(sandbox.run("cenote pool list -H -o dedupratio"), "2.00x\n");

    sandbox.run("mv key hidden; cenote destroy -R tank/other; cenote rm tank/plain:/data; mv hidden key");
    for file in ["plain:/again", "vault:/data", "vault/child:/data", "vault/ccm:/again"] {
        sandbox.run(&format!("cenote cp-out tank/{file} - | cmp data"));
    }
    sandbox.run("rm key; cenote destroy -r tank/vault; cenote destroy tank/plain");
    assert!(sandbox.number(ALLOCATED) < MEGABYTE / 4);
}

#[test]
fn repeats_within_one_file_are_stored_once() {
    let sandbox = Sandbox::with_pool();
    sandbox.write("data", noise(3 << 17, 1).repeat(64));
    let script = "cenote set dedup=on tank/vault; cenote --threads 4 cp-in data tank/vault";
    assert!(growth(&sandbox, script) < MEGABYTE / 2);
    assert_eq!(
        sandbox.run("cenote cp-out tank/vault:/data - | cmp data; cenote pool list -H -o dedup"),
        "64.00x\n"
    );
}

#[test]
fn duplicates_go_in_any_order_while_dedup_is_toggled() {
    let sandbox = Sandbox::with_pool();
    sandbox.run("cenote set recordsize=16K tank/vault");
    let (empty, mut rng) = (sandbox.number(ALLOCATED), fastrand::Rng::with_seed(5));
    let toggle =
        |rng: &mut fastrand::Rng| format!("cenote set dedup={} tank", ["off", "on", "on"][rng.usize(..3)]);
    let mut files: Vec<usize> = (0..12).collect();
    for file in &files {
        let records: Vec<_> = (0..20).map(|_| noise(16 << 10, rng.u64(..30))).collect();
        sandbox.write(format!("f{file}"), records.concat());
        sandbox.run(&format!("{}; cenote cp-in f{file} tank/vault", toggle(&mut rng)));
    }
    sandbox.run("cenote snapshot tank/vault@all; cenote cp-in f0 tank/vault:/f0");
    rng.shuffle(&mut files);
    while let Some(gone) = files.pop() {
        // Fresh data takes whatever has been freed, rightly or not.
        sandbox.write("fresh", noise(400_000, 100 + gone as u64));
        let destroy = if files.len() == 8 { "cenote destroy tank/vault@all" } else { "" };
        sandbox.run(&format!(
            "{}; cenote rm tank/vault:/f{gone}; {destroy}
             cenote cp-in fresh tank/vault; cenote cp-in fresh tank/plain; cenote pool check tank",
            toggle(&mut rng)
        ));
        let compare = |file| format!("cenote cp-out tank/vault:/f{file} - | cmp f{file}\n");
        sandbox.run(&files.iter().map(compare).collect::<String>());
    }
    sandbox.run("cenote rm tank/vault:/fresh; cenote rm tank/plain:/fresh");
    assert!(sandbox.number(ALLOCATED) < empty + 32 * 1024);
}

#[test]
fn a_full_pool_deletes_shared_records_and_loses_no_capacity() {
    let sandbox = Sandbox::new();
    sandbox.run("cenote pool create -o size=40M -O dedup=on -O recordsize=4K tank");
    let available = || sandbox.number("cenote get -Hp -o value available tank");
    let at_first = available();
    for round in 0..2 {
        sandbox.write("data", noise(at_first as usize * 3 / 4, round));
        sandbox.run("cenote cp-in data tank:/one; cenote cp-in data tank:/two");
        sandbox.write("rest", noise(available() as usize, 10 + round));
        sandbox.run("cenote cp-in rest tank; cenote mkdir tank:/fill");
        sandbox.run(
            "for size in 1M 64K 8K; do
                       while head -c $size /dev/urandom | cenote cp-in - tank:/fill/$RANDOM$RANDOM; do :; done
                     done",
        );
        sandbox.run("cenote rm tank:/one; cenote pool check tank; cenote cp-out tank:/two - | cmp data");
        sandbox.run("cenote rm tank:/two; cenote rm tank:/rest; cenote rm -r tank:/fill");
        assert!(available() + 64 * 1024 > at_first);
    }
}
