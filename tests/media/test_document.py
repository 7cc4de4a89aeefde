import json

import pypdf
import pypdfium2
import pytest
from PIL import Image

import tpinfer
from tests.support import clips, oracle
from tests.support.documents import write_pages
from tests.support.engines import GREEDY
from tests.support.ranks import run
from tpinfer.errors import InputError
from tpinfer.media import Document, limits, open_media
from tpinfer.options import MediaOptions


@pytest.mark.parametrize(("name", "scale"), [("a.pdf", 2), ("a.tiff", 1)])
def test_pages_are_chosen_and_read_from_a_file_or_from_memory(name, scale, tmp_path):
    path = write_pages(tmp_path / name, 8)
    for document in (open_media(path), open_media(path.read_bytes())):
        pages = document.chosen(MediaOptions(pages=" 7- , 1–2,2").pages)
        assert [page.page for page in pages] == [7, 8, 1, 2] == [clips.number_of(page.read()) for page in pages]
        assert pages[0].read().size == (pages[0].width, pages[0].height) == (120 * scale, 90 * scale)
    with pytest.raises(InputError, match="has 8 pages, and --pages asks for 9"):
        document.chosen("3-9")


def test_a_turned_page_is_upright_and_a_tiff_of_one_page_is_a_picture(tmp_path):
    pdf = pypdfium2.PdfDocument(write_pages(tmp_path / "a.pdf", 1, size=(121, 90), resolution=100))
    pdf[0].set_rotation(90)
    pdf.save(tmp_path / "turned.pdf")
    [page] = open_media(tmp_path / "turned.pdf").pages
    assert page.read().size == (page.width, page.height) == (130, 175)
    assert not isinstance(open_media(write_pages(tmp_path / "a.tiff", 1)), Document)


@pytest.mark.parametrize("pages", ["0", "3-1", "a", "1,,2", "-2", "1.5"])
def test_pages_that_mean_nothing_are_refused(pages):
    with pytest.raises(InputError, match="as in 1-3,7"):
        MediaOptions(pages=pages)


def test_an_encrypted_damaged_or_huge_document_says_so(tmp_path, monkeypatch):
    whole = write_pages(tmp_path / "a.pdf", 3)
    locked = pypdf.PdfWriter(clone_from=whole)
    locked.encrypt("secret")
    locked.write(tmp_path / "locked.pdf")
    (tmp_path / "cut.pdf").write_bytes(whole.read_bytes()[:300])
    for name, size, count in (("wide.pdf", 14_000, 1), ("long.pdf", 10, limits.SHOWN_PAGES + 1)):
        pdf = pypdfium2.PdfDocument.new()
        for _ in range(count):
            pdf.new_page(size, size)
        pdf.save(tmp_path / name)
    causes = {"locked": "encrypted", "cut": "damaged", "wide": "page 1: 28000x28000 is more", "long": "with --pages"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.pdf.*{cause}"):
            open_media(tmp_path / f"{name}.pdf").chosen(None)
    monkeypatch.setattr(limits, "PAGE_SECONDS", 0)
    with pytest.raises(InputError, match="not read within"):
        open_media(whole)


def test_pages_give_stocks_answer_and_are_not_mistaken_for_each_other_in_the_cache(standin, tmp_path):
    folder, path = standin("qwen3_vl"), write_pages(tmp_path / "a.pdf", 3)
    with tpinfer.Engine(folder) as engine:
        result = engine.generate("What?", media=[path], pages="3,1", **GREEDY).to_dict()
    assert [entry["page"] for entry in result["media"]] == [3, 1]
    content = []
    for entry in result["media"]:
        entry["path"] = str(tmp_path / f"{entry['page']}.png")
        open_media(path).pages[entry["page"] - 1].read().save(entry["path"])
        content += [{"type": "text", "text": f"Page {entry['page']}:"}, {"type": "image", "image": entry["path"]}]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What?"}]}]
    oracle.assert_same(result, oracle.answer(folder, messages, result))


def test_a_batch_makes_a_row_of_each_page_resumes_and_exports_in_order(standin, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (
        write_pages(folder / "a.pdf", 3),
        write_pages(folder / "b.tiff", 2),
        Image.new("RGB", (64, 64)).save(folder / "c.png"),
    )
    (folder / "d.pdf").write_text("%PDF-1.4 and no more")
    output = tmp_path / "out.jsonl"
    words = (
        "batch",
        folder,
        "--per-page",
        "--output",
        output,
        "--model",
        standin("qwen3_vl"),
        "--max-tokens",
        2,
        "--json",
    )
    assert run(2, *words).code == 4 and run(1, *words).json["skipped"] == 6
    assert run(1, "export", output, tmp_path / "all.jsonl").code == 0
    rows = list(map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines()))
    pages = [f"{name}#page={number}" for name, count in (("a.pdf", 3), ("b.tiff", 2)) for number in range(1, count + 1)]
    assert [row["id"] for row in rows] == [*pages, "c.png", "d.pdf"] and "damaged" in rows[-1]["error"]
    assert [row["media"][0]["page"] for row in rows[:5]] == [1, 2, 3, 1, 2]
