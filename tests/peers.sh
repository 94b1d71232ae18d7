#!/usr/bin/env bash
# Runs each workload on the host's file system, on cenote and on other encrypting tools, after installing
# them from Debian. Needs root. All arms are interleaved, in an order that rotates, with warm caches.
#
#   tests/peers.sh [RUNS [PERCENT [WORKLOAD...]]]
#
# RUNS defaults to 3. PERCENT scales the data: 100 is a 1.3 GiB file, 20,000 small files, 200,000 writes
# of 4 KiB and a 1 GiB table. ARMS, if set, lists the only arms to run beside the host.
# WORKLOAD is any of: copy files stream oltp. Work is done in TMPDIR.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
runs=${1:-3} percent=${2:-100} workloads=("${@:3}")
((${#workloads[@]})) || workloads=(copy files stream oltp)
((EUID == 0)) || { echo "this needs root, to install packages" >&2; exit 1; }

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
install_packages fuse3 fio python3 gocryptfs securefs restic borgbackup age
out=$(mktemp -d -p /dev/shm)
before_unmounting() { rm -rf "$out"; }
make_workplace

# Key derivation is kept out of the times: it is done at mounting, or is as cheap as the tool allows.
export RESTIC_PASSWORD=benchmark RESTIC_CACHE_DIR=$PWD/cache BORG_PASSPHRASE=benchmark BORG_BASE_DIR=$PWD/cache
echo benchmark > password
age-keygen -o identity 2> /dev/null
mkdir host gocryptfs{,.store} securefs{,.store} mount-on mount-ccm
gocryptfs -q -init -scryptn 10 -passfile password gocryptfs.store
securefs create --rounds 1 --pass benchmark securefs.store > /dev/null 2>&1
cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/on
cenote create -o encryption=aes-256-ccm -o keyformat=raw -o keylocation=key tank/ccm

open() {
    case $1 in
        mount-*) cenote mount "tank/${1#mount-}" "$1" ;;
        gocryptfs) gocryptfs -q -nosyslog -passfile password gocryptfs.store gocryptfs > /dev/null 2>&1 ;;
        securefs)
            securefs mount -b --log /dev/null --pass benchmark securefs.store securefs > /dev/null 2>&1
            until mountpoint -q securefs; do sleep 0.02; done ;;
    esac
}
close() {
    case $1 in
        mount-*) cenote unmount "$1" ;;
        gocryptfs | securefs) fusermount3 -u "$1" ;;
    esac
}

# record STEP ARM FIGURE, and timed STEP ARM COMMAND...
record() { echo "$1 $2 $3" >> results; }
timed() {
    sync -f .
    local start=$EPOCHREALTIME
    "${@:3}"
    record "$1" "$2" "$(awk "BEGIN { print $EPOCHREALTIME - $start }")"
}

# store ARM SOURCE ends when the copy is durable.
store() {
    case $1 in
        cp-*) cenote -q cp-in -r "$2" "tank/${1#cp-}" ;;
        restic) restic -q -r restic backup "$2" ;;
        borg) borg create borg::copy "$2" ;;
        age) age -e -i identity -o sealed.age "$2" ;;
        *) cp -a --reflink=never "$2" "$1/" && sync "$1/$2" ;;
    esac
    sync -f .
}
fetch() {
    case $1 in
        cp-*) cenote -q cp-out -r "tank/${1#cp-}:/$2" "$out" ;;
        restic) restic -q -r restic restore latest -t "$out" > /dev/null ;;
        borg) (cd "$out" && borg extract "$workplace/borg::copy") ;;
        age) age -d -i identity -o "$out/$2" sealed.age ;;
        *) cp -a --reflink=never "$1/$2" "$out" ;;
    esac
}

# copy_trial STEP ARM SOURCE
copy_trial() {
    case $2 in
        restic) restic -q -r restic init > /dev/null ;;
        borg) borg init -e repokey borg 2> /dev/null ;;
    esac
    open "$2"
    timed "$1-in" "$2" store "$2" "$3"
    close "$2" && open "$2"
    timed "$1-out" "$2" fetch "$2" "$3"
    diff -r "$3" "$out/$3"
    [[ $2 != cp-* ]] || cenote rm -r "tank/${2#cp-}:/$3"
    rm -rf "${out:?}/$3" "${2:?}/$3" restic borg sealed.age cache
    close "$2"
}
trial_copy() { copy_trial copy "$1" large; }
trial_files() { copy_trial files "$1" tree; }

trial_stream() {
    open "$1"
    timed stream-write "$1" dd if=large of="$1/stream" bs=4K count=$((2000 * percent)) conv=fsync status=none
    close "$1" && open "$1"
    timed stream-read "$1" dd if="$1/stream" of=/dev/null bs=4K status=none
    cmp -n $((2000 * 4096 * percent)) large "$1/stream"
    rm "$1/stream"
    close "$1"
}

trial_oltp() {
    cenote set recordsize=8K tank
    open "$1"
    dd if=large of="$1/table" bs=1M count=$((1024 * percent / 100)) conv=fsync status=none
    cat "$1/table" > /dev/null
    sync -f .
    record oltp-iops "$1" "$(fio --name=oltp --filename="$1/table" --rw=randrw --rwmixread=70 --bs=8k --fdatasync=32 \
        --invalidate=0 --norandommap --time_based --runtime=4 --minimal | awk -F';' '{ print $8 + $49 }')"
    rm "$1/table"
    close "$1"
    cenote inherit recordsize tank
}

head -c $((1331 * percent / 100))M /dev/urandom > large
python3 - $((200 * percent)) <<'END'
import os, random, sys
random.seed(0)
for number in range(int(sys.argv[1])):
    os.makedirs(f"tree/{number // 64}", exist_ok=True)
    with open(f"tree/{number // 64}/{number}", "wb") as file:
        file.write(random.randbytes(round(2458 * random.lognormvariate(0, 1))))
END

for workload in "${workloads[@]}"; do
    arms=(host mount-on mount-ccm gocryptfs securefs)
    [[ $workload != copy && $workload != files ]] || arms+=(cp-on cp-ccm restic borg)
    [[ $workload != copy ]] || arms+=(age)
    [[ -z ${ARMS:-} ]] || mapfile -t arms < <(printf '%s\n' "${arms[@]}" | grep -xE "host|${ARMS// /|}")
    for ((round = 0; round < runs; round++)); do
        turn=$((round % ${#arms[@]}))
        for arm in "${arms[@]:turn}" "${arms[@]:0:turn}"; do "trial_$workload" "$arm"; done
    done
done

echo "Seconds, but for oltp-iops. cp-* is cenote cp-in and cp-out, and mount-* a cenote mount."
python3 - <<'END'
from statistics import median
figures = {}
for line in open("results"):
    step, arm, figure = line.split()
    figures.setdefault(step, {}).setdefault(arm, []).append(float(figure))
print(f"{'STEP':13}{'ARM':11}{'MEDIAN':>10}{'MIN':>10}{'MAX':>10}{'VS_HOST':>9}")
for step, arms in figures.items():
    for arm, runs in arms.items():
        ratio = median(runs) / median(arms["host"])
        print(f"{step:13}{arm:11}{median(runs):10.2f}{min(runs):10.2f}{max(runs):10.2f}{ratio:9.2f}")
END
