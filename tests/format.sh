#!/usr/bin/env bash
# Extracts every dataset of the frozen pools with read_pool.py, which knows only docs/format.md.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
environment=$project/target/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

[[ -x $environment/bin/pip ]] || python3 -m venv "$environment"
"$environment/bin/pip" install --quiet --disable-pip-version-check argon2-cffi blake3 cryptography lz4 xxhash zstandard

for archive in "$project"/testdata/*/*.tar.xz; do
    name=$(basename "$archive" .tar.xz)
    [[ $name != streams ]] || continue
    cd "$(mktemp -dp "$work")"
    tar xf "$archive" --warning=no-timestamp
    while read -r dataset key; do
        options=()
        [[ $key == - ]] || options=(--key-file "keys/$key")
        "$environment/bin/python" "$project/tests/read_pool.py" "${options[@]}" "$dataset" found "$name".*
        diff -r --no-dereference "expected/$dataset.files" found
        rm -r found
        echo "$name: $dataset is as expected"
    done < contents
done

# No frozen pool has a volume yet, so one is made.
cd "$(mktemp -dp "$work")"
cenote() { CENOTE_HOME=home cargo run --quiet --manifest-path "$project/Cargo.toml" -- "$@"; }
(umask 077 && head -c 32 /dev/urandom > key)
head -c 100000 /dev/urandom > image
cenote pool create tank
cenote create -V 1M -o encryption=on -o keyformat=raw -o keylocation=key tank/disk
cenote cp-in image tank/disk
"$environment/bin/python" "$project/tests/read_pool.py" --key-file key tank/disk found tank.pool
truncate -s 1M image
cmp image found/volume
echo "a volume is as expected"

# Nor has one a dataset with fips=on.
(umask 077 && echo 'correct horse battery' > phrase)
mkdir tree && mv image tree && echo small > tree/small
for cipher in aes-128-gcm aes-256-gcm; do
    cenote create -o fips=on -o "encryption=$cipher" -o pbkdf2iters=100000 -o keylocation=phrase "tank/$cipher"
    cenote cp-in -r tree "tank/$cipher"
    "$environment/bin/python" "$project/tests/read_pool.py" --key-file phrase "tank/$cipher" "$cipher" tank.pool
    diff -r tree "$cipher/tree"
    echo "fips=on with $cipher is as expected"
done

# Nor has one records with several copies, or a file system with a refreservation.
cenote create -o copies=3 -o refreservation=1M tank/thrice
cenote cp-in -r tree tank/thrice
"$environment/bin/python" "$project/tests/read_pool.py" tank/thrice thrice tank.pool
diff -r tree thrice/tree
echo "copies=3 is as expected"

# Nor has any several groups. This one starts as a frozen pool.
cd "$(mktemp -dp "$work")"
tar xf "$project/testdata/1/single.tar.xz" --warning=no-timestamp
cenote pool import single.*
pool=$(cenote pool list -Ho name)
cenote pool add -f "$pool" raidz2 single.{a,b,c,d} mirror single.{e,f}
head -c 3000000 /dev/urandom > large
cenote create "$pool/spread"
cenote cp-in large "$pool/spread"
"$environment/bin/python" "$project/tests/read_pool.py" "$pool/spread" found single.*
cmp large found/large
echo "a pool of three groups is as expected"
