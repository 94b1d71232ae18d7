#!/usr/bin/env bash
# Makes a set of frozen pools and streams with the cenote that is on the PATH. It needs FUSE, setfattr and xz.
# A set is never made twice: it stands for what users already have.
set -euo pipefail
(($# == 1)) || { echo "usage: $0 NEW_DIRECTORY" >&2; exit 2; }
mkdir "$1"
set=$(realpath "$1") here=$(realpath "$(dirname "$0")")
work=$(realpath "$(mktemp -d)")
trap 'cd /; findmnt "$work/m" > /dev/null && fusermount3 -uz "$work/m"; rm -rf "$work"' EXIT
cd "$work"
# shellcheck source=testdata/helpers.sh
source "$here/helpers.sh"

mkdir tree tree/directory tree/directory/empty many
cp small/* tree
text large 2500 > tree/directory/large
: > tree/empty
truncate -s 1M tree/sparse && echo end >> tree/sparse
ln tree/inline tree/directory/hard
ln -s directory/large tree/soft
echo 'a name that is not text' > tree/$'\xff name'
setfattr -n user.note -v frozen tree/inline
chmod 2750 tree/directory
touch -d '1960-02-03 04:05:06 UTC' tree/inline
for number in {1..350}; do echo "$number" > "many/$number"; done

# Every cipher, key format and codec.
cenote pool create ciphers
dataset ciphers/aes-128-ccm passphrase small encryption=aes-128-ccm compression=lz4
dataset ciphers/aes-192-ccm hex small encryption=aes-192-ccm compression=zstd
dataset ciphers/aes-256-ccm raw small encryption=aes-256-ccm compression=zstd-19
dataset ciphers/aes-128-gcm raw small encryption=aes-128-gcm compression=lz4
dataset ciphers/aes-192-gcm hex small encryption=aes-192-gcm compression=lz4
dataset ciphers/aes-256-gcm passphrase small encryption=aes-256-gcm compression=zstd
dataset ciphers/off - small compression=off recordsize=4K
for cipher in aes-{128,192,256}-{ccm,gcm} off; do cenote snapshot "ciphers/$cipher@1"; done
cp contents stream-contents && cp -a expected stream-expected
freeze ciphers ciphers.pool

# What a pool gathers over time.
cenote pool create history
with retired create -o encryption=on -o kdfmemory=8M -o kdfpasses=1 -o org.example:note=frozen history/home
cenote backup-key history/home keys/backup
cat keys/retired keys/passphrase | cenote change-key history/home
with passphrase add-key --label spare -o keyformat=raw -o "keylocation=$work/keys/raw" history/home
(umask 077 && with passphrase add-key --recovery history/home > keys/recovery)
with raw cp-in -r tree/* history/home:/
cenote snapshot history/home@1 history/home@gone
expect history/home@1 passphrase tree
cenote bookmark history/home@1 history/home#mark
cenote hold kept history/home@1
rm tree/noise
text changed 40 > tree/records
with raw rm history/home:/noise
with raw cp-in tree/records history/home:/
cenote snapshot history/home@2
cenote destroy history/home@gone
expect history/home@2 raw tree
expect history/home recovery tree
cenote clone history/home@2 history/home/clone
cp -a tree clone && echo cloned > clone/own
with raw cp-in clone/own history/home/clone:/
expect history/home/clone raw clone
cenote create -o dedup=on history/home/dedup --key-file keys/raw
mkdir twice && cp small/noise twice/a && cp small/noise twice/b && cp small/noise twice/c
fill history/home/dedup raw twice
cenote snapshot history/home/clone@2 history/home/dedup@2
dataset history/many - many quota=100M reservation=1M
dataset history/recrypted - wide
with raw recrypt -o encryption=aes-256-ccm -o keyformat=raw -o "keylocation=$work/keys/raw" history/recrypted
cenote set keylocation=prompt history/recrypted
sed -i 's|^history/recrypted -|history/recrypted raw|' contents
cenote pool scrub history > /dev/null

# Streams, in the order that they are to be received, each under the name that it was sent from.
mkdir streams
for cipher in aes-{128,192,256}-{ccm,gcm} off; do send "$cipher" "ciphers/$cipher" "ciphers/$cipher@1"; done
send full history/home -p history/home@1
send increment history/home -i history/home#mark history/home@2
send clone history/home/clone -i history/home@2 history/home/clone@2
send dedup history/home/dedup -R history/home/dedup@2
grep ^history/home contents >> stream-contents
mkdir stream-expected/history && cp -a expected/history/home* stream-expected/history

# A receive that was cut, and the rest of its stream.
head -c -100 streams/aes-128-gcm.stream | cenote receive -s history/resumed 2> /dev/null && exit 1
cenote send -t "$(cenote get -Ho value receive_resume_token history/resumed)" > rest.stream
cp -a small expected/history/resumed.files
freeze history history.pool rest.stream
mv stream-contents contents && mv stream-expected expected
freeze streams streams/*

# Mounts DATASET with KEY, changes it, and kills the server with those changes in the log alone.
crash() {
    dataset "$1" "$2" wide "${@:3}"
    serve "$1" "$2"
    exec 3> m/orphan
    rm m/orphan
    for directory in m "expected/$1.files"; do
        cp small/noise "$directory/logged" && sync "$directory/logged"
        fallocate --punch-hole --offset 16K --length 16K "$directory/stripes"
        truncate -s 40000 "$directory/stripes"
        echo overwritten | dd of="$directory/stripes" bs=12 seek=3 conv=notrunc,fsync status=none
        mv "$directory/inline" "$directory/moved" && sync "$directory"
    done
    kill_server
    exec 3>&-
    cenote unmount m
}

# Every layout. Each has an unreplayed log, since a log is laid out unlike any block.
for layout in single:1 mirror:2 raidz1:3 raidz2:5 raidz3:7; do
    name=${layout%:*}
    mapfile -t members < <(seq -f "$name.%g" "${layout#*:}")
    words=("$name")
    [[ $name != single ]] || words=()
    cenote pool create tank "${words[@]}" "${members[@]}"
    dataset tank/plain - wide compression=off
    case $name in
        single) crash tank/logged raw recordsize=16K encryption=aes-256-ccm ;;
        mirror) crash tank/logged - recordsize=16K ;;
        raidz*) crash tank/logged raw recordsize=16K encryption=aes-128-gcm ;;
    esac
    cenote pool export tank
    freeze "$name" "${members[@]}"
done
