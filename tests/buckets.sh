#!/usr/bin/env bash
# Runs pools in a bucket against MinIO on 127.0.0.1, after installing that from conda-forge with micromamba. Needs FUSE.
#
#   tests/buckets.sh [CHECK...]
#   tests/buckets.sh bench [OPTION...]    runs `cenote bench bucket` against the same server
#
# CHECK is any of: features replicas refusals credentials hosts durability outage sealing space library frozen figures, which all run by default.
# CENOTE names the binary to use; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
checks=(features replicas refusals credentials hosts durability outage sealing space library frozen figures)
(($# == 0)) || checks=("$@")

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"

before_unmounting() {
    # A pool's server waits for its bucket, so it must not outlive that.
    cat "$workplace"/*.pid 2> /dev/null | xargs -r kill -9 2> /dev/null || true
    { jobs -p | xargs -r kill -9; wait; } 2> /dev/null || true
}
if [[ " ${checks[*]} " == *" library "* ]]; then
    cargo build --quiet --locked --manifest-path "$project/Cargo.toml" --workspace --example bucket
fi
make_workplace
# shellcheck source=tests/s3.sh
source "$project/tests/s3.sh"

# The command must fail, and say this.
refused_with() {
    ! "${@:2}" > refusal 2>&1 || fail "this should have failed: ${*:2}"
    grep -qe "$1" refusal || fail "expected '$1', and found: $(< refusal)"
}

start_server
if [[ ${checks[0]} == bench ]]; then
    cenote bench bucket s3://test "${checks[@]:1}"
    exit
fi

# Runs cenote as the host that is named first.
on() { CENOTE_HOME=$workplace/$1 cenote "${@:2}"; }
sealed=(-o encryption=on -o keyformat=raw -o "keylocation=$workplace/key")
# Makes the pool $1 on the host `a`, with the encrypted dataset `$1/data`.
new_pool() {
    pool=$1 url=s3://test/$1 data=$1/data
    on a pool create "${@:2}" "$pool" "$url"
    on a create "${sealed[@]}" "$data"
}
status() { on "$1" pool status -j "$pool" | grep -oP "\"$2\": ?\K\d+"; }
stored() { s3 size --json ":s3:test/$pool" | grep -oP '"bytes":\K\d+'; }
has() { on "$1" cp-out "$2" - | cmp - "$3"; }
is_published() { (($(status a unpublished) == 0)); }
# Mounts the dataset at the directory `mnt-HOST`, and keeps the id of the host's server in `HOST.pid`.
serve() {
    mkdir -p "mnt-$1"
    CENOTE_HOME=$workplace/$1 cenote mount --foreground "$data" "mnt-$1" 2>> "$1.log" &
    echo $! > "$1.pid"
    await mountpoint -q "mnt-$1"
}
stop() { on "$1" unmount "mnt-$1" && wait "$(< "$1.pid")" && rm "$1.pid"; }
crash() { kill -9 "$(< "$1.pid")" && { wait "$(< "$1.pid")" 2> /dev/null || true; } && rm "$1.pid" && umount -l "mnt-$1"; }
write() { dd if="$1" of="$2" bs=1M conv=fsync status=none; }

head -c 48M /dev/urandom > large
head -c 300K /dev/urandom > small
mkdir tree && seq 20000 | split -l 100 - tree/

check_features() {
    new_pool features -o cachesize=16M -o cachedir=cache -O dedup=on -O compression=zstd
    on a cp-in -r large tree "$data"
    on a cp-in large "$data:/again"
    (($(du -sb --apparent-size objects/test/features | cut -f1) < 60 << 20)) || fail "dedup has saved nothing"
    (($(du -sk cache | cut -f1) <= 16 << 10)) || fail "the cache has outgrown its size: $(du -sh cache)"
    on a snapshot "$data@one"
    on a clone "$data@one" "$pool/clone"
    on a rm "$data:/large"
    rm -r cache
    has a "$pool/clone:/large" large
    on a destroy "$pool/clone"

    # Damage in the cache heals from the bucket.
    on a cp-out -r "$data:/tree" tree.out && diff -r tree tree.out
    python3 - cache/*/0 << 'END'
import os, sys
file, at = os.open(sys.argv[1], os.O_RDWR), 0
try:
    while True:
        at = os.lseek(file, at, os.SEEK_DATA)
        at += os.pwrite(file, b"damage", at) + 3 * 4096 - 6
except OSError:
    assert at > 0
END
    on a cp-out -r "$data:/tree" tree.again && diff -r tree tree.again

    head -c 32 /dev/urandom > key2 && chmod 600 key2
    on a recrypt -o encryption=aes-256-ccm "$data"
    on a change-key -o keyformat=raw -o "keylocation=$workplace/key2" "$data"
    on a pool scrub --decrypt "$pool" > /dev/null
    on a pool check "$pool" > /dev/null
    on a send "$data@one" | cenote receive tank/home
    cenote cp-out --key-file key2 tank/home@one:/large - | cmp - large

    # An off-site backup, which another host mounts.
    cenote create "${sealed[@]}" tank/vault
    cenote cp-in small tank/vault
    cenote snapshot tank/vault@monday
    cenote send tank/vault@monday | on a receive "$pool/backup"
    on a pool export "$pool"
    on b pool import "$url"
    mkdir backup && on b mount --key-file key "$pool/backup@monday" backup
    cmp backup/small small
    on b unmount backup
    on b pool destroy "$pool"
    same "$(stored)" 0
}

check_replicas() {
    new_pool replicas
    for child in one two three; do cenote create -p -o dedup=on "tank/tree/$child"; done
    cenote snapshot -r tank/tree@1
    cenote send -R tank/tree@1 | on a receive "$pool/tree"
    cenote rename tank/tree/one tank/tree/first
    cenote destroy -r tank/tree/three
    cenote clone tank/tree/first@1 tank/tree/heir
    cenote promote tank/tree/heir
    for child in first two; do cenote cp-in small "tank/tree/$child"; done
    cenote snapshot -r tank/tree@2
    cenote send -R -i @1 tank/tree@2 > increment

    # What has arrived is in the bucket, although one dataset has failed.
    on a mkdir "$pool/tree/one:/stray"
    refused_with "has been modified" on a receive --prune "$pool/tree" < increment
    on c pool import -o readonly=on "$url"
    has c "$pool/tree/two@2:/small" small
    on c receive -nvF --prune "$pool/tree" < increment | grep -x "would destroy $pool/tree/three" > /dev/null
    on a receive -F --prune "$pool/tree" < increment
    on a pool check "$pool" > /dev/null

    on c send -R "$pool/tree@2" | cenote receive tank/restored
    names() { cenote list -Hr -t all -o name,origin "$1" | sed "s|$1||g"; }
    same "$(names tank/restored)" "$(names tank/tree)"
}

check_refusals() {
    new_pool refusals
    refused_with "the bucket 'absent' does not exist" on b pool create other s3://absent/pool
    AWS_SECRET_ACCESS_KEY=wrongwrong refused_with "refused the credentials" on b pool create other s3://test/other
    ! grep -q wrongwrong refusal || fail "a secret has been printed"
    refused_with "the prefix is in use" on b pool create other "$url"
    s3 copyto small :s3:test/occupied/letter
    refused_with "the prefix is in use.*letter" on b pool create other s3://test/occupied
    refused_with "'head' is missing" on b pool import s3://test/nothing
    refused_with "at least 16M" on b pool create -o cachesize=1M other s3://test/other
    refused_with "in a bucket.*no groups" on a pool add "$pool" extra
    refused_with "in a bucket.*no mirror" on a pool split "$pool" side
    refused_with "in a bucket.*offline" on a pool offline "$pool" "$url"
    refused_with "a bucket holds a whole pool" on b pool import "$url" renamed

    on a cp-in large "$data"
    local lost port
    lost=$(s3 lsf --min-size 8M ":s3:test/$pool/data" | sed -n 2p)
    s3 deletefile ":s3:test/$pool/data/$lost"
    on b pool import -o readonly=on "$url"
    refused_with "missing.*$lost" on b cp-out "$data:/large" large.out
    # A scrub reads the bucket, and the writer's cache still has what that has lost.
    on a pool scrub "$pool" > /dev/null
    await has b "$data:/large" large

    port=$(free_port) && mkdir -p careless/test
    rclone serve s3 --config /dev/null --addr "127.0.0.1:$port" --auth-key dummy,dummydummy careless 2> /dev/null &
    AWS_ENDPOINT_URL=http://127.0.0.1:$port refused_with "127.0.0.1:$port ignores If-" on b pool create other s3://test/other
    kill $!
}

check_credentials() (
    new_pool credentials
    ! grep -rqa dummydummy a || fail "a secret has been stored"
    unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
    # A metadata service, which notes that it has been asked.
    port=$(free_port)
    python3 - "$port" << 'END' &
import http.server, json, sys
class Metadata(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        open("asked", "w").close()
        key = {"AccessKeyId": "dummy", "SecretAccessKey": "dummydummy", "Token": "", "Expiration": "2100-01-01T00:00:00Z"}
        self.send_response(200), self.end_headers()
        self.wfile.write((json.dumps(key) if self.path.endswith("/role") else "role").encode())
    do_PUT = do_GET
    def log_message(*_): pass
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Metadata).serve_forever()
END
    trap 'kill $!' EXIT
    export AWS_EC2_METADATA_SERVICE_ENDPOINT=http://127.0.0.1:$port
    await bash -c ": < /dev/tcp/127.0.0.1/$port"
    refused_with "no credentials" on b pool import -o readonly=on "$url"
    [[ ! -e asked ]] || fail "the metadata service was asked without a word"
    on c pool import -o readonly=on -o credentials=instance-role "$url"
    [[ -e asked ]] || fail "the metadata service was not asked"

    mkdir .aws
    printf '\xef\xbb\xbf[backup]\r\nAWS_Access_Key_Id = dummy \r\naws_secret_access_key=dummydummy\r\n' > .aws/credentials
    printf '[profile backup]\nendpoint_url = %s\n' "$AWS_ENDPOINT_URL" > .aws/config
    unset AWS_ENDPOINT_URL
    on b pool import -o readonly=on -o credentials=profile:backup "$url"
    AWS_PROFILE=backup on a cp-in small "$data"
    has b "$data:/small" small
    rm -r .aws
)

check_hosts() {
    new_pool hosts
    serve a
    on c pool import -o readonly=on "$url"
    serve c
    refused_with "read-only" on c snapshot "$data@no"
    write small mnt-a/first
    await cmp mnt-c/first small

    refused_with "in use by the host" on b pool import "$url"
    kill -STOP "$(< a.pid)"
    on b pool import -f "$url"
    on b cp-in small "$data:/second"
    on b pool trim "$pool"
    kill -CONT "$(< a.pid)"
    write small mnt-a/late 2> /dev/null || true
    refused_with "taken it over" on a pool sync "$pool"
    refused_with "" write small mnt-a/later
    crash a
    refused_with "taken it over" on a snapshot "$data@no"
    await cmp mnt-c/second small
    same "$(on b ls "$data" | xargs)" "first second"
    stop c
    on b pool check "$pool" > /dev/null
}

check_durability() {
    new_pool durability -o cachedir=durable
    serve a
    write small mnt-a/cached
    crash a
    has a "$data:/cached" small
    on a pool sync "$pool"
    rm -r durable
    has a "$data:/cached" small

    # Nobody asks for this one to be published.
    serve a
    write small mnt-a/unasked
    on c pool import -o readonly=on "$url"
    await has c "$data:/unasked" small
    await is_published

    on a pool set fsync=bucket "$pool"
    write small mnt-a/awaited
    crash a
    on b pool import -f "$url"
    has b "$data:/awaited" small
}

check_outage() {
    new_pool outage -o cachesize=16M
    kill -9 "$minio" && { wait "$minio" 2> /dev/null || true; }
    CENOTE_BUCKET_PATIENCE=1 refused_with "gave up.*refused" on a cp-in small "$data"
    on a cp-in small "$data" 2> retried &
    local writer=$!
    await grep -q retrying retried
    start_server
    wait "$writer"

    serve a
    kill -9 "$minio" && { wait "$minio" 2> /dev/null || true; }
    write large mnt-a/large &
    writer=$!
    await eval "on a pool status $pool | grep 'out of reach'"
    (($(status a unpublished) > 0)) || fail "the status shows no lag"
    kill -0 "$writer" || fail "the writer has not been held back"
    start_server
    wait "$writer"
    stop a
    on c pool import -o readonly=on "$url"
    has c "$data:/large" large
}

check_sealing() {
    new_pool sealing -o bucketkey=key
    on a create -o org:client=Initech "$pool/payroll"
    on a cp-in -r tree "$pool/payroll"
    same "$(s3 cat ":s3:test/$pool" | { grep -ac 'payroll\|Initech\|19999' || true; })" 0
    refused_with "needs its bucketkey" on b pool import -o readonly=on "$url"
    head -c 32 /dev/urandom > wrong && chmod 600 wrong
    refused_with "wrong bucketkey" on b pool import -o readonly=on -o bucketkey=wrong "$url"

    s3 copyto ":s3:test/$pool/head" old-head
    on a destroy "$pool/payroll"
    on b pool import -o readonly=on -o bucketkey=key "$url"
    s3 copyto --ignore-times old-head ":s3:test/$pool/head"
    refused_with "rolled back" on b list -r "$pool"
    refused_with "rolled back" on a snapshot "$data@no"
}

check_space() {
    new_pool space
    on a set recordsize=16K "$data"
    serve a
    write large mnt-a/table
    for _ in {1..8}; do
        python3 -c '
import os, random
table = os.open("mnt-a/table", os.O_RDWR)
for _ in range(1000): os.pwrite(table, os.urandom(16384), 16384 * random.randrange(3072))
os.fsync(table)'
        on a pool sync "$pool"
        await eval '(($(stored) <= 2 * 48 << 20))'
    done
    cp mnt-a/table table
    stop a
    on a pool trim "$pool"
    (($(stored) < 58 << 20)) || fail "a trim has left $(stored) bytes"

    # A writer is killed with uploads that no head reaches.
    CENOTE_HOME=$workplace/a cenote cp-in - "$data:/endless" < /dev/urandom &
    await eval '(($(stored) > 80 << 20))'
    kill -9 $! && { wait $! 2> /dev/null || true; }
    on a rm "$data:/endless" 2> /dev/null || true
    on a pool trim "$pool"
    (($(stored) < 58 << 20)) || fail "a killed writer has left $(stored) bytes"
    on c pool import -o readonly=on "$url"
    has c "$data:/table" table
}

check_library() {
    same "$("$project/target/debug/examples/bucket" s3://test/library hosts)" "hello from the first host"
}

check_frozen() {
    local pool options
    for pool in bucket-{plain,sealed,crashed}; do (
        mkdir "$pool" && cd "$pool"
        tar xf "$project/testdata/features/$pool.tar.xz" --no-same-owner --warning=no-timestamp
        s3 copy bucket ":s3:test/$pool"
        as() { CENOTE_HOME=$PWD/$1 cenote "${@:2}"; }
        options=("s3://test/$pool")
        [[ $pool != *-sealed ]] || options+=(-o bucketkey=keys/bucket)
        if [[ $pool == *-crashed ]]; then
            as reader pool import -o readonly=on "${options[@]}"
            same "$(as reader ls --key-file keys/raw "$pool/vault" | xargs)" "inline noise records"
        fi
        # This gives a frozen link the present endpoint. The cache is where that link has it.
        as home pool import -o cachedir=/proc/self/cwd/cache "${options[@]}"
        [[ $pool != *-sealed ]] || same "$(as home pool get -Ho value fsync "$pool")" bucket
        compare_frozen as home
        as home cp-in ../small "$pool/plain"
        cp ../small "expected/$pool/plain.files"
        as home pool trim "$pool"
        as home pool export "$pool"

        as other pool import "${options[@]}"
        compare_frozen as other
        as other pool check "$pool" > /dev/null
        as other pool scrub --decrypt --key-file keys/raw "$pool" | grep "repaired 0B, no errors" > /dev/null
    ) done
}

check_figures() {
    cenote -q bench bucket -H s3://test/bench --size 2M --files 20 --seconds 0.05 --runs 1 > figures 2> notes || fail "$(< notes)"
    same "$(cut -f2 figures | grep -c 'rclone\|restic\|cenote')" 7
    pool=bench && same "$(stored)" 0
}

for check in "${checks[@]}"; do
    SECONDS=0
    "check_$check"
    echo "$check: passed in $SECONDS s"
done
