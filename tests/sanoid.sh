#!/usr/bin/env bash
# Runs Debian's sanoid, syncoid and findoid, unchanged, on cenote as zfs and zpool. Needs root and Debian.
#
#   tests/sanoid.sh [CHECK...]
#
# CHECK is any of: snapshots replication resuming findoid health capacity, which all run by default.
# CENOTE names the binary to use; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
checks=(snapshots replication resuming findoid health capacity)
(($# == 0)) || checks=("$@")
((EUID == 0)) || { echo "this needs root, to install packages and to make a mount namespace" >&2; exit 1; }

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
package=$project/target/tools/sanoid
if [[ -z ${IN_NAMESPACE:-} ]]; then
    install_packages fuse3 keyutils libcapture-tiny-perl libconfig-inifiles-perl lzop mbuffer procps pv
    # Installing it would add a cron job, a timer and another ZFS.
    if [[ ! -d $package ]]; then
        download=$(mktemp -d) && chmod 777 "$download"
        (cd "$download" && { apt-get download -qq sanoid || { apt-get update -qq && apt-get download -qq sanoid; }; })
        mkdir -p "${package%/*}"
        dpkg -x "$download"/sanoid_*.deb "$package.new" && mv "$package.new" "$package"
        rm -r "$download"
    fi
    IN_NAMESPACE=1 exec keyctl session - unshare --mount --propagation private "$0" "$@"
fi
# sanoid has the path of its defaults built in.
mount -t overlay -o "ro,lowerdir=$package/usr/share:/usr/share" sanoid /usr/share

before_unmounting() { zpool export -a || true; }
make_workplace
mkdir bin
ln -s "$(command -v cenote)" bin/zfs
ln -s "$(command -v cenote)" bin/zpool
export PATH=$workplace/bin:$package/usr/sbin:$PATH CENOTE_KEYRING=session LC_ALL=C
zpool destroy tank

# Makes a pool of files of one size, mounted at its name: new_pool NAME SIZE [mirror].
new_pool() {
    local files=("$workplace/$1.a")
    [[ -z ${3:-} ]] || files+=("$workplace/$1.b")
    truncate -s "$2" "${files[@]}"
    zpool create -m "$workplace/$1" "$1" "${@:3}" "${files[@]}"
}
# Runs sanoid with sanoid.conf, and with its cache and its locks here.
run_sanoid() { sanoid --configdir="$workplace" --cache-dir="$workplace/cache" --run-dir="$workplace/run" "$@"; }
configure() { printf '%s\n' "$@" > sanoid.conf; rm -rf cache; }
# Runs a command that must end with this status, and print something that matches: says STATUS PATTERN COMMAND...
says() {
    local status=0
    "${@:3}" > said 2>&1 || status=$?
    if ((status != $1)) || ! grep -Eq -- "$2" said; then
        fail "expected status $1 and '$2' from '${*:3}', and found $status and: $(cat said)"
    fi
}
# Both tools carry on after a command of theirs has failed, and only warn.
cleanly() {
    "$@" > said 2>&1 || fail "this failed: $*: $(cat said)"
    ! grep -Ei 'warn|error|cannot|could not|failed|invalid|uninitialized|UNKNOWN' said || fail "this complained: $*"
}
replicate() { next_second; cleanly syncoid "$@"; }
# Snapshots are named, and put in order, by the second.
next_second() { local now=$EPOCHSECONDS; while ((EPOCHSECONDS == now)); do sleep 0.05; done; }
kinds() { zfs list -H -t snapshot -o name -r "$1" | sed 's/@autosnap_.*_/@/' | sort | xargs; }
guids() { zfs list -Hp -t snapshot -o name,guid -r "$1" | sed "s|^$1||" | sort; }
value() { zfs get -Hp -o value "$@"; }
noise() { head -c "$1" /dev/urandom > "$2"; }

new_pool live 256M
new_pool spare 256M

check_snapshots() {
    zfs create -p live/each/child
    zfs create -p live/atomic/child
    sections() {
        configure '[live/each]' use_template=t recursive=yes '[live/atomic]' use_template=t recursive=zfs \
            '[template_t]' frequently=0 daily=1 weekly=0 monthly=0 yearly=0 autoprune=yes "$@"
    }
    sections hourly=1 autosnap=yes
    says 2 'live/each/child has no hourly snapshots at all' run_sanoid --monitor-snapshots
    cleanly run_sanoid --cron --verbose
    same "$(grep -c '^taking snapshot live/atomic@.*zfs recursive' said)" 2
    for top in live/each live/atomic; do
        same "$(kinds $top)" "$top/child@daily $top/child@hourly $top@daily $top@hourly"
    done
    says 0 '^OK: all monitored datasets' run_sanoid --monitor-snapshots

    next_second && next_second
    sections hourly=1 autosnap=no hourly_warn=1s
    says 1 'WARN: live/atomic newest hourly snapshot' run_sanoid --monitor-snapshots
    sections hourly=0 autosnap=no
    cleanly run_sanoid --prune-snapshots
    for top in live/each live/atomic; do same "$(kinds $top)" "$top/child@daily $top@daily"; done
}

check_replication() {
    zfs create -p live/data/docs
    noise 300K live/data/docs/one
    zfs snapshot live/data/docs@first
    zfs clone live/data/docs@first live/data/fork
    noise 100K live/data/fork/own
    zfs create -s -V 8M live/data/disk
    noise 8M image
    cenote cp-in image live/data/disk
    replicate -r live/data spare/data
    same "$(guids spare/data)" "$(guids live/data)"
    same "$(value origin spare/data/fork)" spare/data/docs@first
    diff -r live/data spare/data
    cenote cp-out spare/data/disk image.copy
    cmp image image.copy

    # The target has diverged, by a snapshot and by writes after it.
    echo stray > spare/data/docs/stray
    zfs snapshot spare/data/docs@stray
    echo more > spare/data/docs/more
    noise 200K live/data/docs/two
    zfs snapshot live/data/docs@second
    replicate -r live/data spare/data
    same "$(guids spare/data)" "$(guids live/data)"
    same "$(zfs list -H -t snapshot -o name spare/data/docs | grep -c @syncoid_)" 1
    diff -r live/data spare/data

    zfs create spare/foreign
    zfs snapshot spare/foreign@own
    says 2 'Cowardly refusing' syncoid --no-sync-snap live/data/docs spare/foreign
    cleanly syncoid --no-sync-snap --force-delete live/data/docs spare/foreign
    diff -r live/data/docs spare/foreign

    # Only a bookmark is left of what the two have in common.
    zfs create live/marked
    zfs snapshot live/marked@1
    cleanly syncoid --no-sync-snap live/marked spare/marked
    echo two > live/marked/file
    next_second && zfs snapshot live/marked@2
    cleanly syncoid --no-sync-snap --create-bookmark live/marked spare/marked
    zfs destroy live/marked@1,2
    echo three > live/marked/file
    next_second && zfs snapshot live/marked@3
    says 0 'Sending incremental live/marked#.2' syncoid --no-sync-snap live/marked spare/marked
    same "$(cat spare/marked/file)" three

    zfs create -o encryption=on -o keyformat=raw -o "keylocation=file://$workplace/key" live/vault
    zfs create live/vault/inner
    for round in 1 2; do
        echo "secret $round" > "live/vault/inner/$round"
        replicate -r --sendoptions=w live/vault spare/vault
    done
    same "$(value keystatus spare/vault spare/vault/inner | xargs)" "unavailable unavailable"
    ! grep -q 'secret 2' spare.a || fail "the backup has plain text"
    zfs load-key -L "file://$workplace/key" spare/vault
    [[ $(value keystatus spare/vault/inner) == available ]] || zfs load-key -L "file://$workplace/key" spare/vault/inner
    zfs mount -a
    diff -r live/vault spare/vault
}

check_resuming() {
    # syncoid pipes each stream through pv. These two stand for a link that breaks, and for one that counts.
    mkdir breaking counting
    printf '#!/bin/sh\nexec head -c 6M\n' > breaking/pv
    printf '#!/bin/sh\nexec tee -a "%s"\n' "$workplace/carried" > counting/pv
    chmod +x breaking/pv counting/pv
    zfs create live/big
    for round in full incremental; do
        noise 8M "live/big/$round"
        next_second && zfs snapshot "live/big@$round"
        PATH=$workplace/breaking:$PATH says 2 'CRITICAL ERROR' syncoid --no-sync-snap live/big spare/big
        [[ $(value receive_resume_token spare/big) != - ]] || fail "the cut $round stream has left no token"
        rm -f carried
        PATH=$workplace/counting:$PATH cleanly syncoid --no-sync-snap live/big spare/big
        grep -q '^Resuming interrupted' said || fail "it has not resumed: $(cat said)"
        (($(stat -c %s carried) < 4 << 20)) || fail "it has sent $(stat -c %s carried) bytes again"
        same "$(value receive_resume_token spare/big)" -
        diff -r live/big spare/big
    done

    # The snapshot that was on its way is destroyed, so syncoid has to give the rest up.
    noise 8M live/big/doomed
    next_second && zfs snapshot live/big@doomed
    PATH=$workplace/breaking:$PATH says 2 'CRITICAL ERROR' syncoid --no-sync-snap live/big spare/big
    zfs destroy live/big@doomed
    rm live/big/doomed
    says 0 'resetting partially receive state' syncoid live/big spare/big
    diff -r live/big spare/big
}

check_findoid() {
    zfs create live/notes
    local file=$workplace/live/notes/file
    echo a > "$file" && touch -d 2020-01-01 "$file" && zfs snapshot live/notes@old
    echo bb > "$file" && touch -d 2021-01-01 "$file" && zfs snapshot live/notes@new
    echo ccc > "$file"
    same "$(findoid "$file" | cut -f2,3 | sed "s|$workplace/live/notes/||" | xargs)" \
        "2 Bytes .zfs/snapshot/old/file 3 Bytes .zfs/snapshot/new/file 4 Bytes file"
}

check_health() {
    new_pool watched 64M mirror
    noise 1M watched/file
    zfs snapshot watched@autosnap_2020-01-01_00:00:00_daily
    configure '[watched]' autosnap=no autoprune=no
    health() { says "$1" "$2" run_sanoid --monitor-health; }
    # Overwrites the start of the file's first record in a member.
    local offset
    offset=$(cenote inspect blocks -H watched:/file | awk 'NR == 1 { print $4 }')
    damage() { printf damage | dd "of=watched.$1" bs=1 seek="$offset" conv=notrunc status=none; }
    health 0 '^OK ZPOOL watched : ONLINE \{Size:64M Free:[0-9.]+M Cap:[0-9]+%\} $'

    damage b
    zpool scrub -w watched
    health 1 'WARNING ZPOOL watched : ONLINE .*watched.b:cksum errors'
    zpool clear watched
    health 0 '^OK'

    zpool offline watched "$workplace/watched.b"
    health 1 'WARNING ZPOOL watched : DEGRADED .*watched.b:OFFLINE'
    zpool online watched "$workplace/watched.b"
    health 0 '^OK'

    mv watched.a away.a
    health 1 'WARNING ZPOOL watched : DEGRADED .*watched.a:UNAVAIL'
    mv watched.b away.b
    health 2 'CRITICAL ZPOOL watched : UNAVAIL'
    mv away.a watched.a && mv away.b watched.b
    health 0 '^OK'

    damage a && damage b
    zpool scrub -w watched
    health 1 'WARNING ZPOOL watched : DEGRADED .*mirror-0:cksum errors'
    says 0 " $workplace/watched/file$" zpool status -v watched
    zpool destroy -f watched
}

check_capacity() {
    new_pool small 64M
    zfs snapshot small@autosnap_2020-01-01_00:00:00_daily
    configure '[small]' autosnap=no autoprune=no capacity_warn=50 capacity_crit=85
    says 0 '^OK ZPOOL small : 0%' run_sanoid --monitor-capacity
    noise 36M small/most && zpool sync small
    says 1 'WARNING ZPOOL small : [56].%' run_sanoid --monitor-capacity
    says 1 'No space left' dd if=/dev/urandom of=small/rest bs=1M count=64 conv=fsync
    zpool sync small
    says 2 'CRITICAL ZPOOL small : (9.|100)%' run_sanoid --monitor-capacity
    zpool destroy small
}

for check in "${checks[@]}"; do
    start=$SECONDS
    "check_$check"
    echo "$check: passed in $((SECONDS - start)) s"
done
for pool in live spare; do cenote pool check $pool > /dev/null; done
