"""Published models, fetched by name, against `transformers`. It downloads about 3.5 GB."""

import json
import os
import unittest
import unittest.mock
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import BIN, ParityTest, edit_config, load, run
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we "
    "are engaged in a great civil war, testing whether that nation, or any nation so conceived and "
    "so dedicated, can long endure. We are met on a great battle-field of that war. We have come "
    "to dedicate a portion of that field, as a final resting place for those who here gave their "
    "lives that that nation might live. It is altogether fitting and proper that we should do this."
)
PROMPT = "The capital of France is"
NEW_TOKENS = 12
QUESTION = "Where is the station?"
ANSWER = "Behind the bakery."
# (dp_shard, tp)
MESHES = [(1, 2), (1, 3), (2, 2)]


def logit_error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


class RealWeights(ParityTest):
    def fetch(self, name):
        """Links to the hub's files, with dropout off, since no two libraries draw the same."""
        patterns = ["*.json", "*.safetensors", "*.jinja", "merges.txt"]
        cached = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        folder = self.folder / "model"
        folder.mkdir()
        (folder / "config.json").write_bytes((cached / "config.json").read_bytes())
        edit_config(folder, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        for file in cached.iterdir():
            if file.name != "config.json":
                (folder / file.name).symlink_to(file)
        return folder

    def our_logits(self, folder, tokens, shards, tp, ep=1):
        files = self.folder / "tokens.safetensors", self.folder / "logits.safetensors"
        save_file({"tokens": tokens.contiguous()}, files[0])
        run(BIN / "tessera", "run", "-n", shards * tp, BIN / "write_logits", folder, tp, ep, *files)
        return load_file(files[1])["logits"]

    def check_generation(self, folder, model, tokenizer):
        prompt = torch.tensor([tokenizer.encode(PROMPT)])
        np.save(self.folder / "prompt.npy", prompt[0].numpy())
        theirs = model.generate(prompt, max_new_tokens=NEW_TOKENS, eos_token_id=None)
        theirs = theirs[0, -NEW_TOKENS:].tolist()
        for tp in (2, 3):
            ours = run(
                *(BIN / "tessera", "run", "-n", tp),
                *(BIN / "generate", folder, self.folder / "prompt.npy", NEW_TOKENS),
            )
            self.assertEqual(list(map(int, ours.split())), theirs)
        print(f"  greedy at tp 2 and 3: {PROMPT + tokenizer.decode(theirs)!r}")

    def check(self, name):
        print(f"\n{name}")
        folder = self.fetch(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        np.save(self.job.data, tokenizer.encode(TEXT))
        self.job.batch, self.job.length, self.job.rate = 2, 16, 2e-5
        tokens = self.job.rows(0)

        model = load(folder)
        self.check_generation(folder, model, tokenizer)
        # In fp32 the oracle's own rounding would take up the tolerance.
        model = model.double()
        before = model(tokens).logits.detach()
        steps = self.job.theirs(model)
        after = model.eval()(tokens).logits.detach()
        del model
        # Or an export of the untrained weights would pass.
        self.assertGreater(logit_error(before, after), 1e-2)

        for shards, tp in MESHES:
            with self.subTest(dp_shard=shards, tp=tp):
                logits = logit_error(self.our_logits(folder, tokens, shards, tp), before)
                exported = self.folder / "exported"
                ours = self.job.ours(
                    folder, f"1x{shards}x{tp}", "--export", exported, "--overwrite"
                )
                training = self.assert_same_steps(ours, steps)
                export = logit_error(load(exported)(tokens).logits.detach(), after)
                print(
                    f"  dp_shard {shards} x tp {tp}: logits {logits:.1e}, steps {training:.1e}, "
                    f"exported logits {export:.1e}, peak {ours[-1]['peak_rss_mb']:.0f} MB a rank"
                )
                self.assertLess(logits, 1e-4)
                self.assertLess(export, 1e-4)
                carried = transformers.AutoTokenizer.from_pretrained(exported)
                self.assertEqual(carried.encode(TEXT), tokenizer.encode(TEXT))

    def test_smollm2(self):
        self.check("HuggingFaceTB/SmolLM2-135M-Instruct")

    def test_smollm2_learns_an_answer_from_conversations(self):
        folder = self.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
        self.enterContext(unittest.mock.patch.dict(os.environ, TESSERA_CACHE=str(self.folder)))
        chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
        data, tuned, metrics = (self.folder / name for name in ("chats.jsonl", "tuned", "log"))
        data.write_text((json.dumps({"messages": chat}) + "\n") * 400)
        run(
            *(BIN / "tessera", "train", "--model", folder, "--data", data, "--lora-rank", 8),
            *("--tp", 2, "--epochs", 1, "--export", tuned, "--metrics", metrics),
        )
        answer = run(
            BIN / "tessera", "generate", "--model", tuned, "--chat", "--prompt", QUESTION, "--tp", 2
        )

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)
        theirs = load(folder)(ids, labels=labels).loss.item()
        ours = json.loads(metrics.read_text().splitlines()[0])["loss"]
        print(f"\n  first loss {ours:.6f} against {theirs:.6f}, and then {answer!r}")
        self.assertLess(abs(ours / theirs - 1), 1e-4)
        self.assertEqual(answer.strip(), ANSWER)

    def test_granite_with_experts(self):
        folder = self.fetch("ibm-granite/granite-3.1-1b-a400m-instruct")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = torch.tensor(tokenizer.encode(TEXT)[:64]).view(2, 32)
        prompt = torch.tensor([tokenizer.encode(PROMPT)])
        model = load(folder)
        with torch.no_grad():
            expected = model(tokens).logits
        greedy = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        del model
        error = logit_error(self.our_logits(folder, tokens, shards=2, tp=1, ep=2), expected)
        answer = run(
            *(BIN / "tessera", "generate", "--model", folder, "--prompt", PROMPT, "--json"),
            *("--max-tokens", NEW_TOKENS, "--tp", 2, "--ep", 2),
        )
        print(f"\n  ep 2: logits {error:.1e}, greedy {PROMPT + json.loads(answer)['text']!r}")
        self.assertLess(error, 1e-4)
        self.assertEqual(json.loads(answer)["ids"], greedy[0, prompt.shape[1] :].tolist())

    def test_gpt2(self):
        self.check("openai-community/gpt2")


if __name__ == "__main__":
    unittest.main()
