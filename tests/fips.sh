#!/usr/bin/env bash
# Builds and tests the validated build, and checks that it and the default build read what the other wrote.
#
#   tests/fips.sh [CHECK...]
#
# CHECK is any of: lint test exchange bucket, which all run by default; or suite, for every test of the project.
# It installs Go and CMake if they are missing, which takes root and Debian, and MinIO from conda-forge.
# CARGO names the cargo to use; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
checks=(lint test exchange bucket)
(($# == 0)) || checks=("$@")

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
for tool in go:golang-go cmake:cmake make:make perl:perl fusermount3:fuse3; do
    command -v "${tool%:*}" > /dev/null || install_packages "${tool#*:}"
done

run_cargo() { (cd "$project" && "${CARGO:-cargo}" "$1" --quiet --workspace --locked "${@:2}"); }

# The two builds share a target directory, so that the dependencies are compiled once.
builds=$project/target/builds
mkdir -p "$builds"/{validated,default}
run_cargo build --features fips
cp "$project/target/debug/cenote" "$builds/validated"
run_cargo build
cp "$project/target/debug/cenote" "$builds/default"
validated() { "$builds/validated/cenote" "$@"; }
default() { "$builds/default/cenote" "$@"; }
same "$(validated version -v | tail -n 1)" "FIPS 140-3 certificate: 5314"
same "$(default version -v | tail -n 1)" "FIPS 140-3 certificate: none"

server='' minio=''
before_unmounting() { for process in $server $minio; do kill "$process" || true; done; }
CENOTE=$builds/default/cenote
make_workplace
umask 077
echo 'correct horse battery' > phrase
mkdir tree mount
head -c 1M /dev/urandom | tee tree/twin > tree/large
seq 99999 > tree/text
echo small > tree/small
truncate -s 2M image && dd if=tree/large of=image conv=notrunc status=none

check_lint() { run_cargo clippy --features fips --all-targets -- -D warnings; }

check_test() { CENOTE_FORBID_SKIPS=1 run_cargo test --features fips -- fips crypto:: frozen:: key_slots::; }

check_suite() { CENOTE_FORBID_SKIPS=1 run_cargo test --features fips; }

# Has WRITER fill DATASET with files, a volume, a snapshot and a recovery key.
fill() {
    local writer=$1 dataset=$2
    "$writer" create -o keylocation=phrase -o dedup=on "${@:3}" "$dataset"
    "$writer" cp-in -r tree "$dataset"
    "$writer" create -V 2M "$dataset/disk"
    "$writer" cp-in image "$dataset/disk"
    "$writer" snapshot -r "$dataset@1"
    "$writer" add-key --recovery "$dataset" > paper
}

# Has READER read all that `fill` wrote.
verify() {
    local reader=$1 dataset=$2
    rm -rf found found.image
    "$reader" cp-out -r --key-file phrase "$dataset@1:/tree" found
    "$reader" cp-out --key-file paper "$dataset/disk" found.image
    diff -r tree found
    cmp image found.image
}

exchange() {
    local writer=$1 reader=$2 pool=$1-$3
    "$writer" pool create "$pool"
    fill "$writer" "$pool/data" "${@:4}"
    verify "$reader" "$pool/data"

    # Each finds the other's records by their fingerprints.
    exchange_records "$reader" "$pool" tree/large "$pool/data:/third"

    "$writer" send -R "$pool/data@1" | "$reader" receive "tank/$pool"
    verify "$reader" "tank/$pool"
    "$writer" backup-key "$pool/data" - | "$reader" restore-key --key-file paper "$pool/data" -

    exchange_log "$builds/$writer/cenote" "$reader" "$pool" "$pool/data"

    "$reader" recrypt -o fips=on "$pool/data" 2> /dev/null
    "$reader" add-key --recovery "$pool/data" > paper
    verify "$writer" "$pool/data"
    "$writer" pool scrub --decrypt "$pool" > /dev/null
}

check_exchange() {
    local pair
    for pair in "validated default" "default validated"; do
        # shellcheck disable=SC2086 # The pair is two arguments.
        {
            exchange $pair fips -o fips=on -o pbkdf2iters=100000
            exchange $pair fips128 -o fips=on -o encryption=aes-128-gcm -o pbkdf2iters=100000
            exchange $pair ccm -o encryption=aes-256-ccm -o kdfmemory=8M
        }
    done
}

check_bucket() {
    local pair writer reader
    # shellcheck source=tests/s3.sh
    source "$project/tests/s3.sh"
    start_server
    for pair in "validated default" "default validated"; do
        read -r writer reader <<< "$pair"
        "$writer" pool create -o bucketkey=key -o "cachedir=$PWD/cache-1" far "s3://test/$writer"
        fill "$writer" far/data -o fips=on -o pbkdf2iters=100000
        "$writer" pool export far
        "$reader" pool import -o bucketkey=key -o "cachedir=$PWD/cache-2" "s3://test/$writer"
        same "$("$reader" list -Ho fips far/data)" on
        verify "$reader" far/data
        "$reader" pool scrub --decrypt far > /dev/null
        "$reader" pool export far
    done
}

for check in "${checks[@]}"; do
    "check_$check"
    echo "$check: passed"
done
