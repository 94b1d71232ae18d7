//! Files on a mount, as programs see them.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{CWD, FallocateFlags, RenameFlags, SeekFrom, XattrFlags};
use rustix::io::Errno;

use crate::skip::skip;
use crate::support::{Sandbox, contains, noise, wait_until};

const RECORD: usize = 128 << 10;

fn create(sandbox: &Sandbox, name: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(true).open(sandbox.path(name)).unwrap()
}

#[test]
fn mounts_are_made_listed_and_refused_by_name() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.transcript(
        "
        $ mkdir other; cenote mount -H | grep $PWD; cenote get -Ho value mountpoint tank/vault tank/plain
        tank/vault\t$PWD/m
        -
        $PWD/m
        $ cenote mount tank/vault other
        cannot mount 'tank/vault': dataset is busy: it is already mounted
        [1]
        $ cenote mount tank/plain m
        cannot mount 'tank/plain': 'm' is busy: something is mounted there, or was until its server died; unmount that first
        [1]
        $ cenote mount tank/plain missing
        cannot mount 'tank/plain': 'missing' does not exist; make the directory first
        [1]
        $ cenote mount tank/plain .
        cannot mount 'tank/plain': '.' holds the pool's file, which the mount would hide
        [1]
        $ cenote mount -o fast tank/plain other
        cannot mount 'tank/plain': 'fast' is not a mount option; see 'cenote mount --help'
        [1]
        $ cenote mount tank/none other
        cannot open 'tank/none': dataset does not exist
        [1]
        $ cd m; cenote unmount tank/vault
        cannot unmount 'tank/vault': dataset is busy: a program has a file open in it, or is working in it
        [1]
        $ cenote umount tank/vault; cenote unmount m
        cannot unmount 'm': not currently mounted
        [1]
        $ head -c 32 /dev/zero > wrong; chmod 600 wrong; cenote --key-file wrong mount tank/vault m
        cannot unlock 'tank/vault': wrong key for 'tank/vault'
        [3]
        ",
    );
}

#[test]
fn a_tree_survives_a_remount_and_is_sealed() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("large", noise(3_000_000, 1));
    sandbox.run(
        "mkdir -p tree/marker-directory; cd tree
         echo marker-contents > small; cp ../large .; ln small hard; ln -s marker-target soft; mkfifo pipe
         truncate -s 5G sparse; echo end >> sparse; chmod 2751 large; touch -d '1960-02-03 04:05:06.789' small
         cd ..; cp -a tree m/; sync m/tree",
    );
    rustix::fs::setxattr(sandbox.path("m/tree/small"), "user.note", b"marker-note", XattrFlags::CREATE)
        .unwrap();
    File::open(sandbox.path("m/tree")).unwrap().sync_all().unwrap();
    assert!(!contains(&sandbox.read("tank.pool"), b"marker-"));

    let describe = |top: &str| {
        sandbox.run(&format!("cd {top}; find . ! -type d -printf '%p %y %m %n %s %T@ %l\\n' | sort; cksum small large; tail -c 4 sparse"))
    };
    let numbers = sandbox.run("ls -i m/tree");
    sandbox.run("cenote unmount m; cenote cp-out -r tank/vault:/tree out; cenote mount tank/vault m");
    assert_eq!(describe("m/tree"), describe("tree"));
    assert_eq!(describe("out"), describe("tree"));
    assert_eq!(sandbox.run("ls -i m/tree"), numbers);
    let mut note = [0; 11];
    rustix::fs::getxattr(sandbox.path("m/tree/hard"), "user.note", &mut note).unwrap();
    assert_eq!(&note, b"marker-note");
}

#[test]
fn renames_obey_their_flags() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("echo a > m/a; mkdir -p m/d/inner m/empty");
    let rename = |from: &str, to: &str, flags| {
        rustix::fs::renameat_with(CWD, sandbox.path(from), CWD, sandbox.path(to), flags)
    };
    assert_eq!(rename("m/a", "m/d", RenameFlags::NOREPLACE), Err(Errno::EXIST));
    assert_eq!(rename("m/empty", "m/d", RenameFlags::empty()), Err(Errno::NOTEMPTY));
    rename("m/a", "m/d/inner", RenameFlags::EXCHANGE).unwrap();
    rename("m/a", "m/empty", RenameFlags::empty()).unwrap();
    let listed =
        sandbox.run("cenote unmount m; cenote mount tank/vault m; cat m/d/inner; stat -c '%n %h' m m/*");
    assert_eq!(listed, "a\nm 4\nm/d 2\nm/empty 2\n");
}

