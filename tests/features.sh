#!/usr/bin/env bash
# Checks that the library builds with no optional feature and with each alone, and then lacks the others' dependencies.
# Without any, it must use a pool that a full cenote serves, and refuse a bucket. That part needs FUSE.
# CENOTE names the binary to use; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
cd "$project"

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

cargo build --quiet -p cenote-store --locked --no-default-features --examples --config profile.dev.package.cenote-store.opt-level=0
examples=$project/target/debug/examples

# shellcheck source=tests/common.sh
source tests/common.sh
before_unmounting() { :; }
make_workplace
mkdir m && cenote mount tank m
same "$("$examples/publish" tank.pool 1.0) $(< m/current/run)" "echo 1.0 echo 1.0"
same "$("$examples/counter" tank.pool) $("$examples/counter" tank.pool)" "1 2"
cenote unmount m
# Nothing listens at this address, and no request is made.
! AWS_ENDPOINT_URL=http://127.0.0.1:1 "$examples/bucket" s3://test/pool hosts 2> refusal || fail "a bucket was accepted"
grep -q "without the 'buckets' feature" refusal || fail "$(< refusal)"
