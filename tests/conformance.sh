#!/usr/bin/env bash
# Runs other people's programs on an aes-256-ccm mount, after installing them. Needs root and Debian.
#
#   tests/conformance.sh short|long [CHECK...]
#
# CHECK is any of: pjdfstest fsx fio git rsync sqlite postgres, which all run by default, and pgbench,
# which compares transaction rates and also runs by default in the long form.
# CENOTE names the binary to use, and CENOTE_TOOLS where cargo installs; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
form=${1:-}
shift || true
case $form in
    short) fsx_operations=10000 fio_size=32M rows=2000 scale=1 seconds=3 checks=() ;;
    long) fsx_operations=1000000 fio_size=512M rows=50000 scale=20 seconds=15 checks=(pgbench) ;;
    *) sed -n '2,8s/^# \?//p' "$0" >&2; exit 2 ;;
esac
checks=(pjdfstest fsx fio git rsync sqlite postgres "${checks[@]}")
(($# == 0)) || checks=("$@")
((EUID == 0)) || { echo "this needs root, to install packages and to act as other users" >&2; exit 1; }

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
install_packages acl fuse3 fio git rsync sqlite3 postgresql libacl1-dev
tools=${CENOTE_TOOLS:-$project/target/tools}
[[ -x $tools/bin/pjdfstest ]] || cargo install --quiet --root "$tools" --debug pjdfstest@0.2.2
[[ -x $tools/bin/fsx ]] || CARGO_PROFILE_RELEASE_OPT_LEVEL=1 cargo install --quiet --root "$tools" fsx@0.3.2
PATH=$tools/bin:$(dirname "$(printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -V | tail -n 1)"):$PATH

before_unmounting() { stop_postgres immediate 2>/dev/null || true; }
make_workplace
cenote create -o encryption=aes-256-ccm -o keyformat=raw -o keylocation=key tank/sealed
mkdir sealed

# In the foreground, so that its process id is known.
serve() {
    cenote mount --foreground -o allow_other,suid,dev tank/sealed sealed &
    server=$!
    until mountpoint -q sealed; do kill -0 "$server" && sleep 0.02; done
}
remount() { cenote unmount sealed && wait "$server" && serve; }

check_pjdfstest() {
    cat > pjdfstest.toml <<END
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
END
    mkdir sealed/pjdfstest second
    pjdfstest -c pjdfstest.toml -p "$PWD/sealed/pjdfstest" -s "$PWD/second" > pjdfstest.log 2>&1 ||
        { grep -v ' ok$' pjdfstest.log; return 1; }
    grep -A1 'skipped$' pjdfstest.log | grep -v '^--' || true
    tail -n 1 pjdfstest.log
}

# check_fsx ALIGNMENT LONGEST OPERATIONS
check_fsx() {
    cat > fsx.toml <<END
flen = 600000
[opsize]
min = $1
max = $2
align = $1
[weights]
close_open = 1
read = 10
write = 10
mapread = 10
mapwrite = 3
invalidate = 1
truncate = 2
fsync = 0.2
fdatasync = 0.2
# Aligning can round a length down to zero, which the kernel refuses.
posix_fallocate = $(($1 == 1))
punch_hole = 2
sendfile = 1
posix_fadvise = 1
copy_file_range = 3
END
    # Each process leaks the mappings that it invalidates, and slows down, so none does more than 10,000.
    local left
    for ((left = $3; left > 0; left -= 10000)); do
        fsx -f fsx.toml -N $((left < 10000 ? left : 10000)) -P . sealed/fsx 2> fsx.log || { head -n 20 fsx.log; return 1; }
    done | uniq -c
    local sum && sum=$(cksum < sealed/fsx)
    remount
    [[ $(cksum < sealed/fsx) == "$sum" ]]
}

check_fio() {
    local job=(fio --directory=sealed --size="$fio_size" --verify=crc32c --verify_fatal=1 --verify_state_save=0
        --output=fio.log --name=small --rw=randwrite --bsrange=1k-24k --fdatasync=64
        --name=mapped --ioengine=mmap --rw=randwrite --bs=64k
        --name=direct --ioengine=libaio --direct=1 --iodepth=8 --rw=randwrite --bs=192k)
    "${job[@]}" || { cat fio.log; return 1; }
    remount
    "${job[@]}" --verify_only || { cat fio.log; return 1; }
    rm sealed/{small,mapped,direct}.*
}

check_git() {
    local git=(git -C sealed/git -c user.name=test -c user.email=test@example.invalid -c gc.auto=0)
    git init -q sealed/git
    for part in store cli docs tests; do
        cp -r "$project/$part" sealed/git
        "${git[@]}" add -A && "${git[@]}" commit -qm "Add $part"
    done
    "${git[@]}" gc -q --aggressive
    "${git[@]}" checkout -q HEAD~3 && "${git[@]}" checkout -q -
    remount
    "${git[@]}" fsck --full --strict
    [[ -z $("${git[@]}" status --porcelain) ]]
}

check_rsync() {
    local source=/usr/share/perl*
    [[ $form == short ]] || source=/usr/share
    # shellcheck disable=SC2086
    rsync -aHAX $source sealed/rsync/
    remount
    # shellcheck disable=SC2086
    ! rsync -aHAXcni --delete $source sealed/rsync/ | grep .
}

check_sqlite() {
    local mode writers
    for mode in delete wal; do
        local database=sealed/$mode.db
        sqlite3 "$database" "pragma journal_mode=$mode; create table t(n integer, filler blob); create index i on t(filler)" > /dev/null
        writers=()
        for _ in 1 2; do
            seq "$rows" | awk '{ if ($1 % 20 == 1) print "begin immediate;"
                print "insert into t values(" $1 ", randomblob(300));"; if ($1 % 20 == 0) print "commit;" }' |
                sqlite3 -bail -cmd '.timeout 600000' "$database" &
            writers+=($!)
        done
        for writer in "${writers[@]}"; do wait "$writer"; done
        sqlite3 "$database" vacuum
        remount
        [[ $(sqlite3 "$database" 'pragma integrity_check; select sum(n) from t') == ok$'\n'$((rows * (rows + 1))) ]]
    done
}

as_postgres() { runuser -u postgres -- env PATH="$PATH" PGHOST="$PWD/sockets" PGDATABASE=postgres "$@"; }
start_postgres() {
    cluster=$1
    as_postgres pg_ctl -sw -D "$cluster" -l sockets/log -o "-c listen_addresses= -k $PWD/sockets" start
}
stop_postgres() { as_postgres pg_ctl -sw -D "${cluster:-none}" -m "$1" stop; }
make_cluster() {
    install -d -o postgres sockets "$1"
    as_postgres initdb --data-checksums -A trust -D "$1" > /dev/null
    start_postgres "$1"
    as_postgres pgbench -qi -s "$scale" 2> /dev/null
}

# Kills the mount's server under load. Every transaction that was acknowledged must be there afterwards.
check_postgres() {
    cenote set recordsize=8K tank/sealed
    make_cluster sealed/postgres
    as_postgres psql -qc 'create table acknowledged(n integer primary key)'
    as_postgres pgbench -c 3 -T 600 > /dev/null 2>&1 &
    local load=$!
    seq 10000000 | sed 's/.*/insert into acknowledged values(&);\n\\echo &/' |
        as_postgres psql -q -v ON_ERROR_STOP=1 > acknowledged 2> /dev/null &
    local witness=$! postmaster && postmaster=$(head -n 1 sealed/postgres/postmaster.pid)
    sleep "$seconds"
    kill -9 "$server"
    wait "$server" "$load" "$witness" 2> /dev/null || true
    kill -QUIT "$postmaster" 2> /dev/null || true
    tail --pid="$postmaster" -s 0.1 -f /dev/null

    cenote unmount sealed
    serve
    start_postgres sealed/postgres
    local last && last=$(tail -n 1 acknowledged)
    ((last > 0))
    [[ $(as_postgres psql -Atc "select count(*) from acknowledged where n <= $last") == "$last" ]]
    [[ $(as_postgres psql -Atc 'select sum(abalance) = (select sum(delta) from pgbench_history) from pgbench_accounts') == t ]]
    as_postgres pg_amcheck --install-missing --heapallindexed --parent-check
    stop_postgres fast
    cenote inherit recordsize tank/sealed
    echo "all $last acknowledged transactions are there"
}

# Three interleaved runs on each of the host, a plain mount and the encrypted one.
check_pgbench() {
    cenote create -o recordsize=8K tank/plain
    cenote set recordsize=8K tank/sealed
    mkdir host plain
    cenote mount -o allow_other tank/plain plain
    local places=(host plain sealed) place round
    for place in "${places[@]}"; do make_cluster "$place/pgbench" && stop_postgres fast; done
    for round in 0 1 2; do
        for place in "${places[@]:round}" "${places[@]:0:round}"; do
            sync -f . && start_postgres "$place/pgbench"
            as_postgres pgbench -c 4 -j 2 -T "$seconds" 2> /dev/null | awk '$1 == "tps" { print $3 }' >> "$place.tps"
            stop_postgres fast
        done
    done
    for place in "${places[@]}"; do echo "$place" "$(sort -n "$place.tps" | xargs)"; done | awk '
        { median[$1] = $3; printf "%-7s %6.0f transactions a second (%.0f to %.0f)\n", $1, $3, $2, $4 }
        END { printf "aes-256-ccm makes %.3fx those of the plain dataset, and %.3fx those of the host\n",
            median["sealed"] / median["plain"], median["sealed"] / median["host"] }'
    cenote unmount plain
}

serve
for check in "${checks[@]}"; do
    echo "== $check"
    if [[ $check == fsx ]]; then
        check_fsx 1 32768 "$fsx_operations"
        # Records that line up are shared by a range copy, and dropped whole by a punch.
        check_fsx 65536 300000 $((fsx_operations / 50 + 500))
    else
        "check_$check"
    fi
done
cenote unmount sealed
cenote pool scrub --decrypt tank
cenote pool check tank
echo "all passed"
