#!/usr/bin/env bash
# Makes frozen pools, buckets and streams that use every feature, with the cenote that is on the PATH.
# It needs root, FUSE, chattr, setfacl, strace and xz. A set is never made twice: it stands for what users already have.
set -euo pipefail
(($# == 1)) || { echo "usage: $0 NEW_DIRECTORY" >&2; exit 2; }
project=$(realpath "$(dirname "$0")/..")
# shellcheck source=tests/common.sh
source "$project/tests/common.sh"

# Pools record their members' paths, and buckets their owner's name.
# So the work is done in /mnt, on the host `frozen`, in namespaces of its own.
if [[ -z ${set:-} ]]; then
    install_reader
    mkdir "$1"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    set=$(realpath "$1") unshare --mount --uts bash -ec 'mount -n --bind "$1" /mnt; hostname frozen; exec "$2" "$3"' - "$work" "$0" "$1"
    exit
fi
workplace=/mnt
cd "$workplace"
trap 'jobs -p | xargs -r kill -9' EXIT
# shellcheck source=testdata/helpers.sh
source "$project/testdata/helpers.sh"
# shellcheck source=tests/s3.sh
source "$project/tests/s3.sh"

has() { "$python" "$project/tests/list_structures.py" "${@:2}" | grep -x "$1" > /dev/null; }
flip() { printf '!' | dd of="$2" bs=1 seek="$(grep -abom 1 "$1" "$2" | sed -n '1s/:.*//p')" conv=notrunc status=none; }
finish() { cenote pool export "$1" && freeze "$@"; }

# Makes the VOLUME with KEY, and fills it from the file `volume` in a directory.
volume() {
    with "$2" create "${@:4}" -V "$(stat -c %s "$3/volume")" "$1"
    with "$2" cp-in "$3/volume" "$1"
    expect "$1" "$2" "$3"
}

# Runs a command on POOL, and kills it at the earliest flush that leaves the pool with STRUCTURE.
cut_short() {
    local members=("$1".*) flush
    rm -rf before && mkdir before && cp "${members[@]}" before
    for flush in {1..30}; do
        cp before/* .
        (strace -fo /dev/null -e trace=fdatasync -e "inject=fdatasync:signal=KILL:when=$flush" cenote "${@:3}" < keys/passphrase || true) &> /dev/null
        if has "$2" "${members[@]}"; then return; fi
    done
    fail "no cut of '${*:3}' has left: $2"
}

mkdir disk grown twice
{ cat small/noise; text disk 300; } > disk/volume && truncate -s 256K disk/volume
cp disk/volume grown && truncate -s 512K grown/volume
cp small/noise twice/a && cp small/noise twice/b
fips=(-o fips=on -o pbkdf2iters=100000)

# Every new kind of dataset and property. No path beneath /dev/null can exist, so nothing is ever mounted or shared there.
cenote pool create datasets
volume datasets/sparse - disk -s -b 4K -o sharenbd=/dev/null/socket
volume datasets/reserved raw disk -o encryption=on -o keyformat=raw
with passphrase create "${fips[@]}" -o encryption=aes-128-gcm datasets/fips-128
fill datasets/fips-128 passphrase small
with passphrase create "${fips[@]}" -o dedup=on datasets/fips-256
fill datasets/fips-256 passphrase twice
cenote backup-key datasets/fips-128 keys/backup
dataset datasets/copies-2 - twice copies=2 dedup=on
dataset datasets/copies-3 raw small copies=3 encryption=on refreservation=1M
dataset datasets/placed - small canmount=off mountpoint=/dev/null/frozen exec=off setuid=on devices=on allow_other=off \
    snapdir=visible atime=on relatime=off sync=always xattr=sa
dataset datasets/flags raw small encryption=on
serve datasets/flags raw
setfacl -m user:1234:r m/noise && chattr +i m/inline && chattr +adA m/records
cenote unmount m && wait "$server"
dataset datasets/tree - twice dedup=on org.example:kept=sent org.example:overridden=sent org.example:excluded=sent
dataset datasets/tree/child - small
cenote snapshot -r datasets@1
cenote hold kept datasets/tree@1

mkdir streams
for name in sparse reserved fips-128 fips-256 copies-2 copies-3 placed flags; do send "$name" "datasets/$name" -p "datasets/$name@1"; done
cenote snapshot -r datasets/tree@2
send package datasets/tree -Rh datasets/tree@2
# The increment borrows a record from its base, and has a spare of the clone's origin.
cenote cp-in twice/a datasets/tree:/c && cp twice/a expected/datasets/tree.files/c
cenote clone datasets/tree@1 datasets/tree/clone
expect datasets/tree/clone - twice
cenote snapshot -r datasets/tree@3
send increment datasets/tree -RI @2 datasets/tree@3
cp contents stream-contents && cp -a expected stream-expected

cenote set volsize=512K datasets/sparse && cp grown/volume expected/datasets/sparse.files
expect datasets/sparse@1 - disk
cenote receive -x org.example:excluded datasets/replica < streams/package.stream
cenote set org.example:overridden=local datasets/replica
expect datasets/replica - twice
dataset datasets/moved - small && cenote snapshot datasets/moved@1
cenote rename datasets/moved datasets/replica/moved
sed -i 's|^datasets/moved|datasets/replica/moved|' contents && mkdir expected/datasets/replica
mv expected/datasets/moved.files expected/datasets/replica
cenote hold kept datasets/copies-2@1 && cenote destroy -d datasets/copies-2@1

# A volume's receive that was cut, its token, and the rest of its stream.
head -c -100 streams/reserved.stream | cenote receive -s datasets/resumed 2> /dev/null && exit 1
cenote get -Ho value receive_resume_token datasets/resumed > token
cenote send -t "$(< token)" > rest.stream
cp -a disk expected/datasets/resumed.files

# A parent that is the clone of its child comes second in its stream. This one is cut before that.
cenote create datasets/parent && cenote cp-in small/* datasets/parent && cenote snapshot datasets/parent@1
cenote clone datasets/parent@1 datasets/parent/child && cenote promote datasets/parent/child
cenote snapshot -r datasets/parent@2
cenote send -R datasets/parent@2 > whole.stream
head -c "$(grep -abo datasets/parent/child@2 whole.stream | cut -d : -f 1)" whole.stream |
    cenote receive datasets/awaited 2> /dev/null && exit 1
has 'awaited receive' datasets.pool
cp -a small expected/datasets/awaited.files
finish datasets datasets.pool token rest.stream whole.stream
mv stream-contents contents && mv stream-expected expected
freeze streams streams

# Three groups, a member that is offline, and the logs of a file system and a volume that a killed server has left.
cenote pool create -f groups mirror groups.1 groups.2 raidz2 groups.{3..6} mirror groups.7 groups.8
mkdir large && text large 20000 > large/text
dataset groups/spread - large compression=off copies=2
cenote pool offline groups groups.8
dataset groups/later - wide compression=off copies=3
with passphrase create "${fips[@]}" groups/logged
fill groups/logged passphrase small
volume groups/disk - disk
serve groups/logged passphrase
touch image && cenote mount groups/disk image
# A dataset's first fsync, and its first flags, are commits.
chattr +d m/records && sync m/records
dd if=small/noise of=image conv=notrunc,fsync status=none
cenote pool sync groups
dd if=small/noise of=image bs=4200 seek=30 conv=notrunc,fsync status=none
dd if=small/noise of=expected/groups/disk.files/volume bs=4200 seek=30 conv=notrunc status=none
cp wide/stripes m && cp wide/stripes expected/groups/logged.files
chattr +i m/stripes && sync m/stripes
kill_server
cenote unmount m image
for name in logged disk; do has "unreplayed log of $name" groups.*; done
finish groups groups.*

# A checkpoint takes 8M in the first region, and blocks beyond that region.
cenote pool create resilver mirror resilver.1 resilver.2
mkdir bulk && head -c 9M < <(yes) > bulk/first
dataset resilver/bulk - bulk compression=off
head -c 58M < <(yes) | cenote cp-in - resilver/bulk:/filler
dataset resilver/last - large compression=off
cenote rm resilver/bulk:/filler && cenote pool trim resilver > /dev/null
: > resilver.3
cut_short resilver 'pool feature resilver' pool replace resilver resilver.2 resilver.3
finish resilver resilver.*

# A write into a damaged record, which a scrub has listed, and a log that is damaged in its middle.
cenote pool create losses
dataset losses/logged - small compression=off
cenote snapshot losses/logged@1 && expect losses/logged@1 - small
cenote create -o compression=off losses/damaged && cenote cp-in large/text losses/damaged
flip '10000 large' losses.pool
serve losses/damaged -
dd if=/dev/zero of=m/text bs=4K seek=$(($(grep -b '^10000 ' large/text | cut -d : -f 1) / 4096)) count=1 conv=notrunc status=none || true
cenote unmount m 2> /dev/null && exit 1
wait "$server" || true
serve losses/logged -
for number in 1 2 3; do echo "mark $number" > "m/$number" && sync "m/$number"; done
cp m/1 expected/losses/logged.files
kill_server
cenote unmount m
flip 'mark 2' losses.pool
cenote mkdir losses/logged:/later && mkdir expected/losses/logged.files/later
cenote pool scrub losses &> /dev/null && exit 1
finish losses losses.pool

# A recrypt that is killed before its switch, and one that is killed after it.
recrypted() {
    cenote pool create "$1"
    dataset "$1/data" - wide compression=off
    cenote snapshot "$1/data@1" && expect "$1/data@1" - wide
    cenote cp-in small/noise "$1/data" && cp small/noise "expected/$1/data.files"
    cut_short "$1" "$2" recrypt "${@:3}" "$1/data"
}
recrypted converting 'converted snapshot' "${fips[@]}"
has 'recrypt stage 0' converting.pool
finish converting converting.pool
recrypted erasing 'recrypt stage 3' -o encryption=aes-256-ccm -o kdfmemory=8M -o kdfpasses=1
sed -i 's/-$/passphrase/' contents
finish erasing erasing.pool

# A destroyed dataset whose blocks are yet to be freed, and one whose key slots are yet to be zeroed.
for name in freeing:10 wiping:11; do
    kind=${name#*:} name=${name%:*}
    cenote pool create "$name"
    dataset "$name/kept" - small && cenote snapshot "$name/kept@1" && expect "$name/kept@1" - small
    with raw create -o encryption=on -o keyformat=raw "$name/gone" && with raw cp-in wide/stripes "$name/gone"
    # One commit removes at most 1024 snapshots.
    [[ $name != freeing ]] || cenote snapshot "$name/gone@"{1..1100}
    cut_short "$name" "catalog kind $kind" destroy -r "$name/gone"
    finish "$name" "$name.pool"
done

# Pools in a bucket. A link records the cache's place, so that is given relative to whichever process reads it.
start_server
bucket() {
    cenote pool create -o cachedir=/proc/self/cwd/cache "${@:2}" "$1" "s3://test/$1"
    dataset "$1/plain" - wide compression=off
    dataset "$1/vault" raw small encryption=on
}
download() { rm -rf bucket && s3 copy ":s3:test/$1" bucket; }
bucket bucket-plain
cenote pool export bucket-plain && download bucket-plain && freeze bucket-plain bucket
(umask 077 && head -c 32 /dev/urandom > keys/bucket)
bucket bucket-sealed -o bucketkey=keys/bucket -o fsync=bucket
cenote pool export bucket-sealed && download bucket-sealed && freeze bucket-sealed bucket

# Its server is killed while the bucket is away, with a commit and a log in the cache alone.
rm -r home/buckets
bucket bucket-crashed
serve bucket-crashed/vault raw
touch m/inline && sync m/inline
cenote pool sync bucket-crashed && download bucket-crashed
kill -9 "$minio" && { wait "$minio" 2> /dev/null || true; }
cp wide/stripes m/committed
CENOTE_BUCKET_PATIENCE=1 timeout 10 cenote snapshot bucket-crashed/vault@unpublished 2> /dev/null && exit 1
cp wide/stripes expected/bucket-crashed/vault.files/committed
expect bucket-crashed/vault@unpublished raw expected/bucket-crashed/vault.files
cp small/noise m/logged && sync m/logged && cp small/noise expected/bucket-crashed/vault.files/logged
kill_server
umount -l m && rm home/buckets/.*.sock
has 'unreplayed log of vault' bucket home/buckets/*
freeze bucket-crashed bucket cache home/buckets
