#!/usr/bin/env python3
"""Extracts a dataset from a pool by following docs/format.md, to show that the page is enough.

It verifies all that it reads, and expects every member to be present and undamaged.
It restores names, contents and symbolic links, and holds the dataset in memory.
A pool in a bucket is given as a directory that holds a copy of its objects.
"""

import argparse
import functools
import hashlib
import hmac
import io
import os
import struct
import unicodedata
import zlib
from collections import namedtuple
from pathlib import Path

import argon2.low_level as argon2
import lz4.block
import xxhash
import zstandard
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESCCM, AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

UNIT = 4096
Portable = namedtuple("Portable", "codec logical length salt nonce tag encoded")
Local = namedtuple("Local", "birth checksum length extents")
Pointer = namedtuple("Pointer", "portable local")
Group = namedtuple("Group", "first_column width parity region_units")


def check(holds, what):
    if not holds:
        raise SystemExit(f"bad {what}")


def xxh3(data, seed=0):
    return xxhash.xxh3_128_intdigest(data, seed).to_bytes(16, "little")


def hkdf(salt, key, info):
    return HKDF(SHA256(), 32, salt, info).derive(key)


def encode(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode(number >> 7)


class Fields(io.BytesIO):
    """Encodings, Pointers."""

    def byte(self):
        return self.read(1)[0]

    def number(self):
        low = self.byte()
        return low if low < 128 else low & 127 | self.number() << 7

    def numbers(self, count):
        return tuple(self.number() for _ in range(count))

    def string(self):
        return self.read(self.number())

    def optional(self, field):
        return field() if self.byte() else None

    def list(self, field):
        return [field() for _ in range(self.number())]

    def since(self, start):
        return self.getvalue()[start : self.tell()]

    def portable(self):
        start = self.tell()
        return Portable(self.byte(), *self.numbers(2), *map(self.read, (8, 12, 16)), self.since(start))

    def extents(self):
        return self.list(lambda: self.numbers(2))

    def local(self):
        return Local(self.number(), self.read(16), self.number() % (1 << 23), self.extents())

    def features(self):
        return {name.decode() for name, _ in self.list(lambda: (self.string(), self.string()))}

    def object_name(self):
        serial, segment, salt = self.number(), self.optional(self.number), self.read(16)
        folder = "map/" if segment is None else f"data/{segment:012x}-"
        return f"{folder}{serial:012x}-{salt.hex()}", salt

    def children(self):
        return {key: name for key, name, _ in self.list(lambda: (self.number(), self.object_name(), self.numbers(2)))}

    def space(self):
        return self.numbers(3), self.read(8), self.numbers(2), self.optional(self.number), self.number()

    def sharing(self):
        return self.optional(self.pointer), self.optional(self.pointer), self.numbers(4), self.byte()

    def pointer(self):
        return Pointer(self.portable(), self.local())


@functools.cache
def field_tables():
    """The logarithm of each nonzero symbol, and the symbol for each logarithm."""
    elements = [0]
    for element in "0001 ACCA 3C0E 163E C582 ED2E 914C 4012 6C98 10D8 6A72 B900 FDB8 FB34 FF38 991E".split():
        elements += [other ^ int(element, 16) for other in elements]
    symbols, powers, power = {element: at for at, element in enumerate(elements)}, [], 1
    for _ in range(65535):
        powers.append(symbols[power])
        power = power << 1 ^ (0x1002D if power >> 15 else 0)
    return {symbol: log for log, symbol in enumerate(powers)}, powers


def parity_shard(point, parity, shards):
    """Stripes: Lagrange interpolation, in which subtraction is exclusive or."""
    logs, powers = field_tables()
    m, total = 1 << (parity - 1).bit_length(), bytearray(len(shards[0]))
    for own, shard in enumerate(shards, m):
        others = [own ^ step for step in range(1, m)]
        factor = sum(logs[point ^ other] - logs[own ^ other] for other in others)
        for low in (at for at in range(len(shard)) if at % 64 < 32):
            if symbol := shard[low] | shard[low + 32] << 8:
                product = powers[(logs[symbol] + factor) % 65535]
                total[low] ^= product & 255
                total[low + 32] ^= product >> 8
    return total


def unframe(frame, letter):
    magic, crc, version = struct.unpack_from("<8sII", frame)
    if magic != b"CENOTE\0" + letter or crc != zlib.crc32(frame[12:]):
        return None
    body = Fields(frame[16:])
    body.required = body.features()
    check(version == 1 and body.required <= {"copies", "fips", "groups", "refreservation", "volumes"}, "version or features")
    return body


class File:
    """A member, or any other file of units."""

    def __init__(self, path):
        self.file = open(path, "rb")

    def unit(self, number):
        return os.pread(self.file.fileno(), UNIT, number * UNIT).ljust(UNIT, b"\0")


class Bucket:
    """Buckets: the image that the objects describe."""

    def __init__(self, directory, secret):
        self.directory = Path(directory)
        envelope = unframe((self.directory / "head").read_bytes(), b"B")
        self.key = hkdf(b"", secret, b"cenote bucket") if envelope.byte() else None
        head = unframe(self.open("head", envelope.read(16), envelope.string()), b"H")
        head.read(8), head.string(), head.number(), head.read(8), head.optional(head.string), head.byte()
        self.indexes = head.children()

    def open(self, key, salt, stored):
        contents = []
        for number, start in enumerate(range(0, len(stored), 65536 + 28)):
            whole = stored[start : start + 65536 + 28]
            chunk, tag, nonce = whole[:-28], whole[-28:-12], whole[-12:]
            if self.key:
                aead = AESGCM(hkdf(salt, self.key, b"cenote object " + key.encode()))
                chunk = aead.decrypt(nonce, chunk + tag, struct.pack("<Q", number))
            else:
                seed = (int.from_bytes(salt[:8], "little") + number) % (1 << 64)
                check((tag, nonce) == (xxh3(chunk, seed), bytes(12)), "chunk")
            contents.append(chunk)
        return b"".join(contents)

    @functools.cache
    def contents(self, name):
        return self.open(*name, (self.directory / name[0]).read_bytes())

    def page(self, name, tag):
        page = Fields(self.contents(name))
        check(page.byte() == tag, "page")
        return page

    def unit(self, number):
        key, within = divmod(number, 65536)
        index = self.indexes.get(key // 2048)
        if name := index and self.page(index, 0).children().get(key):
            leaf = self.page(name, 1)
            segments = leaf.list(leaf.object_name)
            for first, units, position, start in leaf.list(lambda: leaf.numbers(4)):
                if first <= within < first + units:
                    return self.contents(segments[position])[(start + within - first) * UNIT :][:UNIT]
        return bytes(UNIT)


class Cache:
    """The link and the cache: the image of `bucket`, with the changes that a host has not published."""

    def __init__(self, link, bucket):
        stored, states = Path(link).read_bytes(), []
        for start in (UNIT, UNIT + (1 << 20)):
            revision, length = struct.unpack_from("<QI", stored, start)
            if state := length and unframe(stored[start + 12 :][:length], b"Y"):
                states.append((revision, state))
        _, state = max(states, key=lambda found: found[0])
        state.number(), state.string(), state.optional(state.string), state.optional(state.string)
        state.string(), state.optional(state.string)
        parent, _ = os.fsdecode(state.string()), state.number()
        check(state.byte() == 0, "role")
        cache, pool = (int.from_bytes(state.read(8), "little") for _ in range(2))
        self.directory, self.bucket = Path(parent, f"{pool:016x}-{cache:016x}"), bucket

    def unit(self, number):
        table, position = divmod(number, 510)
        file = File(self.directory / str(table // 32768))
        slots = [file.unit(2 + 2 * (table % 32768) + slot) for slot in range(2)]
        slots = [(struct.unpack("<512Q", slot), xxhash.xxh3_64_intdigest(slot[8:]) ^ table) for slot in slots]
        valid = [words for words, checksum in slots if words[0] == checksum]
        entry = max(valid, key=lambda words: words[1])[2 + position] if valid else 0
        unit = file.unit(65538 + number % (510 * 32768))
        if entry == 3 or (entry & 255 == 2 and entry >> 8 == xxhash.xxh3_64_intdigest(unit) >> 8):
            return unit
        return self.bucket.unit(number)


class Pool:
    """A member, Groups, Stripes."""

    def __init__(self, given):
        members, roots = {}, []
        for member in given:
            label = unframe(member.unit(0), b"L")
            _, guid, _ = label.read(8), label.read(8), label.string()
            self.groups = [Group(0, *label.numbers(3))]
            members[guid] = member
            for root in filter(None, (unframe(member.unit(slot), b"R") for slot in range(1, 5))):
                root.read(8)
                roots.append((root.number(), root))
        _, root = max(roots, key=lambda found: found[0])
        root.list(lambda: root.read(4))
        self.columns = {}
        for _ in range(root.number()):
            guid, column = root.read(8), root.number()
            root.optional(root.number), root.number()
            if root.optional(root.number) is None:
                self.columns[column] = members[guid]
            root.optional(lambda: root.read(8))
        root.number(), root.optional(root.number), root.space(), root.byte()
        catalog = root.optional(root.pointer)
        root.optional(root.pointer), root.sharing()
        self.features = root.features()
        if "groups" in self.features:
            for geometry, _ in root.list(lambda: (root.numbers(4), root.space())):
                self.groups.append(Group(self.groups[-1].first_column + self.groups[-1].width, *geometry[:3]))
        self.catalog = Tree(self, catalog)

    def unit(self, address):
        group, address = self.groups[address >> 40], address % (1 << 40)
        region, within = divmod(address, group.region_units)
        unit = 272 + region * (30 + group.region_units // group.width) + 30 + within // group.width
        return self.columns[group.first_column + address % group.width].unit(unit)

    def shards(self, address, units):
        _, width, parity, _ = self.groups[address >> 40]
        span = units + parity * -(-units // (width - parity))
        shard = lambda first: b"".join(map(self.unit, range(address + first, address + span, width)))
        return [shard(first) for first in range(min(span, width))]

    def stripe(self, extent):
        shards, parity = self.shards(*extent), self.groups[extent[0] >> 40].parity
        content = shards[parity:]
        for point in range(parity):
            check(parity_shard(point, parity, content) == shards[point], "parity")
        return b"".join(content)

    def mirrored(self, extent):
        copies, parity = b"".join(self.shards(*extent)), self.groups[extent[0] >> 40].parity
        return copies[: len(copies) // UNIT // (parity + 1) * UNIT]

    def block(self, local):
        block = b"".join(map(self.stripe, local.extents))[: local.length]
        check(xxh3(block) == local.checksum, "checksum")
        return block


class Tree:
    """Nodes. `items` has each key's value, with records read."""

    def __init__(self, pool, root, master=None, suite=0):
        self.pool, self.master, self.suite, self.items = pool, master, suite, {}
        self.is_fips, self.cipher = divmod(suite, 16)
        self.name_key = hkdf(b"", master, b"cenote names") if master else bytes(32)
        self.add(root)

    def open(self, portable, associated, payload):
        if self.master:
            key = hkdf(portable.salt, self.master, b"cenote block" + bytes([self.suite]))
            mode = AESCCM if self.cipher <= 3 else AESGCM
            aead = mode(key[: (16, 24, 32)[(self.cipher - 1) % 3]])
            payload = aead.decrypt(portable.nonce, payload + portable.tag, associated)
        else:
            check(xxh3(associated + payload) == portable.tag, "tag")
        if portable.codec == 1:
            payload = lz4.block.decompress(payload, portable.logical)
        elif portable.codec == 2:
            payload = zstandard.decompress(payload, portable.logical)
        check(len(payload) == portable.logical, "length")
        return payload

    def add(self, pointer):
        node = Fields(self.pool.block(pointer.local))
        level, entries = node.number(), node.list(lambda: (node.numbers(3), node.optional(node.portable)))
        shape = node.since(0)
        entries = [(key, portable and Pointer(portable, node.local())) for key, portable in entries]
        values = Fields(self.open(pointer.portable, shape, node.read()))
        for key, child in entries:
            if level > 0:
                self.add(child)
            elif child:
                self.items[key] = self.open(child.portable, b"", self.pool.block(child.local))
            else:
                self.items[key] = values.string()

    def of(self, owner, kind):
        return {key[2]: value for key, value in self.items.items() if key[:2] == (owner, kind)}

    def named(self, owner, kind):
        found = {}
        for index, value in self.of(owner, kind).items():
            content = Fields(value)
            name = content.string()
            message = struct.pack("<QQ", owner, kind) + name
            if self.is_fips:
                digest = hmac.digest(self.name_key, message, "sha256")
            else:
                digest = blake3(message, key=self.name_key).digest()
            check(int.from_bytes(digest[:8], "little") >> 9 == index >> 8, "index")
            found[name] = content
        return found


def key_bytes(key_format, secret):
    if key_format == 2:
        return secret
    line = secret.decode("utf-8-sig").split("\n")[0].removesuffix("\r")
    if key_format == 0:
        return unicodedata.normalize("NFC", line).encode()
    return bytes.fromhex(line) if key_format == 1 else line.replace("-", "").upper().encode()


def unwrap(slots, key_id, secret):
    """Keys: the master key, if `secret` opens the next slot."""
    slots.read(8), slots.number()
    start, key_format = slots.tell(), slots.byte()
    kdf = slots.byte()
    costs = slots.numbers((0, 2, 1)[kdf])
    salt, _, _ = slots.read(32), slots.number(), slots.string()
    header, nonce, wrapped = slots.since(start), slots.read(12), slots.read(48)
    try:
        material = key_bytes(key_format, secret)
        if kdf == 2:
            key = hashlib.pbkdf2_hmac("sha256", material, salt, *costs)
        elif kdf == 1:
            memory, passes = costs
            key = argon2.hash_secret_raw(material, salt, passes, memory, 4, 32, argon2.Type.ID, 0x13)
        else:
            key = hkdf(salt, material, b"cenote slot")
        return AESGCM(key).decrypt(nonce, wrapped, key_id + header)
    except (ValueError, InvalidTag):
        return None


def mac(master, purpose, message):
    return hmac.digest(hkdf(b"", master, b"cenote " + purpose), message, "sha256")


def unlock(pool, key_id, secret):
    keyring = pool.catalog.named(0, 9)[key_id]
    _, own, _, waiting = keyring.number(), keyring.local(), keyring.byte(), keyring.list(keyring.local)
    for slots in (Fields(pool.block(local)) for local in [own, *waiting]):
        slots.read(16), slots.number()
        if master := next(filter(None, slots.list(lambda: unwrap(slots, key_id, secret))), None):
            slots.list(lambda: slots.read(8))
            check(mac(master, b"slots", slots.since(0)) == slots.read(32), "slot-set MAC")
            check(hkdf(b"", master, b"cenote key id")[:16] == key_id, "key id")
            return master
    raise SystemExit("wrong key")


def apply(edits, items):
    while tag := edits.read(1):
        key = edits.numbers(3)
        if tag[0] == 0:
            items[key] = edits.string()
        elif tag[0] == 1:
            items.pop(key, None)
        elif tag[0] == 2:
            start, data, old = edits.number(), edits.string(), items.get(key, b"")
            items[key] = old[:start].ljust(start, b"\0") + data + old[start + len(data) :]
        elif tag[0] == 3:
            items[key] = items.get(key, b"")[: edits.number()]
        else:
            end = (*key[:2], edits.number())
            for gone in [other for other in items if key <= other < end]:
                del items[gone]


def frames(pool, root, log):
    """The intent log: each frame's chain state, its portable halves, and its payloads."""
    guid, _, area = log.read(8), log.number(), b"".join(map(pool.mirrored, log.extents()))
    at, number, previous = 0, 0, bytes(16)
    while at < len(area):
        state = guid + root.portable.tag + encode(root.local.birth) + encode(number) + previous
        crc, length = struct.unpack_from("<II", area, at)
        body = Fields(area[at + 8 : at + 8 + length])
        if length == 0 or crc != zlib.crc32(state + body.getvalue()):
            return
        parts = body.list(body.portable)
        yield state, parts, body
        at, number, previous = at + -(-(8 + length) // UNIT) * UNIT, number + 1, parts[-1].tag


def replay(tree, root, log):
    for state, parts, payloads in frames(tree.pool, root, log):
        edits = b""
        for position, part in enumerate(parts):
            edits += tree.open(part, b"CENOTE\0I" + state + bytes([position, len(parts)]), payloads.read(part.length))
        apply(Fields(edits), tree.items)


def version(record):
    """The catalog: reads a dataset or snapshot from its name up to the end of its version."""
    record.string(), record.read(8), record.number()
    root, root_mac, _ = record.pointer(), record.read(32), record.numbers(3)
    return root, root_mac


def open_files(pool, name, secret):
    catalog, (path, _, snapshot), owner = pool.catalog, name.encode().partition(b"@"), 1
    for component in path.split(b"/")[1:]:
        owner = catalog.named(owner, 3)[component].number()
    dataset = Fields(catalog.items[owner, 0, 0])
    dataset.optional(dataset.number)
    root, root_mac = version(dataset)
    key_id, suite = dataset.optional(lambda: (dataset.read(16), dataset.byte())) or (None, 0)
    if snapshot:
        record = Fields(catalog.items[catalog.named(owner, 4)[snapshot].number(), 1, 0])
        record.number()
        root, root_mac = version(record)
    master = key_id and unlock(pool, key_id, secret)
    if master:
        check(mac(master, b"root", b"\1" + key_id + bytes([suite]) + root.portable.encoded) == root_mac, "root MAC")
    tree = Tree(pool, root, master, suite)
    if not snapshot and (log := catalog.items.get((0, 15, owner))):
        replay(tree, root, Fields(log))
    return tree


def extract(tree, number, path):
    """A dataset's tree."""
    inode = Fields(tree.items[number, 0, 0])
    file_type, _, _ = inode.byte(), inode.numbers(10), inode.optional(lambda: inode.numbers(2))
    size, _, record_size = inode.numbers(3)
    if file_type == 0:
        with open(path, "xb") as file:
            for index, record in tree.of(number, 4).items():
                file.seek(index * record_size)
                file.write(record)
            file.truncate(size)
    elif file_type == 1:
        os.mkdir(path)
        for name, entry in tree.named(number, 3).items():
            check(b"/" not in name, "file name")
            extract(tree, entry.number(), path + b"/" + name)
    elif file_type == 2:
        os.symlink(tree.items[number, 4, 0], path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--key-file", type=lambda path: Path(path).read_bytes(), default=b"")
    parser.add_argument("--bucket-key", type=lambda path: Path(path).read_bytes(), default=b"")
    parser.add_argument("--link", help="also read the cache that this link names")
    parser.add_argument("dataset", help="POOL/DATASET[@SNAPSHOT]")
    parser.add_argument("directory", type=os.fsencode, help="where the files go; it must not exist")
    parser.add_argument("members", nargs="+")
    given = parser.parse_args()
    members = [Bucket(path, given.bucket_key) if os.path.isdir(path) else File(path) for path in given.members]
    if given.link:
        members = [Cache(given.link, *members)]
    extract(open_files(Pool(members), given.dataset, given.key_file), 1, given.directory)
