"""What goes to and from `transformers` beside the weights: exports, token ids and generation."""

import runpy
import sys
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from harness import BIN, ROOT, TOLERANCE, ParityTest, gpt2, llama, load, run

WORDS = ["<end>", "<unknown>", "the", "café", "opens", "\n"]


def save_tokenizer(folder):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{{ messages[0].content }} opens"
    tokenizer.save_pretrained(folder)


def tokenize_text(*arguments):
    """In this process, which has imported `transformers` already."""
    with mock.patch.object(sys, "argv", ["tokenize_text.py", *map(str, arguments)]):
        runpy.run_path(str(ROOT / "scripts" / "tokenize_text.py"), run_name="__main__")


class Export(ParityTest):
    def test_transformers_loads_the_trained_model(self):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
        for name, model in {
            "untied": llama(attention_bias=True, rope_parameters=yarn | {"rope_theta": 500.0}),
            "implied factor": llama(rope_parameters=yarn | {"rope_theta": 500.0, "factor": None}),
            "tied": llama(tie_word_embeddings=True).to(torch.bfloat16),
            "gpt2": gpt2(),
        }.items():
            with self.subTest(name):
                original = self.save(model, name, max_shard_size="100KB")
                trained = load(original)
                self.job.theirs(trained)
                self.job.ours(original, "1x2x2", "--export", self.folder / "exports" / name)
                exported = load(self.folder / "exports" / name)
                tokens = self.job.rows(3)
                torch.testing.assert_close(
                    exported(tokens).logits, trained.eval()(tokens).logits, rtol=0, atol=1e-3
                )

    def test_transformers_loads_a_model_that_began_as_a_preset(self):
        exported = self.folder / "exported"
        ours = self.job.ours(
            "tiny", "1x1x2", "--export", exported, "--eval-data", self.job.data, "--eval-batches", 1
        )
        theirs = self.job.loss(load(exported), 0).item()
        self.assertLess(abs(ours[-1]["eval_loss"] / theirs - 1), TOLERANCE)

    def test_the_tokenizer_and_the_generation_settings_are_carried_over(self):
        model = llama(eos_token_id=[0, 5])
        model.generation_config.max_new_tokens = 7
        original = self.save(model)
        save_tokenizer(original)
        others = ["spiece.model", "qwen.tiktoken", "additional_chat_templates/tools.jinja"]
        for name in others:
            (original / name).parent.mkdir(exist_ok=True)
            (original / name).write_text(name)
        exported = self.folder / "exported"
        self.job.ours(original, "1x1x1", "--export", exported)

        tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
        self.assertEqual([(exported / name).read_text() for name in others], others)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "the café"}])
        self.assertEqual(chat["input_ids"], [2, 3, 4])
        self.assertEqual(load(exported).config.eos_token_id, [0, 5])
        self.assertEqual(load(exported).generation_config.max_new_tokens, 7)


class Tokenizing(ParityTest):
    def setUp(self):
        super().setUp()
        save_tokenizer(self.folder)
        self.text = self.folder / "text.txt"
        self.ids = self.folder / "ids.npy"

    def test_documents_are_joined_by_the_end_token(self):
        self.text.write_text("the café", encoding="utf-8")
        tokenize_text(self.folder, self.text, self.text, "--output", self.ids)
        self.assertEqual(np.load(self.ids).tolist(), [2, 3, 0, 2, 3])

    def test_text_saved_on_windows_gives_the_same_ids(self):
        for encoding in ("utf-8", "utf-8-sig"):
            with self.subTest(encoding):
                self.text.write_bytes("the café \r\n opens".encode(encoding))
                tokenize_text(self.folder, self.text, "--output", self.ids)
                self.assertEqual(np.load(self.ids).tolist(), [2, 3, 5, 4])

    def test_another_encoding_is_told_how_to_convert(self):
        for encoding in ("cp1252", "utf-16", "utf-16-le"):
            self.text.write_bytes("the café opens".encode(encoding))
            with self.assertRaisesRegex(SystemExit, r"text\.txt.*iconv"):
                tokenize_text(self.folder, self.text, "--output", self.ids)


class Generation(ParityTest):
    def test_the_example_picks_the_tokens_that_transformers_picks(self):
        prompt = self.job.rows(0)[:1, :5]
        np.save(self.folder / "prompt.npy", prompt[0].numpy())
        for name, model, ranks in (("llama", llama(), 3), ("gpt2", gpt2(), 2)):
            with self.subTest(name):
                folder = self.save(model, name)
                ours = run(
                    *(BIN / "tessera", "run", "-n", ranks),
                    *(BIN / "generate", folder, self.folder / "prompt.npy", 12),
                )
                theirs = load(folder).generate(prompt, max_new_tokens=12, eos_token_id=None)
                self.assertEqual(list(map(int, ours.split())), theirs[0, 5:].tolist())
