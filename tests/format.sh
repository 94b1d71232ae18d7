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
