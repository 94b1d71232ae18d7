use aes::{Aes128, Aes192, Aes256};
use aes_gcm::AesGcm;
use ccm::consts::{U12, U16};
use ccm::{AeadInOut, Ccm, KeyInit};
use fastrand::Rng;

use super::{Aead, BATCH_RECORDS, Kernel, MAX_DATA_BYTES, Message};
use crate::format::Cipher;

mod known_answers;

/// A message that owns its bytes.
#[derive(Clone, PartialEq)]
struct Record {
    nonce: [u8; 12],
    aad: Vec<u8>,
    data: Vec<u8>,
    tag: [u8; 16],
}

impl Record {
    fn random(rng: &mut Rng, aad_bytes: usize, data_bytes: usize) -> Self {
        let mut record =
            Self { nonce: [0; 12], aad: vec![0; aad_bytes], data: vec![0; data_bytes], tag: [0; 16] };
        rng.fill(&mut record.nonce);
        rng.fill(&mut record.aad);
        rng.fill(&mut record.data);
        record
    }
}

fn random_key(rng: &mut Rng) -> [u8; 32] {
    std::array::from_fn(|_| rng.u8(..))
}

fn every_kernel(cipher: Cipher, key: &[u8; 32]) -> impl Iterator<Item = Aead> {
    Kernel::available(cipher).into_iter().map(move |kernel| Aead::with_kernel(cipher, key, kernel))
}

/// Runs `action` on the records packed end to end in one buffer, where they are
/// unaligned and a stray write lands in a neighbour.
fn packed<R>(records: &[Record], action: impl FnOnce(&mut [Message<'_>]) -> R) -> (Vec<Record>, R) {
    let mut buffer = records.iter().map(|record| &record.data[..]).collect::<Vec<_>>().concat();
    let mut rest = &mut buffer[..];
    let mut batch: Vec<_> = records
        .iter()
        .map(|record| Message {
            nonce: record.nonce,
            aad: &record.aad,
            data: rest.split_off_mut(..record.data.len()).unwrap(),
            tag: record.tag,
        })
        .collect();
    let result = action(&mut batch);
    let records = batch.iter().map(|message| Record {
        nonce: message.nonce,
        aad: message.aad.to_vec(),
        data: message.data.to_vec(),
        tag: message.tag,
    });
    (records.collect(), result)
}

fn oracle(cipher: Cipher, key: &[u8; 32], plain: &[Record]) -> Vec<Record> {
    fn seal<A: KeyInit + AeadInOut<NonceSize = U12, TagSize = U16>>(key: &[u8], records: &mut [Record]) {
        let aead = A::new_from_slice(key).unwrap();
        for record in records {
            let data = record.data.as_mut_slice().into();
            record.tag = aead.encrypt_inout_detached(&record.nonce.into(), &record.aad, data).unwrap().into();
        }
    }
    let mut records = plain.to_vec();
    match cipher {
        Cipher::Aes128Ccm => seal::<Ccm<Aes128, U16, U12>>(&key[..16], &mut records),
        Cipher::Aes192Ccm => seal::<Ccm<Aes192, U16, U12>>(&key[..24], &mut records),
        Cipher::Aes256Ccm => seal::<Ccm<Aes256, U16, U12>>(key, &mut records),
        Cipher::Aes128Gcm => seal::<AesGcm<Aes128, U12>>(&key[..16], &mut records),
        Cipher::Aes192Gcm => seal::<AesGcm<Aes192, U12>>(&key[..24], &mut records),
        Cipher::Aes256Gcm => seal::<AesGcm<Aes256, U12>>(key, &mut records),
    }
    records
}

fn assert_every_kernel_maps(cipher: Cipher, key: &[u8; 32], plain: &[Record], sealed: &[Record]) {
    for aead in every_kernel(cipher, key) {
        let (ours, ()) = packed(plain, |batch| aead.seal(batch));
        let (opened, authentic) = packed(sealed, |batch| aead.open(batch));
        assert_eq!(authentic.len(), plain.len());
        for (index, record) in plain.iter().enumerate() {
            let case = (&aead, index, record.aad.len(), record.data.len());
            assert!(ours[index] == sealed[index], "sealing {case:?}");
            assert!(authentic[index], "verifying {case:?}");
            assert!(opened[index].data == record.data, "opening {case:?}");
        }
    }
}

/// `shapes` are the lengths of each message's associated data and data.
fn assert_matches_oracle(ciphers: &[Cipher], seed: u64, shapes: impl IntoIterator<Item = (usize, usize)>) {
    let mut rng = Rng::with_seed(seed);
    let plain: Vec<_> = shapes.into_iter().map(|(aad, data)| Record::random(&mut rng, aad, data)).collect();
    for &cipher in ciphers {
        let key = random_key(&mut rng);
        assert_every_kernel_maps(cipher, &key, &plain, &oracle(cipher, &key, &plain));
    }
}

#[test]
fn every_short_length_matches_the_oracle() {
    let shapes = (0..=50).flat_map(|aad| (0..=50).map(move |data| (aad, data)));
    assert_matches_oracle(Cipher::ALL, 1, shapes);
}

/// The GCM kernel takes 32, 16, 8, 4, 2 or 1 blocks at a time. Each key has its own powers.
#[test]
fn every_count_of_blocks_matches_the_oracle() {
    for blocks in 0..=100 {
        let (bytes, others) = (16 * blocks, 16 * (100 - blocks));
        let shapes = [(others, bytes), (others + 15, bytes + 1), (others + 1, bytes + 15)];
        assert_matches_oracle(&[Cipher::Aes192Gcm], blocks as u64, shapes);
    }
}

#[test]
fn every_batch_size_matches_the_oracle() {
    for count in 0..=2 * BATCH_RECORDS + 1 {
        assert_matches_oracle(Cipher::ALL, count as u64, vec![(100, 200); count]);
    }
}

#[test]
fn ragged_batches_match_the_oracle() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let count = if seed == 0 { 400 } else { rng.usize(1..60) };
        let mut length = |max_bits: u32| {
            let bits = rng.u32(..=max_bits);
            rng.usize(..1 << bits)
        };
        assert_matches_oracle(Cipher::ALL, seed, (0..count).map(|_| (length(13), length(15))));
    }
}

