# Installs MinIO, rclone and restic from conda-forge, and points the AWS_* variables at 127.0.0.1 with dummy credentials.
# It is sourced after `make_workplace`. `start_server` then starts MinIO with the bucket `test`, and sets `minio` to its id.

tools=${CENOTE_S3_TOOLS:-$project/target/s3}
[[ -x $tools/bin/minio ]] || micromamba create --yes --quiet --prefix "$tools" --channel conda-forge minio-server rclone restic
PATH=$tools/bin:$PATH

free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
# Waits for up to a minute.
await() {
    local tries
    for ((tries = 0; tries < 600; tries++)); do "$@" > /dev/null 2>&1 && return; sleep 0.1; done
    fail "this never came true: $*"
}

unset "${!AWS_@}"
address=127.0.0.1:$(free_port)
export HOME=$workplace AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummydummy AWS_ENDPOINT_URL=http://$address
# Nothing listens here, so no fault can lead to a cloud's metadata address.
export AWS_EC2_METADATA_SERVICE_ENDPOINT=http://127.0.0.1:1
s3() {
    rclone --quiet --config /dev/null --s3-provider Other --s3-endpoint "http://$address" --s3-access-key-id dummy \
        --s3-secret-access-key dummydummy --retries 1 --low-level-retries 1 "$@"
}
start_server() {
    MINIO_ROOT_USER=dummy MINIO_ROOT_PASSWORD=dummydummy MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CALLHOME_ENABLE=off \
        minio server --quiet --address "$address" objects >> minio.log 2>&1 &
    minio=$!
    await s3 mkdir :s3:test
}
