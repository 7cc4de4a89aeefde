"""Reads the PDF on its standard input. It is a process of its own, since PDFium can crash or hang on a damaged file.

With no argument it prints each page's size in pixels as JSON. Given a page's number, it writes that page as RGB bytes.
"""

import json
import math
import resource
import sys

import pypdfium2 as pdfium

#: Pixels for each of a PDF's points, which makes 144 to the inch.
SCALE = 2
MOST_PAGES = 100_000
MEMORY_BYTES = 4 * 2**30
EXIT_REFUSED = 3


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    document = pdfium.PdfDocument(sys.stdin.buffer)
    if len(document) > MOST_PAGES:
        refuse(f"it has {len(document):,} pages, and the limit is {MOST_PAGES:,}")
    if sys.argv[1:]:
        document.init_forms()
        bitmap = document[int(sys.argv[1]) - 1].render(SCALE, rev_byteorder=True)
        sys.stdout.buffer.write(bitmap.to_pil().convert("RGB").tobytes())
    else:
        sizes = map(document.get_page_size, range(len(document)))
        print(json.dumps([[math.ceil(side * SCALE) for side in size] for size in sizes]))


def refuse(why: str) -> None:
    print(why)
    sys.exit(EXIT_REFUSED)


if __name__ == "__main__":
    try:
        main()
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        refuse("it is encrypted. Save a copy with no password" if is_locked else "the PDF is truncated or damaged")
