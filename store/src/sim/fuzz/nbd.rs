//! All that an NBD client sends, from its handshake on. The input is those bytes as they are.

use std::net::Shutdown;
use std::sync::{Arc, LazyLock};

use super::specimen::{Running, Specimen, create_dataset};
use super::{connection, prepare};
use crate::engine::Budget;
use crate::format::geometry::Geometry;
use crate::format::layout::Layout;
use crate::nbd::Listener;
use crate::sim::mount::check;
use crate::sim::{Verdict, open_volume};

const NAME: &str = "tank/disk";

static SPECIMEN: LazyLock<Specimen> = LazyLock::new(|| {
    prepare(|| {
        let running = Running::empty(Geometry::with_units(Layout::MIRROR, 1024, 32), 1)?;
        create_dataset(&running.pool, NAME, &["volsize=256K", "volblocksize=4K"])?;
        let volume = open_volume(&running.pool, NAME)?;
        volume.write(6000, &[1; 20_000]).and_then(|()| volume.handle.close())?;
        Ok(running.freeze())
    })
});

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let pool = SPECIMEN.open()?.pool;
    pool.engine.serve_within(Budget(128 << 10));
    let volume = Arc::new(open_volume(&pool, NAME)?);
    let (client, server) = connection(input)?;
    client.shutdown(Shutdown::Write)?;
    let txg = pool.status()?.txg;
    std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &client, &mut std::io::sink()));
        Listener::serve_one(server.into(), volume.clone(), NAME)
    })?;
    volume.handle.close().expect("no client can keep a volume from being committed");
    if pool.status()?.txg == txg {
        return Err("nothing has been written".into());
    }
    check(&pool).expect("no client can harm the pool");
    Ok(())
}
