"""Text, records and conversations give the loss that `transformers` gives on their targets."""

import importlib.util
import json
import os
import unittest.mock
import warnings

import tokenizers
import torch
import transformers
from harness import BIN, ROOT, TOLERANCE, ParityTest, llama, load, run

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# Shortens each answer but the last, as templates that drop earlier reasoning do.
REWRITING = TEMPLATE.replace(
    "message.content",
    "message.content[:3] if message.role == 'assistant' and not loop.last else message.content",
)
PROSE = (ROOT / "README.md").read_text()
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is the café?"},
    {"role": "assistant", "content": "Left of the station."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "You are welcome."},
]
RECORDS = [
    {"messages": CHAT},
    {"text": "A plain text.\nIt has two lines."},
    {"prompt": "Two and two:", "completion": " four"},
    {"messages": CHAT[1:3]},
]


def text_tool():
    spec = importlib.util.spec_from_file_location("tool", ROOT / "training/data/text_tool.py")
    spec.loader.exec_module(tool := importlib.util.module_from_spec(spec))
    return tool


def make_tokenizer(text=PROSE):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([text], 400, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


class Text(ParityTest):
    def setUp(self):
        super().setUp()
        cache = {"TESSERA_CACHE": str(self.folder / "cache")}
        self.enterContext(unittest.mock.patch.dict(os.environ, cache))
        self.tokenizer = make_tokenizer()
        self.model = self.save(llama(vocab_size=400, eos_token_id=1))
        self.tokenizer.save_pretrained(self.model)

    def tessera(self, command, *flags):
        return run(BIN / "tessera", command, "--model", self.model, "--device", "cpu", *flags)

    def write_records(self, name, records):
        path = self.folder / name
        path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
        return path

    def chat_ids(self, messages, asks=False):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=asks)["input_ids"]

    def examples(self, record):
        """Pairs of the ids, and the index of the first that is a target. One for each answer."""
        if "text" in record:
            return [([*self.tokenizer.encode(record["text"]), 1], 1)]
        if "prompt" in record:
            ids = self.tokenizer.encode(record["prompt"] + record["completion"])
            return [([*ids, 1], len(self.tokenizer.encode(record["prompt"])))]
        turns = record["messages"]
        return [
            (self.chat_ids(turns[: index + 1]), len(self.chat_ids(turns[:index], asks=True)))
            for index, turn in enumerate(turns)
            if turn["role"] == "assistant" and turn.get("weight") != 0
        ]

    def assert_loss(self, examples, *flags):
        model = load(self.model)
        losses = torch.cat(
            [
                torch.nn.functional.cross_entropy(
                    model(torch.tensor([ids])).logits[0, first - 1 : -1],
                    torch.tensor(ids[first:]),
                    reduction="none",
                )
                for ids, first in examples
            ]
        )
        ours = json.loads(self.tessera("eval", "--json", *flags))
        self.assertEqual(ours["tokens"], len(losses))
        self.assertLess(abs(ours["loss"] / losses.mean().item() - 1), TOLERANCE)

    def test_each_form_and_file_gives_the_loss_of_its_targets_on_any_layout(self):
        # After PyTorch, or its wheel would load a C++ library that is too old for that.
        import pyarrow.parquet

        examples = [example for record in RECORDS for example in self.examples(record)]
        (data := self.folder / "data").mkdir()
        clean = self.write_records("data/clean.jsonl", RECORDS)
        saved = "\ufeff" + clean.read_text().replace("\n", "\r\n\r\n")
        (data / "windows.jsonl").write_bytes(saved.encode())
        (data / "story.txt").write_bytes(RECORDS[1]["text"].replace("\n", "\r\n").encode())
        rows = [dict.fromkeys(("messages", "text", "prompt", "completion")) | r for r in RECORDS]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data / "table.parquet")
        everything = 3 * examples + self.examples(RECORDS[1])
        self.assert_loss(everything, "--data", data, "--seq", 100, "--batch", 3, "--tp", 2)
        self.assert_loss(everything, "--data", data, "--seq", 300, "--pp", 2, "--dp-shard", 2)

        (self.folder / "wide.jsonl").write_bytes(saved.encode("utf-16-le"))
        tokens = ["--output", self.folder / "tokens", "--encoding", "utf-16"]
        run(
            BIN / "tessera",
            "tokenize",
            "--model",
            self.model,
            "--data",
            self.folder / "wide.jsonl",
            *tokens,
        )
        self.assert_loss(examples, "--data", self.folder / "tokens", "--batch", 1)

    def test_a_template_that_rewrites_earlier_turns_gives_each_answer_an_example(self):
        self.tokenizer.chat_template = REWRITING
        self.tokenizer.save_pretrained(self.model)
        data = self.write_records("chats.jsonl", RECORDS[:1])
        self.assert_loss(self.examples(RECORDS[0]), "--data", data)

    def test_a_long_text_goes_on_in_the_next_row_and_a_long_conversation_is_refused(self):
        ids = self.examples({"text": PROSE[:300]})[0][0]
        pieces = [(ids[first : first + 33], 1) for first in range(0, len(ids) - 1, 32)]
        data = self.write_records("long.jsonl", [{"text": PROSE[:300]}])
        self.assert_loss(pieces, "--data", data, "--seq", 32)
        data = self.write_records("chats.jsonl", RECORDS[::-1])
        with self.assertRaisesRegex(AssertionError, "chats.jsonl, line 4: .* --seq 50"):
            self.tessera("train", "--data", data, "--seq", 50)

    def test_a_bad_record_is_named_by_its_file_and_line(self):
        data = self.write_records("bad.jsonl", [RECORDS[1], {"messages": CHAT[:2]}])
        with self.assertRaisesRegex(
            AssertionError, 'bad.jsonl, line 2: no turn of the "assistant"'
        ):
            self.tessera("train", "--data", data, "--tp", 2)

    def test_an_answer_of_weight_zero_is_no_target(self):
        record = {"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}
        self.assert_loss(self.examples(record), "--data", self.write_records("a.jsonl", [record]))

    def test_a_record_that_would_lose_its_answer_is_refused(self):
        def chat(**last):
            return json.dumps({"messages": [*CHAT[:4], CHAT[4] | last]})

        calls = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
        text = text_tool().Text(str(self.model))
        # After an error the tool leaves its files open, since its process is about to end.
        self.enterContext(warnings.catch_warnings(action="ignore", category=ResourceWarning))
        for line, cause in [
            (chat(role="Assistant"), 'the role "Assistant" is unknown'),
            (chat(weight=0.5), "must be 0 or 1, not 0.5"),
            (chat(content="", tool_calls=calls), 'leaves out the "tool_calls" of message 5'),
            (chat(content=[{"type": "text", "text": "Hi"}]), "a list of parts"),
            ('{"text": "x", "prompt": "P", "completion": 4}', 'are "P" and 4'),
            ('{"text": "x", "prompt": "P", "completion": null}', 'are "P" and null'),
            (json.dumps(RECORDS, indent=1), "holds a JSON array"),
            ('{"text": "x', "character at column 12"),
        ]:
            (data := self.folder / "bad.jsonl").write_text(line + "\n")
            request = {"file": data, "folder": self.folder, "form": "records", "encoding": "utf-8"}
            with self.subTest(cause), self.assertRaisesRegex(Exception, cause):
                text.tokenize(request)

    def test_rows_are_not_taken_for_one_text(self):
        for name, cause in [("a.csv", "is a table"), ("a.jsonl.txt", "Rename it to a.jsonl,")]:
            with self.assertRaisesRegex(AssertionError, cause):
                self.tessera("eval", "--data", self.write_records(name, RECORDS))

    def test_a_token_folder_needs_the_vocabulary_that_made_it(self):
        tokens = self.folder / "tokens"
        data = self.write_records("a.jsonl", RECORDS)
        run(BIN / "tessera", "tokenize", "--model", self.model, "--data", data, "--output", tokens)
        loss = self.tessera("eval", "--data", tokens)
        self.tokenizer.chat_template = REWRITING
        self.tokenizer.save_pretrained(self.model)
        self.assertEqual(self.tessera("eval", "--data", tokens), loss)
        make_tokenizer(PROSE[::-1]).save_pretrained(self.model)
        with self.assertRaisesRegex(AssertionError, "was made with another tokenizer"):
            self.tessera("eval", "--data", tokens)

    def test_a_tokenizer_that_cannot_be_loaded_never_means_bytes(self):
        (self.model / "tokenizer.json").write_text("{}")
        with self.assertRaisesRegex(AssertionError, "cannot load the tokenizer"):
            self.tessera("train", "--data", ROOT / "README.md")

    def test_epochs_see_each_row_once_a_pass_and_resume_on_another_mesh(self):
        data = self.write_records("chats.jsonl", RECORDS[:1] * 5)
        job = ["--data", data, "--seq", 100, "--batch", 2, "--lr", 0.01]
        logs = [self.folder / "unbroken.jsonl", self.folder / "resumed.jsonl"]
        self.tessera("train", *job, "--epochs", 3, "--metrics", logs[0])
        saved = ["--checkpoint", self.folder / "run", "--metrics", logs[1]]
        self.tessera("train", *job, *saved, "--epochs", 2, "--dp-shard", 2)
        self.tessera("train", *job, *saved, "--epochs", 3, "--tp", 2)
        unbroken, resumed = (list(map(json.loads, log.read_text().splitlines())) for log in logs)
        self.assertEqual(len(unbroken), 8)
        self.assert_same_steps(resumed, unbroken)

    def test_a_chat_is_answered_as_transformers_answers_it(self):
        prompt = torch.tensor([self.chat_ids(CHAT[1:2], asks=True)])
        theirs = load(self.model).generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
        flags = ["--chat", "--prompt", CHAT[1]["content"], "--max-tokens", 20]
        ours = json.loads(self.tessera("generate", *flags, "--json", "--tp", 2))
        self.assertEqual(ours["ids"], theirs.tolist())
        self.assertEqual(ours["text"], self.tokenizer.decode(theirs, skip_special_tokens=True))

    def test_a_text_of_many_windows_has_the_tokens_of_the_whole(self):
        tool = text_tool()
        tool.WINDOW, tool.MARGIN = 500, 60
        text = PROSE + " " * 1301 + "é" * 777 + PROSE
        pieces = (text[first : first + 50] for first in range(0, len(text), 50))
        parts = list(tool.Text(str(self.model)).stream(pieces))
        self.assertGreater(len(parts), 10)
        whole = self.tokenizer.encode(text, add_special_tokens=False)
        self.assertEqual([token for part in parts for token in part], whole)
