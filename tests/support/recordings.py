"""Recordings of kinds that FFmpeg reads and cannot write."""

import struct

import av
import numpy as np

START_CODE = b"\0\0\0\1"


class _Bits:
    """One unit of an H.264 stream."""

    def __init__(self, header):
        self.text = f"{header:08b}"

    def fixed(self, value, width=1):
        self.text += f"{value:0{width}b}"
        return self

    def variable(self, *values):
        for value in values:
            self.fixed(value + 1, 2 * (value + 1).bit_length() - 1)
        return self

    def raw(self, content):
        self.text += "0" * (-len(self.text) % 8) + "".join(f"{byte:08b}" for byte in content)

    def finish(self):
        self.fixed(1).raw(b"")
        content = bytearray()
        for byte in int(self.text, 2).to_bytes(len(self.text) // 8):
            if content[-2:] == b"\0\0" and byte < 4:
                content.append(3)
            content.append(byte)
        return START_CODE + bytes(content)


def _parameter_sets(width, height, rate):
    sequence = _Bits(0x67).fixed(77, 8).fixed(0, 8).fixed(30, 8).variable(0, 4, 0, 4, 1).fixed(0)
    sequence.variable(width // 16 - 1, height // 32 - 1).fixed(0b0010, 4)  # fields are allowed, with no cropping
    sequence.fixed(0b100001, 6).fixed(1, 32).fixed(2 * rate, 32).fixed(0b10000, 5)  # only the rate is stated
    picture = _Bits(0x68).variable(0, 0).fixed(0, 2).variable(0, 0, 0).fixed(0, 3).variable(0, 0, 0).fixed(0b100, 3)
    return sequence.finish() + picture.finish()


def _slice(grey, index, field):
    """Uncompressed blocks. `index` counts from the keyframe, and `field` is 0, 1 or None for a whole frame."""
    starts_group = not index and not field
    unit = _Bits(0x65 if starts_group else 0x61).variable(0, 7, 0).fixed(index, 8).fixed(field is not None)
    if field is not None:
        unit.fixed(field)
    if starts_group:
        unit.variable(0)
    unit.fixed(2 * index + (field or 0), 8).fixed(0, 1 + starts_group).variable(0, 1)
    rows = grey if field is None else grey[field::2]
    for top in range(0, len(rows), 16):
        for left in range(0, rows.shape[1], 16):
            unit.variable(25).raw(rows[top : top + 16, left : left + 16].tobytes() + b"\x80" * 128)
    return unit.finish()


def write_field_coded(path, images, rate=25, is_whole=lambda number: False):
    """Interlaced H.264 in grey, with a packet for each field, as camcorders write it."""
    raw = path.with_suffix(".h264")
    with open(raw, "wb") as file:
        for number, image in enumerate(images):
            if not number % 10:
                file.write(_parameter_sets(*image.size, rate))
            grey = np.asarray(image.convert("L")).clip(16, 235)
            for field in [None] if is_whole(number) else [0, 1]:
                file.write(_slice(grey, number % 10, field))
    if path != raw:
        with av.open(str(raw)) as source, av.open(str(path), "w") as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            elapsed = 0
            for packet in source.demux():
                if packet.size:
                    packet.pts = packet.dts = elapsed
                    elapsed += packet.duration
                    packet.stream = stream
                    output.mux(packet)
    return path


def write_dahua(path, raw_h264, times, size):
    """Wrap a stream as Dahua's recorders do. `times` are in milliseconds."""
    with av.open(str(raw_h264)) as source, open(path, "wb") as file:
        for number, (packet, time) in enumerate(zip(source.demux(), times)):
            about = bytes([0x80, 0, size[0] // 8, size[1] // 8, 0x81, 0, 0x08, 10])  # H.264, ten frames a second
            length = 24 + len(about) + packet.size + 8
            date = 24 << 26 | 1 << 22 | 1 << 17 | time // 60_000 << 6 | time // 1000 % 60
            kind = 0xFD if packet.is_keyframe else 0xFC
            header = struct.pack(
                "<4s4BIIIHBB", b"DHAV", kind, 0, 0, 0, number, length, date, time % 2**16, len(about), 0
            )
            file.write(header + about + bytes(packet) + struct.pack("<4sI", b"dhav", length))
    return path