#[test]
fn a_listing_meets_each_entry_that_stays_once() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    (0..3000).for_each(|number| sandbox.write(format!("m/old{number}"), ""));
    let mut met = Vec::new();
    for entry in fs::read_dir(sandbox.path("m")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.starts_with("old") {
            fs::rename(sandbox.path("m").join(&name), sandbox.path("m").join(name.replace("old", "new")))
                .unwrap();
            met.push(name);
        }
    }
    assert_eq!((met.len(), sandbox.number("ls m | grep -c new")), (3000, 3000));
}

#[test]
fn an_unlinked_file_lives_until_it_is_closed() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let (bytes, mut file) = (noise(8 << 20, 2), create(&sandbox, "m/temporary"));
    fs::remove_file(sandbox.path("m/temporary")).unwrap();
    file.write_all(&bytes).unwrap();
    file.sync_all().unwrap();
    let used = || sandbox.number("df -B1 --output=used m | tail -1");
    assert!(used() >= 8 << 20);
    let mut found = vec![0; bytes.len()];
    file.read_exact_at(&mut found, 0).unwrap();
    assert!(found == bytes && file.metadata().unwrap().nlink() == 0);
    drop(file);
    wait_until("its space is back", || used() < 1 << 20);
}

#[test]
fn no_hole_is_reported_over_a_write_that_has_returned() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let file = create(&sandbox, &format!("m/{thread}"));
            scope.spawn(move || {
                for start in (1..40).map(|round| round * 2 * RECORD as u64) {
                    file.write_all_at(b"data", start).unwrap();
                    match rustix::fs::seek(&file, SeekFrom::Data(start - RECORD as u64)) {
                        Err(Errno::INVAL) => return skip("a kernel that passes SEEK_DATA to FUSE"),
                        found => assert_eq!(found, Ok(start)),
                    }
                    assert_eq!(rustix::fs::seek(&file, SeekFrom::Hole(start)), Ok(start + 4));
                }
            });
        }
    });
    let file = File::open(sandbox.path("m/0")).unwrap();
    wait_until("the writers are gone", || rustix::fs::seek(&file, SeekFrom::Hole(0)) == Ok(0));
}

#[test]
fn holes_are_sought_without_failure_on_older_kernels() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("cenote unmount m; setarch --uname-2.6 cenote mount tank/vault m");
    let file = create(&sandbox, "m/sparse");
    for offset in (0..8).map(|number| number << 20) {
        file.write_all_at(b"data", offset).unwrap();
        assert_eq!(rustix::fs::seek(&file, SeekFrom::Data(offset)), Ok(offset));
        assert!(rustix::fs::seek(&file, SeekFrom::Hole(offset)).unwrap() >= offset + 4);
    }
}

#[test]
fn an_open_file_has_blocks_for_what_was_written() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let mut file = create(&sandbox, "m/open");
    for round in 1..=3 {
        file.write_all(&noise(300_000, round)).unwrap();
        assert!(file.metadata().unwrap().blocks() > 0);
        sandbox.run("tar -cS -C m open | tar -xO | cmp - m/open");
        wait_until("its blocks are counted", || file.metadata().unwrap().blocks() * 512 >= round * 300_000);
    }
}

#[test]
fn df_counts_files() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let used = || sandbox.number("df --output=iused m | tail -1");
    assert_eq!(used(), 1);
    sandbox.run("mkdir m/d; touch m/d/{1..20}; ln m/d/1 m/link; cenote cp-in key tank/vault");
    assert_eq!(used(), 23);
    sandbox.run("rm m/d/1?; cenote unmount m; cenote mount tank/vault m");
    assert_eq!(used(), 13);
}

#[test]
fn a_copy_out_of_a_snapshot_shares_its_records() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.write("m/large", noise(8 << 20, 1));
    sandbox.run("cenote snapshot tank/vault@s; rm m/large; df m");
    let allocated = || sandbox.number("cenote ls tank/vault > /dev/null; cenote pool list -Hpo allocated");
    let before = allocated();
    sandbox.run("cp m/.snapshots/s/large m/restored");
    assert!(allocated() < before + (1 << 20));
    sandbox.run("cenote destroy tank/vault@s; cenote unmount m; cenote cp-out tank/vault:/restored .");
    assert!(sandbox.read("restored") == noise(8 << 20, 1));
}

