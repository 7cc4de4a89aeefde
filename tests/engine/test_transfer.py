from types import SimpleNamespace

from tpinfer.engine import transfer
from tpinfer.media.source import Source


def test_a_download_stays_whole_while_it_arrives_again_for_another_request(monkeypatch):
    source, world = Source("http://host/clip.mp4", "digest"), SimpleNamespace(control_group=None)
    wire, seen = [b"first ", b"second", b""] * 2, []

    def read():
        with source.open() as file:
            return file.read()

    def receive_while_reading(*_):
        seen.append(read())
        return wire.pop(0)

    monkeypatch.setattr(transfer.dist, "send_object_list", lambda *_, **__: None)
    monkeypatch.setattr(transfer, "_receive", lambda *_: wire.pop(0))
    transfer.receive_sources([source], world)
    monkeypatch.setattr(transfer, "_receive", receive_while_reading)
    transfer.receive_sources([source], world)
    assert [*seen, read()] == [b"first second"] * 4
