"""What a wheel has in place of a symbolic link to a shared library.

A copy would be loaded a second time, with communicators of its own, and a linker script cannot be loaded at all. A
*forwarder* is a shared library with no code, which needs the real one beside it. It lists the real one's symbols, so
that programs can be linked against it. Its hash table is empty, so the loader finds none of them, and goes on to the
real library.
"""

import struct
from pathlib import Path

HEADER, SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
SECTION, SYMBOL, TAG = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<qQ")

ET_DYN = 3
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK, PF_READ_WRITE = 1, 2, 0x6474E551, 6
SHT_PROGBITS, SHT_STRTAB, SHT_HASH, SHT_DYNAMIC, SHT_DYNSYM, SHF_ALLOC = 1, 3, 5, 6, 11, 2
DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME, DT_RPATH = (
    0,
    1,
    4,
    5,
    6,
    10,
    11,
    14,
    15,
)
STB_LOCAL = 0
LARGEST_PAGE = 1 << 16

# The sections' numbers. The first holds all strings, the sections' names too.
STRINGS, TEXT = 1, 2


def forwarder(name: str, library: Path) -> bytes:
    """The content of a file called `name` that stands for `library`, in the same folder."""
    real = library.read_bytes()
    if not real.startswith(b"\x7fELF\x02\x01"):
        raise ValueError(f"{library.name} is not a 64-bit little-endian ELF file")
    identity, _, machine, version, _, _, _, flags, *_ = HEADER.unpack_from(real)
    exports = _exports(real)

    titles = [b".dynstr", b".text", b".dynsym", b".hash", b".dynamic"]
    strings, places = b"\0", {}
    for text in [name.encode(), library.name.encode(), b"$ORIGIN", *titles, *exports]:
        places[text] = len(strings)
        strings += text + b"\0"

    image, sections = bytearray(HEADER.size + 3 * SEGMENT.size), [bytes(SECTION.size)]

    def add(kind: int, content: bytes, link: int = 0, entry_size: int = 0) -> int:
        """Appends the next section, and gives its offset, which is its address too."""
        start, title, first_global = len(image), places[titles[len(sections) - 1]], int(kind == SHT_DYNSYM)
        image.extend(content + bytes(-len(content) % 8))
        sections.append(
            SECTION.pack(title, kind, SHF_ALLOC, start, start, len(content), link, first_global, 8, entry_size)
        )
        return start

    strings_at, text_at = add(SHT_STRTAB, strings), add(SHT_PROGBITS, bytes(8))
    symbols = [SYMBOL.pack(places[symbol], kind, 0, TEXT, text_at, 0) for symbol, kind in exports.items()]
    symbols_at = add(SHT_DYNSYM, bytes(SYMBOL.size) + b"".join(symbols), STRINGS, SYMBOL.size)
    # One bucket and a chain for each symbol, all empty.
    empty_table = struct.pack("<II", 1, len(symbols) + 1) + bytes(4 * (len(symbols) + 2))
    hash_at = add(SHT_HASH, empty_table, len(sections) - 1, 4)
    tags = {
        DT_NEEDED: places[library.name.encode()],
        DT_SONAME: places[name.encode()],
        # Unlike DT_RUNPATH, this comes before LD_LIBRARY_PATH, which may lead to NVIDIA's library.
        DT_RPATH: places[b"$ORIGIN"],
        DT_HASH: hash_at,
        DT_STRTAB: strings_at,
        DT_STRSZ: len(strings),
        DT_SYMTAB: symbols_at,
        DT_SYMENT: SYMBOL.size,
        DT_NULL: 0,
    }
    dynamic = b"".join(TAG.pack(*tag) for tag in tags.items())
    dynamic_at, end = add(SHT_DYNAMIC, dynamic, STRINGS, TAG.size), len(image)

    segments = [
        SEGMENT.pack(PT_LOAD, PF_READ_WRITE, 0, 0, 0, end, end, LARGEST_PAGE),
        SEGMENT.pack(PT_DYNAMIC, PF_READ_WRITE, dynamic_at, dynamic_at, dynamic_at, len(dynamic), len(dynamic), 8),
        # Without this, the loader makes every stack executable.
        SEGMENT.pack(PT_GNU_STACK, PF_READ_WRITE, 0, 0, 0, 0, 0, 16),
    ]
    sizes = HEADER.size, SEGMENT.size, len(segments), SECTION.size, len(sections)
    head = HEADER.pack(identity, ET_DYN, machine, version, 0, HEADER.size, end, flags, *sizes, STRINGS)
    head += b"".join(segments)
    return head + image[len(head) :] + b"".join(sections)


def _exports(library: bytes) -> dict[bytes, int]:
    """The names that a library defines, each with its binding and type."""
    *_, sections_at, _, _, _, _, _, count, _ = HEADER.unpack_from(library)
    sections = [SECTION.unpack_from(library, sections_at + index * SECTION.size) for index in range(count)]
    _, _, _, _, start, size, link, *_ = next(section for section in sections if section[1] == SHT_DYNSYM)
    _, _, _, _, strings_at, *_ = sections[link]
    return {
        library[strings_at + name : library.index(0, strings_at + name)]: kind
        for name, kind, _, section, _, _ in SYMBOL.iter_unpack(library[start : start + size])
        if section and kind >> 4 != STB_LOCAL
    }
