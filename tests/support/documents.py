"""Documents, written by Pillow."""

from tests.support import clips


def write_pages(path, count, size=(120, 90), **settings):
    """Page N has the picture `clips.numbered(N)`."""
    first, *rest = (clips.numbered(number, *size) for number in range(1, count + 1))
    first.save(path, save_all=True, append_images=rest, **settings)
    return path
