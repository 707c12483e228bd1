"""The files that the golden pipelines read. Changing a byte here invalidates recorded states.

A state's fingerprint covers the sizes of the files. So plain files are laid out by the code below,
and those whose bytes a library decides are committed in `fixtures/`; see make_fixtures.py.
"""

import json
import shutil
import struct
import zlib
from itertools import accumulate
from pathlib import Path

import google_crc32c

FIXTURES = Path(__file__).with_name("fixtures")
LARGE_WIDTH = 5200

# The numbers of each file's records, and their width. Large files are of three and two parts.
SMALL = {f"small-{i:02}": (range(1000 * i, 1000 * i + 100 + 3 * i), 8) for i in range(12)}
MEDIUM = {f"medium-{i}": (range(20_000 + 1000 * i, 20_590 + 1010 * i), 8) for i in range(3)}
LARGE = {
    "large-0": (range(30_000, 30_900), LARGE_WIDTH),
    "large-1": (range(31_000, 31_450), LARGE_WIDTH),
}


def filler(number, width):
    """Of uneven lengths, so that records straddle the ends of parts."""
    return "abcdefg"[number % 7] * (width + number % 5)


def text(numbers, width):
    return "".join(f"{n} é {filler(n, width)}\n" for n in numbers).encode()


def jsonl(numbers, width):
    lines = (
        f'{{"n": {n}, "text": "{filler(n, width)}"}}\n' + "\n" * (n % 50 == 9) for n in numbers
    )
    return "".join(lines).encode()


def csv(numbers, width):
    cells = (f'"{filler(n, width)},\n""{n}"""' if n % 3 else filler(n, width) for n in numbers)
    return ("n,text\r\n" + "".join(f"{n},{cell}\r\n" for n, cell in zip(numbers, cells))).encode()


def tfrecord(numbers, width):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = (f"{n} {filler(n, width)}".encode() for n in numbers)
    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in records)


def member(name, content, size=None):
    before = name.encode().ljust(100, b"\0") + b"0000644\0" + b"0000000\0" * 2
    before += b"%011o\0%011o\0" % (size or len(content), 0)
    after = (b"0" + bytes(100) + b"ustar\x0000").ljust(356, b"\0")
    checksum = b"%06o\0 " % (sum(before + after) + sum(b" " * 8))
    return before + checksum + after + content.encode() + bytes(-len(content) % 512)


def write_odd_media(folder):
    """Files whose names or sizes make a difference between formats 2 and 3."""
    odd = {
        "folders": ["a/{}.txt", "a/.old/{}.txt", "__background__/{}.txt"],
        "names": ["{}.1.txt", "{}.2.txt", "{}", "a{}.jpg", "b{}.jpg", "a{}.cls"],
    }
    for stem, names in odd.items():
        members = (member(name.format(n), str(n)) for n in range(40) for name in names)
        (folder / f"odd-{stem}.tar").write_bytes(b"".join(members) + bytes(1024))
    with open(folder / "odd-video.tar", "wb") as file:
        file.write(tar(range(60), 8)[:-1024] + member("long.mp4", "", 65 << 20))
        file.seek(65 << 20, 1)
        file.write(tar(range(60, 70), 8))
    for number in range(60):
        path = folder / "odd-images" / "abc"[number % 3] / f"{number:02}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix([".ppm", ".pnm", ".ppm", ""][number % 4]).write_bytes(ppm(number))
    (folder / "odd-images" / "loose.ppm").write_bytes(ppm(60))


def tar(numbers, width):
    # Headers and padding make up the rest of a large sample's width.
    width = min(width, 3500)
    samples = (member(f"{n}.cls", str(n)) + member(f"{n}.txt", filler(n, width)) for n in numbers)
    return b"".join(samples) + bytes(1024)


def npy(numbers, width):
    shape = len(numbers), width // 4
    header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': {shape}, }}".ljust(117) + "\n"
    rows = (struct.pack("<i", n) * shape[1] for n in numbers)
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + b"".join(rows)


def token_run(numbers):
    return struct.pack(f"<{len(numbers)}H", *numbers)


def flat_npy(numbers):
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': ({len(numbers)},), }}"
    return b"\x93NUMPY\1\0v\0" + header.ljust(117).encode() + b"\n" + token_run(numbers)


def megatron_index(lengths):
    """Of 16-bit tokens, with one sequence in each document."""
    count, starts = len(lengths), [2 * sum(lengths[:i]) for i in range(len(lengths))]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    return head + struct.pack(f"<{count}i{2 * count + 1}q", *lengths, *starts, *range(count + 1))


def ppm(number):
    return b"P6 2 1 255\n" + struct.pack("<HI", number, number * 7919)


def stored_gzip(data):
    """A gzip file of blocks that are not compressed, so that it can be large and yet be made here."""
    starts = range(0, len(data), 0xFFFF)
    parts = [b"\x1f\x8b\x08" + bytes(6) + b"\xff"]
    for start in starts:
        block = data[start : start + 0xFFFF]
        parts += [struct.pack("<BHH", start == starts[-1], len(block), len(block) ^ 0xFFFF), block]
    return b"".join(parts) + struct.pack("<II", zlib.crc32(data), len(data))


