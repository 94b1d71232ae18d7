//! What `fips=on` computes with, and what it does with key slots that no cenote would make.

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::process::Command;

use super::{KeyOptions, Pool, PoolOptions};
use crate::crypto::audit::{USES, Use};
use crate::crypto::{ObjectSeal, slots};
use crate::dataset::keyring;
use crate::format::slot::{Backup, Kdf, KdfCost, SlotSet};
use crate::sim::open_volume;
use crate::space::Priority;
use crate::{
    CryptoProvider, DatasetName, DatasetOptions, KeyFormat, Progress, RecryptOptions, Result, ScrubOptions,
    Secret, Setting,
};

const FIPS: &str = "fips=on pbkdf2iters=100000";

fn secret() -> Secret {
    Secret::new("correct horse battery")
}

fn settings(words: &str) -> Result<Vec<Setting>> {
    words.split(' ').map(str::parse).collect()
}

fn create(pool: &Pool, name: &str, words: &str) -> Result<DatasetName> {
    let (name, options) = (name.parse()?, DatasetOptions { settings: settings(words)?, parents: false });
    pool.create_dataset(&name, &options, Some(&secret())).map(|()| name)
}

fn new_pool(path: &Path) -> Result<Pool> {
    Pool::create(path, &"tank".parse()?, &PoolOptions::default(), None)
}

fn replicate(pool: &Pool, snapshot: &str, target: &str) -> Result<()> {
    let (mut stream, progress) = (Vec::new(), Progress::default());
    pool.send(&snapshot.parse()?, &Default::default())?.write_to(&mut stream, &progress)?;
    pool.receive(&target.parse()?, &Default::default(), Cursor::new(stream), &progress, |_| {})
}

/// Does all that takes a key to a dataset that is made with `words`, and returns what that has used.
fn uses_of(words: &str) -> io::Result<BTreeSet<Use>> {
    USES.lock().clear();
    let (directory, progress) = (tempfile::tempdir()?, Progress::default());
    let path = directory.path().join("tank.pool");
    let pool = new_pool(&path)?;
    let top = create(&pool, "tank/top", &format!("{words} dedup=on"))?;

    let (mut writer, contents) = (pool.write(&top)?, b"a record and its twin".repeat(20_000));
    writer.create("/one")?.write_all(&contents)?;
    writer.create("/two")?.write_all(&contents)?;
    writer.rename("/two", "/twin")?;
    writer.commit()?;
    pool.snapshot(&["tank/top@1".parse()?], false, &[])?;
    pool.clone_snapshot(&"tank/top@1".parse()?, &"tank/top/clone".parse()?, &Default::default())?;
    replicate(&pool, "tank/top@1", "tank/replica")?;

    // Once the volume has its log, a flush leaves the write there, and a reader replays it.
    create(&pool, "tank/top/disk", "volsize=1M")?;
    let volume = open_volume(&pool, "tank/top/disk")?;
    for text in [b"first", b"again"] {
        volume.write(0, text).and_then(|()| volume.flush())?;
    }
    let (other, mut image) = (Pool::open(&path)?, Vec::new());
    other.unlock(&top, &secret())?;
    other.read(&"tank/top/disk".parse()?)?.open("/")?.read_to_end(&mut image)?;
    assert!(image.starts_with(b"again"));
    volume.handle.close()?;
    drop((volume, other));

    let (recovery, next) = (Secret::recovery_key().0, Secret::new("another long passphrase"));
    pool.add_key(&top, &recovery, &KeyOptions { is_recovery: true, ..Default::default() })?;
    let backup = pool.backup_key(&top)?;
    pool.change_key(&top, &pool.prove(&top, &secret())?, &next, &KeyOptions::default())?;
    pool.restore_key(&top, &backup, Some(&recovery))?;
    pool.recrypt(&top, &RecryptOptions::default(), Some(&next), &progress)?;
    assert!(pool.erase_after_recrypt(&top, &progress)?);
    assert!(!pool.scrub(&ScrubOptions { decrypt: true, ..Default::default() }, &progress)?.has_damage());
    for name in ["tank/top", "tank/top@1", "tank/top/clone", "tank/replica"] {
        let mut returned = Vec::new();
        pool.read(&name.parse()?)?.open("/twin")?.read_to_end(&mut returned)?;
        assert!(returned == contents, "{name}");
    }

    let chunks = ObjectSeal::keyed(&Secret::new([5; 32]))?.object("head", &[6; 16]);
    assert!(chunks.open_whole(chunks.seal_whole(&contents)) == Some(contents));
    Ok(USES.lock().clone())
}

/// In the validated build, a service that the indicator does not approve panics.
#[test]
fn every_operation_on_a_fips_dataset_is_approved() -> io::Result<()> {
    // The record is the whole process's, so the test runs again in one that it has to itself.
    const ALONE: &str = "CENOTE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let name = "pool::fips_tests::every_operation_on_a_fips_dataset_is_approved";
        let output =
            Command::new(std::env::current_exe()?).args(["--exact", name]).env(ALONE, "").output()?;
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
        return Ok(());
    }
    let services = ["DRBG", "GCM open", "GCM seal", "HKDF", "HMAC", "PBKDF2"].map(Use::Indicated);
    let has_module = CryptoProvider::current().certificate.is_some();
    assert_eq!(uses_of(FIPS)?, services.into_iter().filter(|_| has_module).collect());

    let others = ["Argon2id", "BLAKE3", "aes-256-gcm"].map(Use::Outside).into();
    assert!(uses_of("encryption=on kdfmemory=8M kdfpasses=1")?.is_superset(&others));
    Ok(())
}

#[test]
fn an_argon2id_slot_comes_in_by_neither_a_backup_nor_a_stream() -> io::Result<()> {
    let directory = tempfile::tempdir()?;
    let pool = new_pool(&directory.path().join("tank.pool"))?;
    let name = create(&pool, "tank/top", FIPS)?;
    pool.snapshot(&["tank/top@1".parse()?], false, &[])?;
    let master = pool.master_of(&name)?;
    let kdf = Kdf::Argon2id { cost: KdfCost { memory_kib: 8 << 10, passes: 1 } };
    let slot = slots::wrap(&master, &secret(), KeyFormat::Passphrase, kdf, "")?;
    let set: SlotSet = slots::sign(&master, 2, vec![slot], Vec::new());
    let is_refused = |outcome: Result<()>| outcome.unwrap_err().to_string().contains("admits no Argon2id");

    assert!(is_refused(pool.restore_key(&name, &Backup { sets: vec![set.clone()] }.to_file(), None)));
    let mut txn = pool.begin(Priority::Grow)?;
    keyring::offer(&mut txn, &set).and_then(|()| txn.commit())?;
    assert!(is_refused(replicate(&pool, "tank/top@1", "tank/replica")));
    Ok(())
}
