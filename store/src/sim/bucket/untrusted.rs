//! A bucket that reads, alters, swaps, loses and puts back objects.

use bytes::Bytes;
use fastrand::Rng;

use super::faults::{begin, files_in_bucket, store};
use super::machine::Machine;
use crate::format::slot::Backup;
use crate::sim::Verdict;
use crate::sim::model::{ROOT, secret};
use crate::sim::mount::read_files;
use crate::sim::rig::noise;
use crate::{DatasetOptions, KeyOptions, Progress, ScrubOptions, Secret};

#[test]
fn a_bucket_key_hides_names_and_properties() -> Verdict<()> {
    for is_keyed in [false, true] {
        let (site, _, pool) = begin(&mut Rng::with_seed(1), 1 << 20, is_keyed)?;
        let options = DatasetOptions { settings: vec!["org:client=Initech".parse()?], ..Default::default() };
        pool.create_dataset(&"tank/payroll".parse()?, &options, None)?;

        for word in ["payroll", "Initech", "first"] {
            assert_eq!(site.service.lock().holds(word.as_bytes()), !is_keyed, "{word}");
        }
        let without = Machine::new(&site, "other").import(|it| (it.read_only, it.key_file) = (true, None));
        assert_eq!(without.is_err_and(|error| error.to_string().contains("needs its bucketkey")), is_keyed);
    }
    Ok(())
}

#[test]
fn an_object_that_is_altered_swapped_cut_or_lost_never_yields_wrong_data() -> Verdict<()> {
    let (rng, mut refusals) = (&mut Rng::with_seed(2), 0);
    for is_keyed in [false, true] {
        let (site, _, pool) = begin(rng, 1 << 20, is_keyed)?;
        ["a", "b"].into_iter().try_for_each(|name| store(&pool, name, &noise(rng, 100_000)))?;
        pool.trim()?;
        let (files, sound) = (files_in_bucket(&site)?, site.service.lock().objects.clone());
        for (key, bytes) in &sound {
            let mut flipped = bytes.to_vec();
            flipped[rng.usize(..bytes.len())] ^= 1;
            let other = rng.choice(sound.values()).cloned();
            for forged in [Some(Bytes::from(flipped)), Some(bytes.slice(..bytes.len() / 2)), other, None] {
                let mut objects = sound.clone();
                objects.remove(key);
                objects.extend(forged.map(|bytes| (key.clone(), bytes)));
                site.service.lock().objects = objects;
                match files_in_bucket(&site) {
                    Ok(found) => assert!(found == files, "{key} has changed the files"),
                    Err(_) => refusals += 1,
                }
            }
        }
    }
    assert!(refusals > 10);
    Ok(())
}

#[test]
fn a_host_that_has_seen_a_generation_refuses_an_older_one() -> Verdict<()> {
    let (site, machine, pool) = begin(&mut Rng::with_seed(3), 1 << 20, true)?;
    let old = site.service.lock().objects.clone();
    store(&pool, "file", &[1])?;
    let follower = Machine::new(&site, "follower");
    drop(follower.import(|it| it.read_only = true)?);
    let new = std::mem::replace(&mut site.service.lock().objects, old.clone());
    let is_refused =
        |outcome: crate::Result<()>| outcome.is_err_and(|it| it.to_string().contains("rolled back"));
    assert!(is_refused(follower.open_pool().map(drop)));
    assert!(is_refused(machine.open_pool().and_then(|pool| store(&pool, "other", &[2]))));

    site.service.lock().objects = new;
    pool.release_bucket()?;
    site.service.lock().objects = old;
    assert!(is_refused(machine.import(|it| it.force = true).map(drop)));
    Ok(())
}

#[test]
fn a_scrub_finds_a_lost_segment_and_restores_it_from_the_cache() -> Verdict<()> {
    let rng = &mut Rng::with_seed(4);
    let (site, _, pool) = begin(rng, 64 << 20, false)?;
    store(&pool, "file", &noise(rng, 500_000))?;
    site.service.lock().objects.retain(|_, bytes| bytes.len() < 400_000);
    assert!(files_in_bucket(&site).is_err_and(|error| error.to_string().contains("missing")));
    assert!(pool.scrub(&ScrubOptions::default(), &Progress::default())?.repaired_bytes >= 500_000);
    assert!(files_in_bucket(&site)? == read_files(&pool, ROOT)?);
    Ok(())
}

#[test]
fn a_removed_key_slot_leaves_the_bucket() -> Verdict<()> {
    let (site, _, pool) = begin(&mut Rng::with_seed(5), 1 << 20, false)?;
    let (name, settings) = ("tank/vault".parse()?, vec!["encryption=on".parse()?, "keyformat=raw".parse()?]);
    let options = DatasetOptions { settings, ..Default::default() };
    pool.create_dataset(&name, &options, Some(&secret()))?;
    let wrapped = Backup::from_file(&pool.backup_key(&name)?)?.sets[0].slots[0].wrapped;
    assert!(site.service.lock().holds(&wrapped));
    let proof = pool.prove(&name, &secret())?;
    let options = KeyOptions { settings: vec!["keyformat=raw".parse()?], label: None, is_recovery: false };
    pool.change_key(&name, &proof, &Secret::new([8; 32]), &options)?;
    assert!(!site.service.lock().holds(&wrapped));
    Ok(())
}

#[test]
fn a_pool_in_a_bucket_refuses_what_only_members_can_do() -> Verdict<()> {
    let (_site, _machine, mut pool) = begin(&mut Rng::with_seed(3), 1 << 20, true)?;
    let new = "other".parse()?;
    for outcome in [
        pool.add_groups(&[(crate::Layout::Single, vec!["absent/extra".into()])], true),
        pool.split(&new, &["link"]).map(drop),
        pool.offline("link"),
        pool.online("link"),
        pool.rename_pool(&new),
    ] {
        let message = outcome.expect_err("it makes no sense").to_string();
        assert!(message.contains("the pool is in a bucket, so"), "{message}");
    }
    Ok(())
}
