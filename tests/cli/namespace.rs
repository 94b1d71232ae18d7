//! A mount namespace of a test's own, in which `mount(8)` finds cenote's helpers.

use std::ops::Deref;

use crate::support::{Sandbox, isolate_mounts};

/// A sandbox whose scripts all run in one private namespace. It has the pool of [`Sandbox::with_pool`], and nothing mounted.
pub struct Machine(Sandbox);

impl Machine {
    pub fn new() -> Option<Self> {
        let sandbox = Sandbox::with_mount_as_root()?;
        sandbox.run("cenote unmount m");
        assert!(isolate_mounts(), "the test has no mount namespace of its own");
        sandbox.run(
            "mkdir bin; cp $(command -v cenote) bin; bin/cenote install --dir sbin helpers
             mount -n -t tmpfs -o mode=755 run /run
             mount -n -t overlay -o lowerdir=$PWD/sbin:$(realpath /sbin) sbin /sbin",
        );
        Some(Self(sandbox))
    }

    /// Covers `systemd-ask-password` with a script that notes each question in `questions`, and takes a line of `answers`.
    pub fn answer(&self, answers: &[&str]) {
        self.write("answers", answers.iter().flat_map(|answer| [answer, "\n"]).collect::<String>());
        let root = self.path("");
        let script = format!(
            "#!/bin/bash\ncd '{}'; echo \"${{@: -1}}\" >> questions; test -s answers && head -1 answers && sed -i 1d answers\n",
            root.display()
        );
        self.write("bin/systemd-ask-password", script);
        self.run(
            "chmod +x bin/systemd-ask-password; : > questions
             mount -n --bind bin/systemd-ask-password $(command -v systemd-ask-password)",
        );
    }
}

impl Deref for Machine {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

/// The sandbox looks for mounts to end only in the namespace of the process.
impl Drop for Machine {
    fn drop(&mut self) {
        self.outcome("findmnt -rno TARGET -t fuse.cenote | sort -r | xargs -r umount -f");
    }
}
