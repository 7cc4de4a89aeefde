from types import SimpleNamespace

from tpinfer.engine.ranks import transfer
from tpinfer.media.source import Source


def test_a_download_stays_whole_while_it_arrives_again_for_another_request():
    source = Source("http://host/clip.mp4", "digest", size=12)
    wire, seen = [b"first ", b"second", b""] * 2, []

    def read():
        with source.open() as file:
            return file.read()

    def receive_while_reading():
        seen.append(read())
        return wire.pop(0)

    for receive in (lambda: wire.pop(0), receive_while_reading):
        transfer.receive_sources([source], SimpleNamespace(world=None, send=lambda _: None, receive=receive))
    assert [*seen, read()] == [b"first second"] * 4
