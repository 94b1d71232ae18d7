#!/usr/bin/env bash
# Extracts every dataset of the frozen pools with read_pool.py, which knows only docs/format.md.
# Then it checks that every feature, catalog kind and stream message that the code knows is in a frozen file.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install_reader

note_structures() { "$python" "$project/tests/list_structures.py" "$@" >> "$work/frozen"; }

for archive in "$project"/testdata/*/*.tar.xz; do
    name=$(basename "$archive" .tar.xz)
    cd "$(mktemp -dp "$work")"
    tar xf "$archive" --warning=no-timestamp
    case $name in
        streams) for stream in streams/*.stream; do note_structures "$stream"; done; continue ;;
        bucket-plain) pool=(bucket) ;;
        bucket-sealed) pool=(bucket --bucket-key keys/bucket) ;;
        bucket-crashed) pool=(bucket --link home/buckets/*) ;;
        *) pool=("$name".*) && note_structures "${pool[@]}" ;;
    esac
    [[ ! -e keys/backup ]] || note_structures keys/backup
    while read -r dataset key; do
        options=()
        [[ $key == - ]] || options=(--key-file "keys/$key")
        "$python" "$project/tests/read_pool.py" "${options[@]}" "$dataset" found "${pool[@]}"
        diff -r --no-dereference "expected/$dataset.files" found
        rm -r found
        echo "$name: $dataset is as expected"
    done < contents
done

# Prints what PATTERN matches in a file of store/src/format, and fails if that is nothing.
declared() { grep -zoP "$2" "$project/store/src/format/$1" | tr '\0' '\n'; }
is_frozen() { grep -qxE "$1" "$work/frozen" || fail "no file in testdata has this: $1"; }

features=$(declared feature.rs ': &str =\s+"\K[^"]+')
for feature in $features; do
    is_frozen "(pool|stream) feature $feature"
    grep -qx "### \`$feature\`" "$project"/docs/{format,stream}.md || fail "the feature '$feature' has no section in the docs"
done
for feature in file_flags fips volumes; do is_frozen "pool feature $feature" && is_frozen "stream feature $feature"; done
is_frozen "backup feature fips"
kinds=$(declared catalog.rs '\n    \w+ = \K\d+(?=,)')
for kind in $kinds; do is_frozen "catalog kind $kind"; done
tags=$(declared stream.rs '\n +\K\d+(?= => )')
for tag in $tags; do is_frozen "message $tag"; done
for standing in 0 1 2; do is_frozen "standing $standing"; done
echo "$(wc -w <<< "$features") features, $(wc -w <<< "$kinds") catalog kinds and $(wc -w <<< "$tags") messages are frozen"
