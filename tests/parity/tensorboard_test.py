"""TensorBoard's own reader, which verifies each record's checksums, accepts our event files."""

import shutil

from harness import ParityTest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


class EventFiles(ParityTest):
    def test_a_resumed_run_shows_every_metric_of_every_step_once(self):
        self.job.length = 4
        flags = ["--tensorboard", self.folder / "events", "--checkpoint", self.folder / "saved"]
        flags += ["--eval-data", self.job.data, "--eval-every", 50]
        metrics = self.job.ours("tiny", "1x1x2", *flags, "--save-every", 1)[:1]
        # As if it had been killed after step 3, with only step 1 saved.
        for step in (2, 3):
            shutil.rmtree(self.folder / "saved" / f"step-{step:08}")
        # From step 128 on, the step takes two bytes.
        self.job.steps = 130
        metrics += self.job.ours("tiny", "1x1x1", *flags)

        events = EventAccumulator(str(self.folder / "events")).Reload()
        tags = set(metrics[-1]) - {"step", "run"}
        self.assertEqual(set(events.Tags()["scalars"]), tags)
        self.assertLessEqual({"loss", "grad_norm", "lr", "eval_loss"}, tags)
        for tag in tags:
            lines = [line for line in metrics if tag in line]
            for event, line in zip(events.Scalars(tag), lines, strict=True):
                self.assertEqual(event.step, line["step"])
                self.assertAlmostEqual(event.value, line[tag], delta=1e-6 * line[tag])
