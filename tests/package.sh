#!/usr/bin/env bash
# Builds the Debian package, unpacks it in a scratch root, and uses what is there. It installs nothing.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
install_packages binutils dpkg-dev

# The crates must hold every file that the code embeds.
packed=$(cd "$project" && cargo package --list --allow-dirty --offline -p cenote)
for unit in $(cd "$project" && find systemd -type f); do
    grep -qx "$unit" <<< "$packed" || fail "the crate lacks $unit"
done

package_directory=$(mktemp -d)
before_unmounting() { rm -rf "$package_directory"; }
trap before_unmounting EXIT
package=$(DPKG_DEB_COMPRESSOR_TYPE=none CENOTE_HOME=/not/in/the/package "$project/packaging/deb.sh" "$package_directory")
root=$package_directory/root
dpkg-deb --extract "$package" "$root"
dpkg-deb --control "$package" "$package_directory/control"

(cd "$root" && md5sum --quiet --check ../control/md5sums)
dpkg-deb --field "$package" Depends | grep -q libc6 || fail "the package does not depend on its libraries"
same "$(find "$root" -name zfs -o -name zpool)" ""
same "$(readlink "$root"/sbin/{mount.cenote,mount.fuse.cenote,umount.fuse.cenote} | uniq)" /usr/bin/cenote
same "$(zcat "$root/usr/share/man/man8/mount.cenote.8.gz" | grep -c '^.TH cenote-mount')" 1
same "$(bash -c ". '$root/usr/share/bash-completion/completions/cenote'; complete -p cenote" | grep -c _cenote)" 1
for unit in "$project"/systemd/{system/*,*.*}; do
    cmp "$unit" "$root/lib/systemd/system/${unit##*/}"
done
same "$(ls "$root/usr/lib/systemd/user" | wc -l)" 4

CENOTE=$root/usr/bin/cenote make_workplace
same "$(command -v cenote)" "$(realpath "$root/usr/bin/cenote")"
cenote create -o encryption=on -o keyformat=raw -o keylocation=key -o mountpoint="$PWD/vault" tank/vault
cenote cp-in -r "$root/usr/share/doc" tank/vault
cenote snapshot tank/vault@monday
diff -r "$root/usr/share/doc" vault/.zfs/snapshot/monday/doc
cenote unmount -a
cenote pool create spare
cenote send tank/vault@monday | cenote receive spare/vault
cenote --key-file key cp-out -r spare/vault@monday:/doc restored
diff -r "$root/usr/share/doc" restored
