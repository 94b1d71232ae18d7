//! What a client says to the pool's server: mutations of what real calls have sent.

use std::io::{Cursor, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::specimen::{
    ENCRYPTED, FILES, Running, Specimen, VOLUME, create_dataset, encrypt, populate, receive, send, store,
};
use super::{Choices, connection, prepare};
use crate::crypto::{SEEDED, Seal};
use crate::engine::Unsealed;
use crate::format::geometry::Geometry;
use crate::format::ids::ObjectId;
use crate::format::layout::Layout;
use crate::server::{Reply, Request, SENT, decode, encode};
use crate::sim::Verdict;
use crate::sim::model::secret;
use crate::{Copier, DestroyOptions, KeyOptions, Pool, Progress, Result, Secret, SendOptions, Serving};

/// A forged job may wait for input that never comes. The client then gives up, which cancels the job.
const PATIENCE: Duration = Duration::from_millis(100);

/// The encoded requests of one call.
type Conversation = Vec<Vec<u8>>;

static RECORDED: LazyLock<(Specimen, Vec<Conversation>)> = LazyLock::new(|| prepare(record));

/// Adding a call changes which one a kept input chooses.
const CALLS: [fn(&Pool) -> Verdict<()>; 20] = [
    |pool| store(pool, FILES, "new", &[1; 5000]),
    edit_files,
    |pool| copy_in(pool, FILES, "copied"),
    |pool| copy_in(pool, VOLUME, "/"),
    |pool| Ok(create_dataset(pool, "tank/new", &["encryption=on", "keyformat=raw", "quota=9M"])?),
    |pool| Ok(pool.set(&VOLUME.parse()?, &["volsize=128K".parse()?, "org:note=new".parse()?])?),
    |pool| Ok(pool.inherit(&FILES.parse()?, &"dedup".parse()?, true)?),
    |pool| Ok(pool.rename(&VOLUME.parse()?, &"tank/b/disk".parse()?, true)?),
    |pool| Ok(pool.snapshot(&["tank/a@3".parse()?], true, &[])?),
    |pool| Ok(pool.rollback(&"tank/a@2".parse()?, &DestroyOptions::default())?),
    |pool| {
        Ok(pool
            .destroy_dataset(&VOLUME.parse()?, &DestroyOptions { recursive: true, ..Default::default() })
            .map(drop)?)
    },
    |pool| Ok(pool.clone_snapshot(&"tank/a@2".parse()?, &"tank/b".parse()?, &Default::default())?),
    |pool| Ok(pool.hold("tag", &"tank/a@1".parse()?, false).and(pool.promote(&"tank/a/clone".parse()?))?),
    |pool| {
        Ok(pool.bookmark(&"tank/a@2".parse()?, &"tank/a#new".parse()?).and(pool.set_size(Some(1 << 30)))?)
    },
    change_keys,
    |pool| Ok(pool.recrypt(&VOLUME.parse()?, &encrypt()?, Some(&secret()), &Progress::default())?),
    |pool| {
        Ok(pool
            .sync()
            .and(pool.trim())
            .and(pool.scrub(&Default::default(), &Progress::default()))
            .map(drop)?)
    },
    |pool| copy_by_stream(pool, "tank/a@1", false),
    |pool| copy_by_stream(pool, "tank/a/secret@1", false),
    |pool| copy_by_stream(pool, "tank/a/disk@2", true),
];

fn edit_files(pool: &Pool) -> Verdict<()> {
    let mut writer = pool.write(&ENCRYPTED.parse()?)?;
    writer.create_dir("new")?;
    writer.open("file")?.set_len(100)?;
    writer.rename("file", "new/file")?;
    writer.remove("small")?;
    writer.remove_all("directory")?;
    Ok(writer.commit()?)
}

fn copy_in(pool: &Pool, dataset: &str, path: &str) -> Verdict<()> {
    let (mut writer, progress, report) = (pool.write(&dataset.parse()?)?, &Progress::default(), &mut |_| {});
    let copy = &mut Copier { recursive: false, no_clobber: false, progress, report };
    writer.copy_from_stream(&mut Cursor::new([1; 9000]), path, copy)?;
    Ok(writer.commit()?)
}

fn change_keys(pool: &Pool) -> Verdict<()> {
    let name = &ENCRYPTED.parse()?;
    let (backup, options) = (
        pool.backup_key(name)?,
        KeyOptions { settings: vec!["keyformat=raw".parse()?], ..Default::default() },
    );
    pool.add_key(name, &Secret::new([8; 32]), &options)?;
    pool.change_key(name, &pool.prove(name, &secret())?, &Secret::new([9; 32]), &options)?;
    Ok(pool.restore_key(name, &backup, Some(&secret()))?)
}

fn copy_by_stream(pool: &Pool, snapshot: &str, replicate: bool) -> Verdict<()> {
    let stream = send(pool, snapshot, &SendOptions { replicate, ..Default::default() })?;
    Ok(receive(pool, "tank/copy", &Default::default(), &stream)?)
}

fn serve(pool: &Pool) -> Result<Serving> {
    // A server's sockets are named after a random number, which must differ from the last server's.
    let seeded = SEEDED.take();
    let serving = pool.serve(Some(16 << 20));
    SEEDED.set(seeded);
    serving
}

fn record() -> Verdict<(Specimen, Vec<Conversation>)> {
    let specimen = populate(Running::empty(Geometry::with_units(Layout::MIRROR, 1024, 32), 1)?)?.freeze();
    let mut conversations = Vec::new();
    for call in CALLS {
        let Running { pool, disks } = specimen.open()?;
        let (serving, client) = (serve(&pool)?, Running::on(disks)?.pool);
        client.unlock(&ENCRYPTED.parse()?, &secret())?;
        SENT.set(Some(Vec::new()));
        call(&client)?;
        conversations.push(SENT.take().filter(|sent| !sent.is_empty()).ok_or("a call has sent nothing")?);
        serving.finish();
    }
    // These would take a kernel or a second socket to record.
    let dataset = (&Unsealed { id: ObjectId::ROOT, seal: Seal::PLAIN, suite: None }).into();
    let others = [
        Request::Open { dataset, snapshot: None, options: Default::default() },
        Request::Attach { name: "tank".into(), directory: "mount".into(), device: 1, group: 0 },
        Request::Select { device: 1 },
        Request::Unshare(ObjectId::ROOT),
        Request::Key(crate::format::ids::KeyId([1; 16])),
        Request::Link,
    ];
    conversations.push(others.iter().map(encode).collect());
    Ok((specimen, conversations))
}

/// Mutates a request, or the message that is encoded within it. Bulk data lies in the middle, and is left alone.
fn forge_request(choices: &mut Choices<'_>, encoded: &mut Vec<u8>) {
    let mut request = decode(encoded).ok().filter(|_| choices.below(8) > 0);
    let inner = match &mut request {
        Some(Request::Call(call)) => &mut call.operation,
        Some(Request::Input(bytes)) => bytes,
        _ => return *encoded = mutate_ends(choices, encoded),
    };
    *inner = mutate_ends(choices, inner);
    *encoded = request.as_ref().map(encode).unwrap_or_default();
}

fn mutate_ends(choices: &mut Choices<'_>, bytes: &[u8]) -> Vec<u8> {
    match bytes.len().checked_sub(2048).map(|_| choices.one_in(2)) {
        Some(true) => [&choices.mutate(&bytes[..64]), &bytes[64..]].concat(),
        Some(false) => [&bytes[..bytes.len() - 255], &choices.mutate(&bytes[bytes.len() - 255..])].concat(),
        None => choices.mutate(bytes),
    }
}

fn next_reply(mut client: &UnixStream) -> Option<Reply> {
    let mut length = [0; 4];
    client.read_exact(&mut length).ok()?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    client.read_exact(&mut body).ok()?;
    // A client parses replies, so it gets a forged one too.
    let _ = decode::<Reply>(&Choices(&body).mutate(&body));
    Some(decode(&body).expect("a server's reply can be decoded"))
}

/// Takes the greeting and a reply to each of `requests`, and returns whether none of them was a failure.
fn listen(mut client: &UnixStream, requests: usize, patience: Option<Duration>) -> bool {
    let _ = client.set_read_timeout(patience);
    let replies = std::iter::from_fn(|| {
        // A job that waits goes on reporting its progress, so the socket's timeout is not enough.
        let start = Instant::now();
        std::iter::from_fn(|| next_reply(client))
            .take_while(|_| patience.is_none_or(|patience| start.elapsed() < patience))
            .find(|reply| !matches!(reply, Reply::Progress(_) | Reply::Notice(_)))
    });
    let successes = replies.take(1 + requests).filter(|reply| !matches!(reply, Reply::Failed(_))).count();
    let _ = (client.shutdown(Shutdown::Write), client.set_read_timeout(None));
    let _ = std::io::copy(&mut client, &mut std::io::sink());
    successes == 1 + requests
}

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let (choices, (specimen, conversations)) = (&mut Choices(input), &*RECORDED);
    let calls = 1 + usize::from(choices.one_in(4));
    let mut requests: Conversation = (0..calls).flat_map(|_| choices.pick(conversations).clone()).collect();
    let patience = (calls > 1 || !choices.0.is_empty()).then_some(PATIENCE);
    choices.repeat(4, |choices| -> Verdict<()> {
        choices.mutate_list(&mut requests, forge_request);
        Ok(())
    })?;
    let answered = requests.iter().filter(|it| !matches!(decode(it), Ok(Request::Input(_)))).count();
    let frames = requests.iter().flat_map(|body| [&(body.len() as u32).to_le_bytes(), &body[..]].concat());

    let pool = specimen.open()?.pool;
    let (serving, (client, server)) = (serve(&pool)?, connection(&frames.collect::<Vec<_>>())?);
    let has_succeeded = std::thread::scope(|scope| {
        let listener = scope.spawn(|| listen(&client, answered, patience));
        serving.answer(server);
        listener.join().expect("the client does not panic")
    });
    serving.finish();
    if has_succeeded { Ok(()) } else { Err("a request has failed".into()) }
}