def mds_files(is_packed):
    """By name: a shard for each of the medium files, and their index."""
    columns = {"column_names": ["n", "text"], "column_encodings": ["int", "str"]}
    columns |= {"column_sizes": [8, None], "format": "mds", "version": 2}
    files, shards, settings = {}, [], json.dumps(columns).encode()
    for stem, (numbers, width) in MEDIUM.items():
        texts = [filler(n, width).encode() for n in numbers]
        samples = [struct.pack("<Iq", len(text), n) + text for n, text in zip(numbers, texts)]
        offsets = accumulate(map(len, samples), initial=8 + 4 * len(samples) + len(settings))
        data = struct.pack(f"<{len(samples) + 2}I", len(samples), *offsets)
        data += settings + b"".join(samples)
        name = f"{stem}.mds"
        shard = {"samples": len(samples), "raw_data": {"basename": name, "bytes": len(data)}}
        if is_packed:
            name, data = f"{name}.gz", stored_gzip(data)
            shard |= {"compression": "gz", "zip_data": {"basename": name, "bytes": len(data)}}
        files[name] = data
        shards.append(columns | shard)
    return files | {"index.json": json.dumps({"version": 2, "shards": shards}).encode()}


def utf16(data):
    return ("\ufeff" + data.decode()).encode("utf-16-le")


WRITERS = {"txt": text, "jsonl": jsonl, "csv": csv, "tfrecord": tfrecord, "tar": tar, "npy": npy}


def delta_log(sizes):
    """Two commits: one adds the files of these sizes, and the next removes the first."""
    field = {"name": "n", "type": "long", "nullable": True, "metadata": {}}
    about = {"id": "0", "format": {"provider": "parquet", "options": {}}, "configuration": {}}
    about |= {"schemaString": json.dumps({"type": "struct", "fields": [field]})}
    actions = [{"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}]
    actions.append({"metaData": about | {"partitionColumns": []}})
    for path, size in sizes.items():
        details = {"partitionValues": {}, "modificationTime": 0, "dataChange": True}
        actions.append({"add": {"path": path, "size": size} | details})
    removal = {"remove": {"path": next(iter(sizes)), "dataChange": True}}
    return ["\n".join(map(json.dumps, each)).encode() for each in (actions, [removal])]


def write_all(folder):
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)

    def write(name, data):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    def read(name):
        return (folder / name).read_bytes()

    for suffix, writer in WRITERS.items():
        for stem, shape in (SMALL | MEDIUM | LARGE).items():
            data = writer(*shape)
            write(f"{stem}.{suffix}", data)
            if stem in SMALL or stem == "large-1":
                write(f"{stem}.{suffix}.gz", stored_gzip(data))
    for stem in [*MEDIUM, "large-1"]:
        write(f"{stem}.utf16", utf16(read(f"{stem}.txt")))
    for number in range(1750):
        write(f"many-images/class-{number % 11}/{number:04}.ppm", ppm(number))
    for suffix in WRITERS:
        write(f"packed-{suffix}", read(f"medium-0.{suffix}.gz"))
    for suffix in ["jsonl", "csv"]:
        write(f"{suffix}.utf16", utf16(read(f"medium-0.{suffix}")))
    write("european.csv", b"price;size\n" + b"".join(b'%d,5;"%d\n' % (n, n) for n in range(200)))
    for number, part in enumerate("abc"):
        write(f"hive/part={part}/0.parquet", read(f"small-0{number}.parquet"))
        write(f"tokens-{part}.bin", token_run(range(1000 * number, 700 + 1111 * number)))
    in_table = {f"{stem}.parquet": read(f"{stem}.parquet") for stem in MEDIUM}
    for name, data in in_table.items():
        write(f"delta/{name}", data)
    for version, data in enumerate(delta_log({name: len(data) for name, data in in_table.items()})):
        write(f"delta/_delta_log/{version:020}.json", data)
    for stem in ["mds", "mds-gz"]:
        for name, data in mds_files(is_packed=stem != "mds").items():
            write(f"{stem}/{name}", data)
    write("tokens.npy", flat_npy(range(1500)))
    lengths = [n % 11 + 1 for n in range(200)]
    write("megatron.bin", token_run(range(sum(lengths))))
    write("megatron.idx", megatron_index(lengths))

    write("stray-cr.text", read("medium-0.txt").replace(b"5 \xc3", b"5\r\xc3"))
    write(
        "llmc.bin",
        struct.pack("<3i", 20240520, 1, 1500).ljust(1024, b"\0") + read("tokens.npy")[128:],
    )
    write("short.bin", token_run(range(5)))
    write("unclosed.bin", read("megatron.bin"))
    index = read("megatron.idx")
    write("unclosed.idx", index[:26] + struct.pack("<Q", 151) + index[34 : -8 * 50])
    write("appended.array", read("small-00.npy") + read("small-01.npy"))
    write("appended.array.gz", stored_gzip(read("appended.array")))
    write("no-header.table", b"".join(b"%d.jpg,%d\n" % (n, n % 3) for n in range(200)))

    write_odd_media(folder)

    write("damaged.txt", read("medium-1.txt").replace(b"00 \xc3", b"00 \xff"))
    write("damaged.jsonl", read("medium-1.jsonl").replace(b'00, "', b'00; "'))
    write("damaged.csv", read("medium-1.csv").replace(b"00,", b"00,,"))
    write("damaged.tfrecord", read("medium-1.tfrecord").replace(b"00 ", b"00!")[:-999])
    write("damaged.txt.gz", stored_gzip(read("medium-1.txt"))[:-999])
    for suffix in ["tar", "npy", "parquet"]:
        data = read(f"medium-1.{suffix}")
        write(f"damaged.{suffix}", data[: len(data) * 2 // 3])
    for number in range(60):
        write(
            f"damaged-images/{number % 2}/{number:02}.ppm", ppm(number) if number % 7 else b"junk"
        )
