#!/usr/bin/env python
"""Turns text into token ids for `tessera train --data`, with a model's own tokenizer.

    tokenize_text.py MODEL first.txt second.txt --output ids.npy
    tokenize_text.py MODEL --decode 504 3108 314

Each file is one document in UTF-8, and must fit in memory. The end-of-text token goes between them.
"""

import argparse
import sys
from pathlib import Path

import numpy as np


def read_text(path: Path) -> str:
    """With "\\n" for every kind of line end."""
    advice = "Save it as UTF-8, or convert it with `iconv -f ENCODING -t UTF-8`."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {str(path)!r} is not UTF-8 text at byte {error.start}. {advice}")
    if "\0" in text:
        sys.exit(f"error: {str(path)!r} has zero bytes, so it is not UTF-8 text. {advice}")
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face folder, or a model's name on the hub")
    parser.add_argument("files", nargs="*", type=Path)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-o", "--output", type=Path, help="the .npy file to write")
    action.add_argument("--decode", nargs="+", type=int, metavar="ID", help="print these as text")
    arguments = parser.parse_args()
    if bool(arguments.files) != bool(arguments.output):
        parser.error("text files and --output go together")
    output = arguments.output
    if output and output.exists() and any(output.samefile(path) for path in arguments.files):
        parser.error("--output is one of the text files")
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
        ids = tokenizer.encode(read_text(path), verbose=False)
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
