//! `cenote install`, into scratch directories.

use crate::support::Sandbox;

#[test]
fn each_part_is_installed_and_removed() {
    Sandbox::with_pool().transcript(
        "
        $ cenote install --dir bin links helpers
        bin/zfs
        bin/zpool
        bin/mount.cenote
        bin/mount.fuse.cenote
        bin/umount.fuse.cenote
        $ cenote install --dir bin links > /dev/null; bin/zpool list -Ho name
        tank
        $ cenote install --remove --dir bin links helpers | wc -l; ls -A bin
        5
        $ HOME=$PWD cenote install --user units
        $PWD/.config/systemd/user/cenote.service
        $PWD/.config/systemd/user/cenote-resilver.service
        $PWD/.config/systemd/user/cenote-scrub.service
        $PWD/.config/systemd/user/cenote-scrub.timer
        to use them: systemctl --user daemon-reload; systemctl --user enable --now cenote.service cenote-scrub.timer
        $ cd .config/systemd/user; mkdir default.target.wants; ln -s ../cenote.service default.target.wants
        $ HOME=$PWD cenote install --user --remove units
        cannot remove 'units': they are enabled
        first run 'systemctl --user disable --now cenote.service cenote-scrub.timer'
        [1]
        $ rm -r .config/systemd/user/*.wants; HOME=$PWD cenote install --user --remove units | wc -l; ls -A .config/systemd/user
        4
        ",
    );
}

#[test]
fn no_other_file_is_replaced_hidden_or_removed() {
    Sandbox::new().transcript(
        r#"
        $ mkdir real; echo real > real/zpool; echo mine > real/cenote-scrub.timer; ln -s nowhere real/mount.cenote
        $ cenote install --dir real links helpers units
        cannot install 'links': 'real/zpool' exists, and is not cenote's
        cannot install 'helpers': 'real/mount.cenote' exists, and is not cenote's
        cannot install 'units': 'real/cenote-scrub.timer' exists, and is not cenote's
        [1]
        $ cenote install --remove --dir real links helpers units 2>&1 | grep -c 'left alone'; ls -A real | xargs
        3
        cenote-scrub.timer mount.cenote zpool
        $ HOME=$PWD PATH=$PWD/real:$PATH cenote install --user links
        cannot install 'links': they could hide '$PWD/real/zpool'
        to have both, use --dir with a directory that is only on the PATH of cenote's tools
        [1]
        $ cenote install --dir units --program "/it's/cenote" units
        cannot install 'units': systemd cannot run '/it's/cenote': the path must be text without quotes, backslashes or control characters
        [1]
        "#,
    );
}
