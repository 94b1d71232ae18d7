//! `cenote install`: the links and units that tie cenote into a system. It touches no file that it did not make.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::{Args, ValueEnum};

use crate::context::Context;
use crate::failure::{About, Exit, Failure, Result};
use crate::text::{self, escape};
use crate::{mount, output, units, zfs};

/// Where OpenZFS's programs may be, although a user's `PATH` leaves these out.
const SYSTEM_PROGRAMS: [&str; 3] = ["/sbin", "/usr/sbin", "/usr/local/sbin"];

const HELP: &str = "\
Where they go:
  links     /usr/local/sbin, or with --user ~/.local/bin
  helpers   /sbin, the only place where mount(8) looks
  mount-zfs /sbin
  units     /etc/systemd/system, or with --user ~/.config/systemd/user";

#[derive(Args)]
#[command(after_help = HELP)]
pub struct Command {
    /// Remove what an earlier install has made
    #[arg(long)]
    remove: bool,
    /// Install for this user alone
    #[arg(long)]
    user: bool,
    /// Put the files in this directory, and not in the usual one
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Where cenote will be when they run it [default: where it is now]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    #[arg(required = true, value_name = "PART")]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// zfs and zpool, under which names cenote answers as OpenZFS does
    Links,
    /// mount.cenote and its kin, which make fstab, mount(8) and umount(8) work
    Helpers,
    /// mount.zfs, for lines of fstab and tools that give the type zfs
    MountZfs,
    /// The systemd units that mount, share and scrub
    Units,
}

/// One file to install.
struct Item {
    path: PathBuf,
    /// A unit's text. Without one it is a link to the program.
    text: Option<String>,
}

/// Whether a path is a link to this program, or to another copy of cenote.
fn is_own_link(path: &Path, program: &Path) -> bool {
    path.read_link().is_ok_and(|target| target == program || target.ends_with("cenote"))
}

impl Item {
    fn exists(&self) -> bool {
        self.path.symlink_metadata().is_ok()
    }

    fn is_own(&self, program: &Path) -> bool {
        match self.text {
            None => is_own_link(&self.path, program),
            Some(_) => {
                self.path.symlink_metadata().is_ok_and(|file| file.is_file())
                    && fs::read(&self.path).is_ok_and(|text| text.starts_with(units::MARK.as_bytes()))
            }
        }
    }

    fn write(&self, directory: &Path, program: &Path) -> io::Result<()> {
        let Some(text) = &self.text else {
            let link = tempfile::Builder::new()
                .make_in(directory, |path| std::os::unix::fs::symlink(program, path))?;
            link.persist(&self.path)?;
            return output::sync_name(&self.path);
        };
        output::replace(&self.path, text.as_bytes())
    }
}

/// A `zfs` or `zpool` that is not cenote, and that the links could hide.
fn find_openzfs(program: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(SYSTEM_PROGRAMS.map(PathBuf::from));
    directories
        .flat_map(|directory| zfs::Program::NAMES.map(|name| directory.join(name)))
        .find(|path| path.is_file() && !is_own_link(path, program))
}

/// Whether `systemctl enable` has linked to a unit from the directory that it is in.
fn is_enabled(directory: &Path, unit: &Item) -> bool {
    let entries = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut wants = entries.filter(|path| path.extension().is_some_and(|extension| extension == "wants"));
    wants.any(|wants| wants.join(unit.path.file_name().unwrap_or_default()).is_symlink())
}

impl Command {
    pub fn run(&self, context: &Context) -> Result {
        let program = self.program.as_ref().map_or_else(env::current_exe, std::path::absolute)?;
        for &part in &self.parts {
            let name = part.to_possible_value().expect("no part is skipped");
            context.check(match self.remove {
                true => self.uninstall(part, &program).about("remove", name.get_name()),
                false => self.install(context, part, &program).about("install", name.get_name()),
            });
        }
        Ok(())
    }

