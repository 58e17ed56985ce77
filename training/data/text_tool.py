"""The part of Tessera that calls Hugging Face's tokenizers and chat templates.

It is compiled into the library as text, and started with the tokenizer's folder as its argument.
It answers each line of JSON on its standard input with one on its standard output.
"""

import json
import os
import sys
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A long text is tokenized a window at a time. A token is kept only from a window that reaches this
# far to both sides of it, so that it is the token that the whole text would give.
WINDOW = 1 << 18
MARGIN = 1 << 12
LONGEST_LINE = 1 << 26
NPY_HEADER_BYTES = 128
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

Tokens = list[tuple[int, int]]
Record = dict[str, Any]


class InputError(Exception):
    """A fault in the user's file, in words for the user."""


class Column:
    """A 1-D .npy file that grows. Its header is written last."""

    def __init__(self, path: Path, code: str) -> None:
        self.file = path.open("wb")
        self.file.seek(NPY_HEADER_BYTES)
        self.code = code
        self.size = 0

    def extend(self, values: list[int]) -> None:
        array(self.code, values).tofile(self.file)
        self.size += len(values)

    def close(self) -> None:
        dtype = {"B": "|u1", "i": "<i4", "q": "<i8"}[self.code]
        header = repr({"descr": dtype, "fortran_order": False, "shape": (self.size,)})
        room = NPY_HEADER_BYTES - 10
        self.file.seek(0)
        self.file.write(b"\x93NUMPY\x01\x00" + room.to_bytes(2, "little"))
        self.file.write(header.ljust(room - 1).encode() + b"\n")
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()


class TokenFolder:
    """Writes the format that docs/data.md describes."""

    def __init__(self, folder: Path) -> None:
        self.ids = Column(folder / "ids.npy", "i")
        self.targets = Column(folder / "targets.npy", "B")
        self.examples = Column(folder / "examples.npy", "q")

    def add(self, ids: list[int], targets: list[int] | None = None) -> None:
        self.ids.extend(ids)
        self.targets.extend([1] * len(ids) if targets is None else targets)

    def end_example(self, line: int, may_split: bool) -> None:
        self.examples.extend([self.ids.size, line, int(may_split)])

    def close(self) -> None:
        for column in (self.ids, self.targets, self.examples):
            column.close()


@dataclass
class Source:
    """A file of data, and the line or row of it that is being read."""

    path: Path
    encoding: str
    line: int = 0

    def pieces(self, most: int) -> Iterator[str]:
        """Lines of up to `most` characters, with "\\n" for every kind of line end."""
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            is_line_start = True
            while piece := file.readline(most):
                piece = piece.removeprefix("\ufeff") if self.line == 0 else piece
                self.line += is_line_start
                is_line_start = piece.endswith("\n")
                try:
                    is_text = b"\0" not in piece.encode()
                except UnicodeEncodeError:
                    is_text = False
                if not is_text:
                    raise InputError(
                        f"it is not {self.encoding} text. Name the file's encoding with --encoding."
                    )
                yield piece

    def json_lines(self) -> Iterator[Any]:
        for piece in self.pieces(LONGEST_LINE):
            if piece.lstrip().startswith("["):
                raise InputError(
                    "it holds a JSON array, but each line must be one record. Convert the file "
                    "with: jq -c '.[]'"
                )
            if len(piece) == LONGEST_LINE:
                raise InputError(f"the line is over the limit of {LONGEST_LINE} characters.")
            if piece.strip():
                try:
                    yield json.loads(piece)
                except json.JSONDecodeError as error:
                    problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                    raise InputError(f"it is not one line of JSON: {problem}.") from None

    def parquet_rows(self) -> Iterator[Any]:
        from pyarrow import parquet

        for rows in parquet.ParquetFile(self.path).iter_batches(batch_size=256):
            for row in rows.to_pylist():
                self.line += 1
                yield row


