//! The disks that `bench volume` compares: shared volumes, and files that `qemu-nbd` serves.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use procfs::process::Process;

use super::Common;
use super::child::{POOL, Target, write_key};
use super::measure::{check_interrupt, output};
use super::mounted::encrypt;
use super::scratch::Scratch;

const START_TIMEOUT: Duration = Duration::from_secs(20);
/// The passphrase of the LUKS image, which holds nothing but noise.
const SECRET: [&str; 2] = ["--object", "secret,id=key,data=benchmark"];

enum Server {
    /// The server of a pool, with the volume that it shares.
    Cenote(Target, String),
    Qemu(Child),
}

/// A disk that is served on a socket until this is dropped.
pub struct Export {
    pub label: String,
    pub socket: PathBuf,
    /// The host's file that holds it.
    pub file: PathBuf,
    server: Server,
}

pub fn has_qemu() -> bool {
    ["qemu-img", "qemu-nbd"].iter().all(|program| output(Command::new(program).arg("--version")).is_ok())
}

/// A path as a value in one of qemu's lists of options, where a comma is doubled.
fn qemu_value(path: &Path) -> io::Result<String> {
    Ok(path.to_str().ok_or_else(|| io::Error::other("qemu takes only paths in UTF-8"))?.replace(',', ",,"))
}

impl Export {
    /// A volume in a pool of its own, so that no other's commits and caches are in its figures.
    pub fn of_volume(
        home: &Scratch,
        common: &Common,
        (name, encryption): (&str, &str),
        [bytes, block_bytes]: [u64; 2],
    ) -> io::Result<Self> {
        let (target, volume) = (Target::create_empty(home, name, common.threads)?, format!("{POOL}/disk"));
        write_key(&target.key_file())?;
        let create = target.command(["create", &format!("-V{bytes}"), &format!("-b{block_bytes}"), &volume]);
        encrypt(&target, create, encryption).run()?;
        let (socket, file) = (home.join(&format!("{name}.sock")), target.file.clone());
        let share = target.command(["share", &volume]).arg(&socket);
        // An interrupted command may have shared it all the same.
        let export = Self {
            label: format!("encryption={encryption}"),
            socket,
            file,
            server: Server::Cenote(target, volume),
        };
        share.run().map(|_| export)
    }

    /// A file in `format`, `raw` or `luks`, served with qemu's defaults.
    pub fn of_qemu(home: &Scratch, format: &str, bytes: u64) -> io::Result<Self> {
        let (file, socket) = (home.join(format), home.join(&format!("{format}.sock")));
        let mut options = format!("driver={format},file.filename={}", qemu_value(&file)?);
        if format == "raw" {
            File::create(&file)?.set_len(bytes)?;
        } else {
            options += ",key-secret=key";
            let mut create = Command::new("qemu-img");
            create.args(["create", "-f", format]).args(SECRET).args(["-o", "key-secret=key,iter-time=200"]);
            output(create.arg(&file).arg(bytes.to_string()))?;
        }
        let mut serve = Command::new("qemu-nbd");
        serve.args(SECRET).arg("--persistent").arg("--socket").arg(&socket).args(["--image-opts", &options]);
        let child = serve.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let export = Self { label: format!("qemu-nbd, {format}"), socket, file, server: Server::Qemu(child) };
        let start = Instant::now();
        while super::nbd::Client::connect(&export.socket).is_err() {
            check_interrupt()?;
            if start.elapsed() > START_TIMEOUT {
                return Err(io::Error::other(format!(
                    "qemu-nbd does not serve '{}'",
                    export.socket.display()
                )));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(export)
    }

    /// The pool of a volume, and its name there.
    pub fn volume(&self) -> Option<(&Target, &str)> {
        if let Server::Cenote(target, volume) = &self.server { Some((target, volume)) } else { None }
    }

    /// The CPU time that its server has taken so far.
    pub fn cpu_seconds(&self) -> io::Result<f64> {
        let id = match &self.server {
            Server::Cenote(target, _) => cenote_store::Pool::open(&target.file)?.server_process()?,
            Server::Qemu(child) => Some(child.id()),
        };
        let id = id.ok_or_else(|| io::Error::other("the pool's server has died"))?;
        let stat =
            Process::new(id.cast_signed()).and_then(|server| server.stat()).map_err(io::Error::other)?;
        Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }

    /// Has its server finish what it does in the background, so that the next arm does not pay for that.
    pub fn settle(&self) -> io::Result<()> {
        let Some((target, volume)) = self.volume() else { return Ok(()) };
        // A snapshot commits all that the server holds.
        ["snapshot", "destroy"]
            .iter()
            .try_for_each(|verb| target.command([verb, &*format!("{volume}@settled")]).run().map(drop))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let _ = match &mut self.server {
            Server::Cenote(target, volume) => {
                target.command(["unshare", volume]).spawn().and_then(|mut it| it.wait())
            }
            Server::Qemu(child) => child.kill().and_then(|()| child.wait()),
        };
    }
}
