#!/usr/bin/env bash
# Builds a Debian package in a directory, by default target/, and prints its path.
# It packs the binary in $CENOTE, or else builds one. $DEBFULLNAME and $DEBEMAIL name the maintainer.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
destination=$(realpath -m "${1:-$project/target}")
if [[ -z ${CENOTE:-} ]]; then
    cargo build --release --locked --manifest-path "$project/Cargo.toml" --target-dir "$project/target"
    CENOTE=$project/target/release/cenote
fi
cenote=$(realpath "$CENOTE")
version=$("$cenote" --version | cut -d ' ' -f 2)
architecture=$(dpkg --print-architecture)
maintainer="${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@$(uname -n).invalid}>"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
# The units would otherwise be given this user's registry.
unset CENOTE_HOME XDG_CONFIG_HOME
mkdir -p "$work"/debian/cenote && cd "$work"/debian/cenote
mkdir -p DEBIAN usr/share/{doc/cenote,man/man8,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}

install -Ds --strip-program=strip "$cenote" usr/bin/cenote
{
    "$cenote" -q install --program /usr/bin/cenote --dir sbin helpers
    "$cenote" -q install --program /usr/bin/cenote --dir lib/systemd/system units
    "$cenote" -q install --program /usr/bin/cenote --dir usr/lib/systemd/user --user units
} > /dev/null
# These units are dpkg's, so they lose the line that lets `cenote install` replace them.
sed -i 1d lib/systemd/system/* usr/lib/systemd/user/*

cd usr/share
"$cenote" completions bash > bash-completion/completions/cenote
"$cenote" completions zsh > zsh/vendor-completions/_cenote
"$cenote" completions fish > fish/vendor_completions.d/cenote.fish
"$cenote" man --dir man/man1
for helper in ../../sbin/*; do
    ln -s ../man1/cenote-mount.1.gz "man/man8/${helper##*/}.8.gz"
done
cp -r "$project"/{README.md,docs} doc/cenote
{
    echo "cenote is under the MIT licence below or, at your option, /usr/share/common-licenses/Apache-2.0."
    echo
    cat "$project/LICENSE-MIT"
} > doc/cenote/copyright
printf 'cenote (%s) unstable; urgency=medium\n\n  * Built from the source of version %s.\n\n -- %s  %s\n' \
    "$version" "$version" "$maintainer" "$(date -R -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")" > doc/cenote/changelog
gzip -9n man/man1/* doc/cenote/changelog
cd ../..
chmod -R u=rwX,go=rX .

# dpkg-shlibdeps finds the libraries that the binary needs, and works only in a source tree.
touch ../control
libraries=$(cd ../.. && dpkg-shlibdeps -O debian/cenote/usr/bin/cenote)
find lib usr -type f -exec md5sum {} + | sort -k 2 > DEBIAN/md5sums
install "$project"/packaging/{postinst,postrm} DEBIAN
cat > DEBIAN/control << END
Package: cenote
Version: $version
Architecture: $architecture
Maintainer: $maintainer
Installed-Size: $(du -sk --apparent-size . | cut -f 1)
Depends: ${libraries#*=}
Recommends: fuse3
Section: admin
Priority: optional
Description: datasets, snapshots and encryption without a kernel module
 cenote keeps ZFS's datasets, snapshots and per-dataset encryption in files,
 on disks or in a bucket, and mounts them through FUSE.
 .
 It has systemd units and helpers for fstab. "cenote install links" adds the
 names zfs and zpool.
END

mkdir -p "$destination"
package=$destination/cenote_${version}_$architecture.deb
dpkg-deb --root-owner-group --build . "$package" > /dev/null
echo "$package"