#[test]
fn full_records_and_a_short_one_match_the_oracle() {
    let mut shapes = vec![(16, 128 << 10); BATCH_RECORDS + 1];
    shapes.push((16, 1234));
    assert_matches_oracle(&[Cipher::Aes256Ccm, Cipher::Aes192Gcm, Cipher::Aes256Gcm], 2, shapes);
}

#[test]
fn aad_matches_the_oracle_on_both_sides_of_the_long_encoding() {
    let lengths = [0xFEFE, 0xFEFF, 0xFF00, 0xFF01, 0xFF0A, 0xFFFF, 0x1_0000];
    assert_matches_oracle(Cipher::ALL, 3, lengths.map(|aad| (aad, 33)));
}

#[test]
fn the_largest_messages_match_the_oracle() {
    let shapes = [(4 << 20, 5), (16, (8 << 20) + 1)];
    assert_matches_oracle(&[Cipher::Aes256Ccm, Cipher::Aes192Gcm, Cipher::Aes256Gcm], 4, shapes);
}

#[test]
fn only_damaged_messages_are_rejected_and_zeroed() {
    let mut rng = Rng::with_seed(5);
    for &cipher in Cipher::ALL {
        let key = random_key(&mut rng);
        let plain: Vec<_> = (0..120)
            .map(|_| {
                let (aad, data) = (rng.usize(1..100), rng.usize(1..1000));
                Record::random(&mut rng, aad, data)
            })
            .collect();
        let mut sealed = oracle(cipher, &key, &plain);
        let mut intact = vec![true; plain.len()];
        for (index, record) in sealed.iter_mut().enumerate() {
            let field: &mut [u8] = match index % 7 {
                // 7 and 16 are coprime, so each byte of the tag has its turn.
                0 => &mut record.tag[index % 16..][..1],
                1 => &mut record.data,
                3 => &mut record.aad,
                5 => &mut record.nonce,
                _ => continue,
            };
            field[rng.usize(..field.len())] ^= 1 << rng.u8(..8);
            intact[index] = false;
        }
        for aead in every_kernel(cipher, &key) {
            let (opened, authentic) = packed(&sealed, |batch| aead.open(batch));
            assert_eq!(authentic, intact, "{aead:?}");
            for ((opened, plain), &intact) in opened.iter().zip(&plain).zip(&intact) {
                let zeros = vec![0; plain.data.len()];
                assert_eq!(&opened.data, if intact { &plain.data } else { &zeros }, "{aead:?}");
            }
        }
    }
}

