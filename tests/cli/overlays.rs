//! A mount as the upper directory of overlayfs, as container engines use it.

use crate::support::Sandbox;

/// Changes an overlay whose upper directory is in `$top`, and prints all that it shows before and after a remount.
const EXERCISE: &str = r#"
    attach() { mount -t overlay -o "lowerdir=low,upperdir=$top/upper,workdir=$top/work,$options" none merged; }
    show() (
        cd merged
        find . ! -type d -printf '%p %y %m %U %n %s %l\n' -o -printf '%p %m %U\n' | sort
        find . -type f | sort | xargs cksum; getfattr -d attributes; getfacl -n attributes
    )
    trap 'umount -q merged || true' EXIT
    mkdir $top/upper $top/work; attach
    (
        cd merged
        echo more >> appended; chmod 600 attributes; chown 7 large; truncate -s 2 cut; setfattr -n user.new -v 2 attributes
        rm removed; mv renamed moved; mv -f replacing replaced; ln linked link; echo more >> one; chown -h 7 soft; chmod 600 pipe
        rm -r opaque; mkdir opaque; echo fresh > opaque/fresh
        mv tree/inner tree/beside; mv tree forest; rm -r gone
        mkdir -p new/deep; echo x > new/deep/f; mv new newer; echo again > removed; rm removed; mv moved renamed
    )
    show; umount merged; eval "$between"; attach; show; umount merged
    (cd $top/upper; find . -printf '%p %y\n' | sort; getfattr --only-values -n trusted.overlay.opaque opaque)
    rm -r $top/upper $top/work
"#;

#[test]
fn an_overlay_on_a_mount_behaves_as_one_on_the_host() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run(
        "mkdir -p host merged low/{opaque,tree/inner,gone}; cd low
         for name in appended attributes cut removed renamed replacing replaced linked one {opaque,tree/inner,gone}/f; do
             echo $name > $name
         done
         ln one two; ln -s one soft; mkfifo pipe; seq 300000 > large; truncate -s 5M large
         setfattr -n user.old -v 1 attributes; setfacl -m u:7:r attributes",
    );
    for options in [
        "index=off,redirect_dir=off",
        "index=on,redirect_dir=on",
        "metacopy=on,redirect_dir=on,xino=on",
        "index=on,nfs_export=on",
    ] {
        let run = |top: &str, between: &str| {
            sandbox.run(&format!("top={top} options={options} between='{between}'\n{EXERCISE}"))
        };
        let expected = run("host", "true");
        assert!(expected.contains("./removed c\n") && expected.contains("./forest/beside/f f"), "{expected}");
        assert_eq!(run("m", "cenote unmount m; cenote mount tank/vault m"), expected, "{options}");
    }
}

#[test]
fn a_whiteout_and_its_rename_survive_a_crash() {
    let Some(sandbox) = Sandbox::with_mount_as_root() else { return };
    sandbox.run("echo x > m/old; sync m/old");
    let (old, new, cwd) = (sandbox.path("m/old"), sandbox.path("m/new"), rustix::fs::CWD);
    rustix::fs::renameat_with(cwd, old, cwd, new, rustix::fs::RenameFlags::WHITEOUT).unwrap();
    sandbox.run("sync m");
    sandbox.kill_server("tank.pool");
    let shown = sandbox.run(
        "cenote unmount m; cenote mount tank/vault m; touch m/next; stat -c '%F %t:%T' m/old; cat m/new",
    );
    assert_eq!(shown, "character special file 0:0\nx\n");
}