    fn systemctl(&self) -> &'static str {
        if self.user { "systemctl --user" } else { "systemctl" }
    }

    fn directory(&self, part: Part) -> Result<PathBuf> {
        let home = || env::home_dir().ok_or_else(|| Failure::other("there is no home directory; use --dir"));
        let config = env::var_os("XDG_CONFIG_HOME").filter(|value| !value.is_empty());
        Ok(match (&self.dir, part, self.user) {
            (_, Part::Helpers | Part::MountZfs, true) => {
                return Err(Failure::new(
                    Exit::Usage,
                    "mount(8) runs no helpers of a user's; leave out --user",
                ));
            }
            (Some(directory), ..) => directory.clone(),
            (None, Part::Links, false) => "/usr/local/sbin".into(),
            (None, Part::Links, true) => home()?.join(".local/bin"),
            (None, Part::Helpers | Part::MountZfs, false) => "/sbin".into(),
            (None, Part::Units, false) => "/etc/systemd/system".into(),
            (None, Part::Units, true) => config
                .map_or_else(|| home().map(|home| home.join(".config")), |it| Ok(it.into()))?
                .join("systemd/user"),
        })
    }

    fn items(&self, part: Part, directory: &Path, program: &Path) -> Result<Vec<Item>> {
        let link = |name: &&str| Item { path: directory.join(name), text: None };
        let unit = |(name, text)| Item { path: directory.join(name), text: Some(text) };
        Ok(match part {
            Part::Links => zfs::Program::NAMES.iter().map(link).collect(),
            Part::Helpers => mount::Helper::NAMES.iter().map(link).collect(),
            Part::MountZfs => vec![link(&mount::Helper::ZFS_NAME)],
            Part::Units => units::all(self.user, program)?.into_iter().map(unit).collect(),
        })
    }

    /// Installs all of a part's files, or none if any would take another's place.
    fn install(&self, context: &Context, part: Part, program: &Path) -> Result {
        let directory = self.directory(part)?;
        let items = self.items(part, &directory, program)?;
        if let Some(item) = items.iter().find(|item| item.exists() && !item.is_own(program)) {
            return Err(Failure::other(format_args!(
                "'{}' exists, and is not cenote's",
                item.path.display()
            )));
        }
        if let Some(real) =
            (part == Part::Links && self.dir.is_none()).then(|| find_openzfs(program)).flatten()
        {
            let hint = "to have both, use --dir with a directory that is only on the PATH of cenote's tools";
            return Err(Failure::other(format_args!("they could hide '{}'", real.display())).with_hint(hint));
        }
        output::create_directory(&directory).about("create", directory.display())?;
        for item in &items {
            item.write(&directory, program).about("write", item.path.display())?;
            writeln!(io::stdout(), "{}", escape(&item.path.to_string_lossy()))?;
        }
        if part == Part::Units && !context.quiet {
            let systemctl = self.systemctl();
            text::say(format_args!(
                "to use them: {systemctl} daemon-reload; {systemctl} enable --now cenote.service cenote-scrub.timer"
            ));
        }
        Ok(())
    }

    fn uninstall(&self, part: Part, program: &Path) -> Result {
        let directory = self.directory(part)?;
        let present = self.items(part, &directory, program)?.into_iter().filter(Item::exists);
        let (own, others): (Vec<_>, Vec<_>) = present.partition(|item| item.is_own(program));
        if part == Part::Units && own.iter().any(|unit| is_enabled(&directory, unit)) {
            let hint =
                format!("first run '{} disable --now cenote.service cenote-scrub.timer'", self.systemctl());
            return Err(Failure::other("they are enabled").with_hint(hint));
        }
        for Item { path, .. } in others {
            text::warn(format_args!("'{}' is not cenote's, and is left alone", path.display()));
        }
        for Item { path, .. } in own {
            fs::remove_file(&path).and_then(|()| output::sync_name(&path)).about("remove", path.display())?;
            writeln!(io::stdout(), "{}", escape(&path.to_string_lossy()))?;
        }
        Ok(())
    }
}
