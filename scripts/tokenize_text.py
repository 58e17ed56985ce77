#!/usr/bin/env python
"""Turns text into token ids for `tessera train --data`, with a model's own tokenizer.

    tokenize_text.py MODEL first.txt second.txt --output ids.npy
    tokenize_text.py MODEL --decode 504 3108 314

Each file is one document and must fit in memory. The end-of-text token goes between documents.
"""

import argparse
import codecs
import sys
from pathlib import Path

import numpy as np

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def read_text(path: Path, encoding: str) -> str:
    """With "\\n" for every kind of line end. A byte order mark overrides `encoding`."""
    content = path.read_bytes()
    marked = (name for name, marks in BYTE_ORDER_MARKS.items() if content.startswith(marks))
    encoding = next(marked, encoding)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not {encoding} at byte {error.start}. Name its --encoding.")
    if "\0" in text:
        sys.exit(f"error: {path} has zero bytes. If it is text, name its --encoding.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face folder, or a model's name on the hub")
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--encoding", default="utf-8", help="of the files (default utf-8)")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-o", "--output", type=Path, help="the .npy file to write")
    action.add_argument("--decode", nargs="+", type=int, metavar="ID", help="print these as text")
    arguments = parser.parse_args()
    if bool(arguments.files) != bool(arguments.output):
        parser.error("text files and --output go together")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Imported late, since it takes seconds that --help should not.
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if arguments.decode:
        print(tokenizer.decode(arguments.decode))
        return
    dtype = np.uint16 if len(tokenizer) <= 2**16 else np.uint32
    end = tokenizer.eos_token_id
    documents = []
    for number, path in enumerate(arguments.files, 1):
        ids = tokenizer.encode(read_text(path, arguments.encoding), verbose=False)
        if number < len(arguments.files) and end is not None and ids[-1:] != [end]:
            ids.append(end)
        documents.append(np.array(ids, dtype))
    with arguments.output.open("wb") as output:
        np.save(output, np.concatenate(documents))
    print(f"{sum(map(len, documents))} tokens in {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, LookupError, ValueError) as error:
        sys.exit(f"error: {error}")
