#!/usr/bin/env python3
"""Prints which features and structures are in use in a pool's members, in a stream or in a key backup, one on each line.

A pool in a bucket is given as the directory of its objects, and then its link.
"""

import struct
import sys
from pathlib import Path

from read_pool import Bucket, Cache, Fields, File, Pool, frames, unframe, version


def of_pool(members):
    pool = Pool(members)
    yield from (f"pool feature {name}" for name in pool.features)
    for (_, kind, index), value in pool.catalog.items.items():
        yield f"catalog kind {kind}"
        item = Fields(value)
        if kind == 13:
            item.number(), item.optional(item.number), item.byte(), item.optional(item.number)
            yield "cut receive" if item.string() else "awaited receive"
        elif kind == 15:
            dataset = Fields(pool.catalog.items[index, 0, 0])
            dataset.optional(dataset.number)
            start, name = dataset.tell(), dataset.string().decode()
            dataset.seek(start)
            if any(frames(pool, version(dataset)[0], item)):
                yield f"unreplayed log of {name}"
        elif kind == 18:
            item.optional(item.string), item.optional(lambda: (item.read(18), item.number()))
            item.read(2), item.optional(item.string)
            yield f"recrypt stage {item.byte()}"
        elif kind == 19:
            item.number(), item.optional(item.number)
            if item.optional(item.number):
                yield "converted snapshot"
        elif kind == 20:
            item.string(), item.optional(item.string)
            yield f"standing {item.byte()}"


def of_stream(path):
    stream = Fields(Path(path).read_bytes()[12:])
    while header := stream.read(13):
        is_record, length, _, _ = struct.unpack("<BIII", header)
        body = Fields(stream.read(length))
        if not is_record:
            yield f"message {(tag := body.byte())}"
            if tag == 4:
                yield from (f"stream feature {name}" for name in body.features())


def of_backup(path):
    return (f"backup feature {name}" for name in unframe(Path(path).read_bytes(), b"K").required)


def of_files(first, *others):
    if Path(first).is_dir():
        return of_pool([Cache(*others, Bucket(first, b""))])
    reader = {b"\x89cenote\n": of_stream, b"CENOTE\0K": of_backup}.get(File(first).unit(0)[:8])
    return reader(first) if reader else of_pool(map(File, [first, *others]))


if __name__ == "__main__":
    print(*sorted(set(of_files(*sys.argv[1:]))), sep="\n")
