#!/usr/bin/env bash
# Checks that the library builds with no optional feature and with each alone, and then lacks the others' dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A crates=([fuse]="fuser" [nbd]="rustls" [buckets]="object_store reqwest rust-ini rustls tokio")
for feature in "" fuse nbd buckets; do
    options=(-p cenote-store --locked --no-default-features --features "$feature")
    cargo clippy "${options[@]}" -- -D warnings
    found=$(cargo tree "${options[@]}" -e normal --prefix none | cut -d' ' -f1 | sort -u |
        sed -nE '/^(fuser|object_store|reqwest|rust-ini|rustls|tokio)$/p' | xargs)
    if [[ $found != "${feature:+${crates[$feature]}}" ]]; then
        echo "with the features '$feature', the library depends on: $found" >&2
        exit 1
    fi
done