#[test]
fn every_order_of_changes_to_a_file_gives_the_model() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let (original, half) = (noise(4 * RECORD, 3), RECORD / 2);
    sandbox.write("m/source", &original);
    let source = File::open(sandbox.path("m/source")).unwrap();
    let orders = (0..256usize)
        .map(|code| [0, 2, 4, 6].map(|shift| code >> shift & 3))
        .filter(|order| (0..4).all(|step| order.contains(&step)));
    let mut models = Vec::new();
    for (number, order) in orders.enumerate() {
        let (name, mut model) = (format!("m/{number}"), noise(3 * RECORD + 100, 4));
        let mut file = create(&sandbox, &name);
        file.write_all(&model).unwrap();
        let put = |model: &mut Vec<u8>, at: usize, bytes: &[u8]| {
            model.resize(model.len().max(at + bytes.len()), 0);
            model[at..][..bytes.len()].copy_from_slice(bytes);
        };
        for step in order {
            match step {
                0 => file.set_len(3 * half as u64).map(|()| model.resize(3 * half, 0)).unwrap(),
                1 => {
                    rustix::fs::fallocate(
                        &file,
                        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                        half as u64,
                        2 * RECORD as u64,
                    )
                    .unwrap();
                    model.iter_mut().skip(half).take(2 * RECORD).for_each(|byte| *byte = 0);
                }
                2 => {
                    let copied = rustix::fs::copy_file_range(
                        &source,
                        Some(&mut 0),
                        &file,
                        Some(&mut (RECORD as u64)),
                        2 * RECORD,
                    );
                    put(&mut model, RECORD, &original[..copied.unwrap()]);
                }
                _ => file
                    .write_all_at(&[7; 9000], 2 * RECORD as u64 - 10)
                    .map(|()| put(&mut model, 2 * RECORD - 10, &[7; 9000]))
                    .unwrap(),
            }
        }
        assert!(sandbox.read(&name) == model, "{order:?}");
        models.push((name, model));
    }
    drop(source);
    sandbox.run("cenote unmount m; cenote mount tank/vault m");
    assert!(models.len() == 24 && models.iter().all(|(name, model)| sandbox.read(name) == *model));
}

#[test]
fn a_range_copy_shares_records_under_one_key_only() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    let bytes = noise(16 << 20, 5);
    sandbox.write("m/original", &bytes);
    let allocated = || {
        sandbox.number("cenote unmount m; cenote pool list -Hpo allocated tank; cenote mount tank/vault m")
    };
    let before = allocated();
    fs::copy(sandbox.path("m/original"), sandbox.path("m/copy")).unwrap();
    assert!(allocated() < before + (1 << 20));

    sandbox.run("mkdir p; cenote mount tank/plain p");
    fs::copy(sandbox.path("m/copy"), sandbox.path("p/copy")).unwrap();
    sandbox.run("rm m/original; cenote unmount p; cmp m/copy <(cenote cp-out tank/plain:/copy -)");
    assert!(allocated() > before + (15 << 20) && sandbox.read("m/copy") == bytes);
}

#[test]
fn a_full_pool_or_quota_reaches_the_program_and_removing_works() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run("cenote unmount m; cenote pool set size=64M tank; cenote mount tank/vault m");
    let fill = |bytes: u64| {
        let mut file = create(&sandbox, "m/fill");
        let written = file.write_all(&noise(bytes as usize, bytes));
        written.and_then(|()| file.sync_all()).map_err(|error| Errno::from_io_error(&error).unwrap())
    };
    let available = || sandbox.number("df -B1 --output=avail m | tail -1");
    let at_first = available();
    for _ in 0..2 {
        assert_eq!(fill(80 << 20), Err(Errno::NOSPC));
        sandbox.run("rm m/fill");
        wait_until("the space is back", || available() > at_first - (1 << 20));
        assert_eq!(fill(available()), Ok(()));
    }
    sandbox.run("rm m/fill; df m; cenote set refquota=4M tank/vault");
    assert_eq!(fill(6 << 20), Err(Errno::DQUOT));
    sandbox.transcript(
        "
        $ head -c 6M /dev/urandom > six; cp six m/copied 2>&1 | grep -q 'Disk quota exceeded'; echo ${PIPESTATUS[@]}
        1 0
        $ cat /dev/urandom 2>&1 > m/endless | grep 'Disk quota exceeded' > /dev/null; echo ${PIPESTATUS[@]}
        1 0
        ",
    );
    // Another command's look at the file must not take the error from its writer.
    let mut open = create(&sandbox, "m/fill");
    let written = open.write_all(&noise(6 << 20, 0));
    sandbox.run("cenote ls tank/vault");
    assert_eq!(written.and_then(|()| open.sync_all()).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    sandbox.run("cenote set readonly=on tank/vault");
    assert_eq!(sandbox.outcome("touch m/new").1, "touch: cannot touch 'm/new': Read-only file system\n");
}

#[test]
fn a_file_that_holds_the_stored_form_of_another_reads_as_itself() {
    let Some(sandbox) = Sandbox::with_mount() else { return };
    sandbox.run(
        "cenote set compression=zstd tank/plain; seq 20000 > text; cenote cp-in text tank/plain
         read -r _ _ _ offset length < <(cenote inspect blocks -H tank/plain:/text)
         dd if=tank.pool of=stored iflag=skip_bytes,count_bytes skip=$offset count=$length status=none
         cenote set compression=off tank/plain; cenote cp-in stored tank/plain
         mkdir p; cenote mount tank/plain p; cmp text p/text; cmp stored p/stored",
    );
}