#[test]
fn opening_an_overlong_message_rejects_it_alone() {
    let mut rng = Rng::with_seed(6);
    let (cipher, key) = (Cipher::Aes256Ccm, random_key(&mut rng));
    let plain = Record::random(&mut rng, 16, 100);
    let mut sealed = oracle(cipher, &key, std::slice::from_ref(&plain));
    sealed.push(Record::random(&mut rng, 16, MAX_DATA_BYTES + 1));
    let (opened, authentic) = packed(&sealed, |batch| Aead::new(cipher, &key).open(batch));
    assert_eq!(authentic, [true, false]);
    assert_eq!(opened[0].data, plain.data);
    assert!(opened[1].data == vec![0; MAX_DATA_BYTES + 1]);
}

#[test]
#[should_panic(expected = "too long to seal")]
fn sealing_an_overlong_message_panics() {
    let data = &mut vec![0; MAX_DATA_BYTES + 1];
    Aead::new(Cipher::Aes256Ccm, &[0; 32]).seal(&mut [Message {
        nonce: [0; 12],
        aad: &[],
        data,
        tag: [0; 16],
    }]);
}

#[test]
fn debug_output_does_not_depend_on_the_key() {
    for &cipher in Cipher::ALL {
        let [one, other] = [1, 2].map(|byte| format!("{:?}", Aead::new(cipher, &[byte; 32])));
        assert_eq!(one, other);
    }
}

/// No machine has to have every instruction set, so this only says what the other tests have left out.
#[test]
fn kernels_that_this_cpu_cannot_run_are_reported() {
    let built = if cfg!(target_arch = "x86_64") { 4 } else { 1 + usize::from(cfg!(target_arch = "aarch64")) };
    let tested: Vec<_> = Kernel::available(Cipher::Aes256Ccm).into_iter().map(Kernel::name).collect();
    assert!(tested.len() <= built, "{tested:?} are more kernels than this test knows of");
    if tested.len() < built {
        let line = format!("SKIPPED in crypto::aead: of {built} kernels, this CPU runs only {tested:?}\n");
        // The test harness would hide what `eprintln` prints.
        std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    }
}

/// `CENOTE_REQUIRE_KERNEL` names the kernel that must be chosen, so that an emulator without AES fails.
#[test]
fn a_cpu_with_aes_instructions_gets_no_portable_kernel() {
    let required = std::env::var("CENOTE_REQUIRE_KERNEL").ok();
    for cipher in [Cipher::Aes128Ccm, Cipher::Aes192Ccm, Cipher::Aes256Ccm, Cipher::Aes192Gcm] {
        let kernel = Aead::new(cipher, &[0; 32]).kernel();
        assert_eq!(kernel != "portable", aes::hardware_accelerated(), "{cipher} runs as {kernel}");
        required.iter().for_each(|required| assert_eq!(kernel, required, "{cipher}"));
    }
}