class Text:
    def __init__(self, folder: str) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        # What the tokenizer puts around a text, such as a beginning-of-text token.
        sample = self.tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = sample["input_ids"], sample["special_tokens_mask"]
        self.opening: list[int] = ids[: is_special.index(0)]
        self.closing: list[int] = ids[len(ids) - is_special[::-1].index(0) :]
        end = self.tokenizer.eos_token_id
        self.closing += [] if end is None or self.closing[-1:] == [end] else [end]

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the span of characters of each."""
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return found["input_ids"], found["offset_mapping"]

    def render(self, messages: list[Any], asks: bool, tools: Any = None) -> str:
        if self.tokenizer.chat_template is None:
            raise InputError("the tokenizer has no chat template. Name another with --tokenizer.")
        return str(
            self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=asks
            )
        )

    def stream(self, pieces: Iterator[str]) -> Iterator[list[int]]:
        """The ids of the joined pieces, with memory for only a window of them."""
        window = ""
        given = 0  # The tokens that start before this character have been yielded.
        wanted = WINDOW

        def tokens_from(text: str, start: int, first: int) -> Tokens:
            ids, spans = self.encode(text[start:])
            placed = [(start + span[0], token) for token, span in zip(ids, spans, strict=True)]
            return [(place, token) for place, token in placed if place >= first]

        for piece in pieces:
            window += piece
            if len(window) < wanted:
                continue
            tokens = tokens_from(window, 0, given)
            cut = len(window) - MARGIN
            rest = [(place, token) for place, token in tokens if place >= cut]
            # In a long run of one character, tokens depend on where the run starts.
            if rest and rest == tokens_from(window, cut - MARGIN, cut):
                yield [token for place, token in tokens if place < cut]
                window, given, wanted = window[cut - MARGIN :], MARGIN, WINDOW
            else:
                wanted = len(window) + WINDOW
        yield [token for _, token in tokens_from(window, 0, given)]

    def add_text(self, output: TokenFolder, pieces: Iterator[str], line: int) -> None:
        is_empty = True
        for ids in filter(None, self.stream(pieces)):
            output.add(self.opening + ids if is_empty else ids)
            is_empty = False
        if not is_empty:
            output.add(self.closing)
            output.end_example(line, may_split=True)

    def add_completion(self, output: TokenFolder, prompt: str, completion: str, line: int) -> None:
        asked, both = self.encode(prompt)[0], self.encode(prompt + completion)[0]
        # The prompt must have the tokens that it will have when the model is asked.
        answer = both[len(asked) :] if both[: len(asked)] == asked else self.encode(completion)[0]
        output.add(self.opening + asked, [0] * (len(self.opening) + len(asked)))
        output.add(answer + self.closing)
        output.end_example(line, may_split=False)

    def drops_tool_calls(self, messages: list[Any], tools: Any, rendered: str) -> bool:
        """Whether the last message has calls, and renders the same without them."""
        last = dict(messages[-1])
        if not last.pop("tool_calls", None):
            return False
        try:
            return self.render([*messages[:-1], last], False, tools) == rendered
        except Exception:
            # A template that fails without the calls has been reading them.
            return False

    def add_chat(
        self, output: TokenFolder, messages: Any, first: int, tools: Any, line: int
    ) -> None:
        """The assistant's turns from message `first` on are the targets."""
        if not isinstance(messages, list) or not all(map(is_message, messages)):
            raise InputError('"messages" must be a list of objects with a "role" and a "content".')
        # Parquet gives each message the fields of all the others, as nulls.
        messages = [
            {key: value for key, value in message.items() if value is not None or key == "content"}
            for message in messages
        ]
        for message in messages:
            check_message(message)
        answers = []
        for turn in range(max(first, 1), len(messages)):
            if messages[turn]["role"] == "assistant" and messages[turn].get("weight", 1) == 1:
                before = self.render(messages[:turn], True, tools)
                after = self.render(messages[: turn + 1], False, tools)
                if self.drops_tool_calls(messages[: turn + 1], tools, after):
                    raise InputError(
                        f'the chat template leaves out the "tool_calls" of message {turn + 1}. '
                        'Write them in its "content", or name another template with --tokenizer.'
                    )
                answers.append((len(os.path.commonprefix([before, after])), after))
        if not answers:
            raise InputError(
                'no turn of the "assistant" follows another and has a "weight" of 1 or none, so '
                "nothing is a target."
            )
        # Some templates rewrite earlier turns, and then each answer needs an example of its own.
        is_one = all(answers[-1][1].startswith(after) for _, after in answers)
        for group in [answers] if is_one else [[answer] for answer in answers]:
            ids, spans = self.encode(group[-1][1])
            targets = [
                int(any(end > start and begin < len(after) for start, after in group))
                for begin, end in spans
            ]
            output.add(ids, targets)
            output.end_example(line, may_split=False)

    def add_record(self, output: TokenFolder, record: Any, line: int) -> None:
        fields: Record = record if isinstance(record, dict) else {}
        prompt, completion, tools = map(fields.get, ("prompt", "completion", "tools"))
        if fields.get("messages") is not None:
            self.add_chat(output, fields["messages"], 0, tools, line)
        elif isinstance(prompt, str) and isinstance(completion, str):
            self.add_completion(output, prompt, completion, line)
        elif isinstance(prompt, list) and isinstance(completion, list):
            self.add_chat(output, prompt + completion, len(prompt), tools, line)
        # Some data sets keep the prompt that a text was written for, and have no completions.
        elif completion is not None or (prompt is not None and "completion" in fields):
            raise InputError(
                '"prompt" and "completion" must both be strings, or both lists of messages, but '
                f"they are {excerpt(prompt)} and {excerpt(completion)}"
            )
        elif isinstance(fields.get("text"), str):
            self.add_text(output, iter([fields["text"]]), line)
        else:
            raise InputError(
                'a record needs "messages", or the strings "prompt" and "completion", or the '
                f'string "text", but this is {excerpt(record)}'
            )

    def tokenize(self, request: Record) -> None:
        source = Source(Path(request["file"]), request["encoding"])
        output = TokenFolder(Path(request["folder"]))
        progress = Progress(source, output)
        try:
            if request["form"] == "text":
                self.add_text(output, progress.over(source.pieces(MARGIN)), line=1)
            else:
                is_table = request["form"] == "parquet"
                records = source.parquet_rows() if is_table else source.json_lines()
                for record in progress.over(records):
                    self.add_record(output, record, source.line)
        except ImportError:
            raise
        except Exception as error:
            unit = "row" if request["form"] == "parquet" else "line"
            place = f", {unit} {source.line}" if source.line else ""
            raise InputError(f"{source.path}{place}: {error}") from None
        output.close()

    def answer(self, request: Record) -> Any:
        if "file" in request:
            self.tokenize(request)
            return None
        if "ids" in request:
            return self.tokenizer.decode(request["ids"], skip_special_tokens=True)
        if "chat" in request:
            return self.encode(self.render(request["chat"], True))[0]
        if "text" in request:
            return self.tokenizer.encode(request["text"], verbose=False)
        return self.tokenizer.eos_token_id


