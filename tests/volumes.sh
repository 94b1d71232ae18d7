#!/usr/bin/env bash
# Runs other people's NBD clients and ext4 on encrypted volumes, after installing them. Needs root and Debian.
#
#   tests/volumes.sh [CHECK...]
#
# CHECK is any of: qemu nbdcopy fio tls ext4, which run by default, and vm, which needs qemu-system-x86_64.
# CENOTE names the binary to use; TMPDIR is where the work is done.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
checks=(qemu nbdcopy fio tls ext4)
(($# == 0)) || checks=("$@")
((EUID == 0)) || { echo "this needs root, to install packages and to use a loop device" >&2; exit 1; }

# shellcheck source=tests/common.sh
source "$project/tests/common.sh"
install_packages qemu-utils libnbd-bin fio e2fsprogs fuse3 openssl

before_unmounting() {
    ! mountpoint -q "$workplace/files" || umount -l "$workplace/files"
    [[ -z ${loop:-} ]] || losetup -d "$loop"
    cenote share -H | cut -f1 | xargs -r cenote unshare
}
make_workplace
cenote create -o encryption=on -o keyformat=raw -o keylocation=key tank/sealed

refused() { ! "$@" > refusal 2>&1 || fail "this should have failed: $*"; }
# Makes a volume, and shares it at $uri.
new_volume() {
    volume=tank/sealed/$1 uri="nbd+unix:///?socket=$1.sock"
    cenote create -V "$2" "$volume"
    cenote share "$volume" "$1.sock"
}
# The offset and length of each run of data.
data_of() { qemu-img map -f raw --output=json "$1" | grep '"data": true' | grep -oP '"(start|length)": \K\d+' | xargs; }
referenced() { cenote get -Hp -o value referenced "$1"; }

truncate -s 64M image
head -c 8M /dev/urandom | dd of=image bs=1M seek=4 conv=notrunc iflag=fullblock status=none
head -c 1M /dev/urandom | dd of=image bs=1M seek=63 conv=notrunc iflag=fullblock status=none

check_qemu() {
    new_volume qemu 64M
    qemu-img convert -n -f raw -O raw image "$uri"
    qemu-img compare -q -f raw -F raw image "$uri"
    same "$(data_of "$uri")" "4194304 8388608 66060288 1048576"
    cenote snapshot "$volume@image"

    qemu-io -f raw -d unmap "$uri" -c 'write -P 17 1 70001' -c 'write -f -P 34 3000 5' -c 'write -z 20000 777' \
        -c 'discard 4M 8M' -c 'write -z -u 63M 512K' -c flush > /dev/null
    qemu-io -f raw -r "$uri" -c 'read -P 0 0 1' -c 'read -P 17 1 2999' -c 'read -P 34 3000 5' \
        -c 'read -P 0 20000 777' -c 'read -P 17 20777 49225' -c 'read -P 0 70002 60M' > /dev/null
    refused qemu-io -f raw -r "$uri" -c 'read -P 18 1 1'
    same "$(data_of "$uri")" "0 81920 66584576 524288"
    cenote unshare "$volume"
    (($(referenced "$volume") < 1 << 20)) || fail "a trim has freed nothing"

    cenote share "$volume@image" qemu.sock
    refused qemu-io -f raw "$uri" -c 'write 0 512'
    qemu-img convert -f raw -O qcow2 "$uri" copy.qcow2
    qemu-img compare -q -f raw -F qcow2 image copy.qcow2
}

check_nbdcopy() {
    new_volume nbdcopy 64M
    for ability in multi-conn fua trim zero fast-zero structured-reply; do nbdinfo --can "$ability" "$uri"; done
    nbdinfo --list "$uri" | grep -q "^export=\"$volume\""
    head -c 64M /dev/urandom | nbdcopy - "$uri"
    nbdcopy --connections=4 --threads=4 --flush image "$uri"
    nbdcopy --connections=4 --threads=4 "$uri" copy
    cmp image copy
    same "$(nbdinfo --map --totals "$uri" | awk '$4 == "data" { print $1 }')" $((9 << 20))
    cenote set volsize=128M "$volume"
    same "$(nbdinfo --size "$uri")" $((128 << 20))
}

check_fio() {
    new_volume fio 96M
    local job=(fio --name=mix --ioengine=nbd "--uri=$uri" --rw=randwrite --bsrange=512-128k --iodepth=16 --numjobs=3
        --size=32M --offset_increment=32M --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=fio.log)
    "${job[@]}" --fsync=32 || { cat fio.log; false; }
    cenote unshare "$volume"
    cenote share "$volume" fio.sock
    "${job[@]}" --verify_only || { cat fio.log; false; }
}

# Gives the directory $1 a certificate for the role $2 from the authority $3, as qemu lays them out.
certify() {
    mkdir -p "$1"
    cp authority.pem "$1/ca-cert.pem"
    openssl req -x509 -CA "$3.pem" -CAkey "$3.key" "${new_key[@]}" -subj "/CN=$1" -keyout "$1/$2-key.pem" -out "$1/$2-cert.pem" \
        -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature,keyEncipherment \
        -addext "extendedKeyUsage=$2Auth" -addext subjectAltName=IP:127.0.0.1 2> /dev/null
}

check_tls() {
    local new_key=(-newkey rsa:2048 -nodes -days 1) name port
    for name in authority other; do
        openssl req -x509 "${new_key[@]}" -subj "/CN=$name" -addext keyUsage=critical,keyCertSign,cRLSign \
            -keyout "$name.key" -out "$name.pem" 2> /dev/null
    done
    certify server server authority
    certify client client authority
    certify revoked client authority
    certify stranger client other
    mkdir anonymous && cp authority.pem anonymous/ca-cert.pem
    : > index && echo 01 > number
    printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\ndefault_crl_days=1\n' > ca.cnf
    local authority=(openssl ca -config ca.cnf -cert authority.pem -keyfile authority.key)
    "${authority[@]}" -revoke revoked/client-cert.pem 2> /dev/null
    "${authority[@]}" -gencrl -out server/ca-crl.pem 2> /dev/null

    cenote create -V 64M tank/sealed/tls
    cenote share tank/sealed/tls --listen 127.0.0.1:0 --tls server
    port=$(cenote share -H | grep -oP 'nbds://127.0.0.1:\K\d+')
    qemu-img convert -n -f raw --object tls-creds-x509,id=tls,endpoint=client,dir=client --target-image-opts \
        image "driver=nbd,host=127.0.0.1,port=$port,tls-creds=tls"
    nbdcopy "nbds://127.0.0.1:$port?tls-certificates=client" copy
    cmp image copy
    for name in anonymous stranger revoked; do refused nbdinfo --size "nbds://127.0.0.1:$port?tls-certificates=$name"; done
    refused qemu-img info "nbd://127.0.0.1:$port"
    grep -q 'needs TLS' refusal
}

# Writes files until that fails, and lists outside the volume those that were synced.
load_ext4() {
    local number=0
    while head -c $((RANDOM * 8)) /dev/urandom > "files/$1-$number" && sum=$(sha256sum "files/$1-$number") \
        && sync "files/$1-$number" files; do
        echo "$sum" >> synced
        head -c 300K /dev/urandom > "files/scratch-$((number % 5))" || break
        number=$((number + 1))
    done 2> /dev/null
}

# Runs ext4 on the file `disk`, kills the pool's server under load, and checks what is left.
crash_ext4() {
    local lines=$(($(wc -l < synced) + 30)) load
    loop=$(losetup --find --show disk)
    mount -o discard "$loop" files
    load_ext4 "$1" &
    load=$!
    until (($(wc -l < synced) >= lines)); do kill -0 "$load" && sleep 0.02; done
    kill -9 "$server"
    wait "$load" "$server" 2> /dev/null || true
    umount files
    losetup -d "$loop" && loop=
    umount disk
}

verify_ext4() {
    cenote mount tank/sealed/ext4 disk
    # The first run replays the journal, after which there must be nothing to mend.
    e2fsck -E journal_only -p disk > e2fsck.log || { cat e2fsck.log; false; }
    e2fsck -fn disk > e2fsck.log 2>&1 || { cat e2fsck.log; false; }
    mount -o loop,ro disk files
    sha256sum --quiet -c synced
    umount files
    until cenote unmount disk 2> /dev/null; do sleep 0.02; done
}

serve() {
    cenote serve tank 2> server.log &
    server=$!
    until grep -q 'serves the pool' server.log; do kill -0 "$server" && sleep 0.02; done
}

check_ext4() {
    cenote share -H | cut -f1 | xargs -r cenote unshare
    cenote create -V 256M tank/sealed/ext4
    mkdir files && : > synced && : > server.log
    serve
    cenote mount tank/sealed/ext4 disk
    mkfs.ext4 -q disk
    crash_ext4 mounted
    verify_ext4

    # The same over NBD. The kernel may have no NBD driver, so nbdfuse stands in for one.
    : > server.log && serve
    cenote share tank/sealed/ext4 ext4.sock
    nbdfuse --pidfile nbdfuse.pid disk --unix ext4.sock 2> /dev/null &
    until [[ -s nbdfuse.pid ]]; do kill -0 $! && sleep 0.02; done
    crash_ext4 shared
    verify_ext4
}

# Runs the first qemu command line of the manual, on the socket $1.
boot() {
    local line
    line=$(sed -n '/^qemu-system/,/^```/{/^```/q;p}' "$project/docs/volumes.md")
    timeout 60 bash -c "${line/vm.sock/$1} -no-reboot" < /dev/null > console 2>&1 || { cat console; false; }
}

check_vm() {
    # A boot sector that has the BIOS read the next sector, adds 1 to its first byte, writes it back and resets the machine.
    printf '\x31\xc0\x8e\xd8\x8e\xc0\xb8\x01\x02\xb9\x02\x00\x30\xf6\xbb\x00\x80\xcd\x13' > counter
    printf '\xfe\x07\xb8\x01\x03\xcd\x13\xb0\xfe\xe6\x64\xf4' >> counter
    truncate -s 510 counter && printf '\x55\xaa' >> counter
    local vm=tank/sealed/vm name
    cenote create -V 64M $vm && cenote cp-in counter $vm && cenote share $vm vm.sock
    boot vm.sock
    cenote snapshot $vm@once && cenote clone $vm@once ${vm}2 && cenote share ${vm}2 vm2.sock
    boot vm.sock && boot vm2.sock && boot vm2.sock
    same "$(for name in $vm@once $vm ${vm}2; do cenote cp-out "$name" disk.raw && od -An -tu1 -j512 -N1 disk.raw; done | xargs)" "1 2 3"
}

for check in "${checks[@]}"; do
    SECONDS=0
    "check_$check"
    echo "$check: passed in $SECONDS s"
done
cenote share -H | cut -f1 | xargs -r cenote unshare
cenote pool scrub --decrypt tank > /dev/null
cenote pool check tank > /dev/null