class Progress:
    """Says every few seconds how far a file has come."""

    def __init__(self, source: Source, output: TokenFolder) -> None:
        self.source, self.output = source, output

    def over(self, items: Iterator[Any]) -> Iterator[Any]:
        last = time.monotonic()
        for item in items:
            yield item
            if time.monotonic() - last > 5:
                last = time.monotonic()
                done = f"{self.source.line:,} lines, {self.output.ids.size:,} tokens"
                print(f"Tokenizing {str(self.source.path)!r}: {done}", file=sys.stderr, flush=True)


def is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (message.get("content") is not None or bool(message.get("tool_calls")))
    )


def check_message(message: Record) -> None:
    """Templates render most mistakes without complaint, and the answer would be lost or garbled."""
    role, content = message["role"], message.get("content")
    if role not in ROLES:
        raise InputError(f"the role {excerpt(role)} is unknown. Use one of {', '.join(ROLES)}.")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f'a "weight" must be 0 or 1, not {excerpt(message["weight"])}.')
    # A template may write a tool's result as JSON.
    if not isinstance(content, str | None) and role not in ("tool", "function", "ipython"):
        given = "a list of parts. Join their texts." if isinstance(content, list) else None
        raise InputError(f'a "content" must be a string, but is {given or excerpt(content)}')


def excerpt(value: Any) -> str:
    return json.dumps(value, default=str)[:80]


def main() -> None:
    # Libraries may print, and standard output is for the answers alone.
    answers, sys.stdout = sys.stdout, sys.stderr
    text = None
    for line in sys.stdin.buffer:
        try:
            text = text or Text(sys.argv[1])
            reply = {"result": text.answer(json.loads(line))}
        except ImportError as error:
            advice = f"Run: {sys.executable} -m pip install 'transformers>=5' jinja2 pyarrow"
            reply = {
                "error": f"Python lacks {error.name or 'a package'}, which text needs. {advice}"
            }
        except Exception as error:
            cause = "" if text else f"cannot load the tokenizer in {sys.argv[1]}: "
            reply = {"error": f"{cause}{error}".encode(errors="replace").decode()}
        print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main()
