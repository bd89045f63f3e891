"""Whether the renderer's loss should also train the planner, as in SONAR-LLM.

python benchmarks/joint_training.py --task sums

One planner is trained. Two renderers then train for the same steps: beside it frozen, as the library does, and with
the planner learning from their loss and its own. Scores are on development rows.
"""

import argparse
import copy
import tempfile

from training import QUIET, timed_training

from vdlm_hf import PlannerTrainer, PlannerTrainingArguments, RendererTrainer, RendererTrainingArguments
from vdlm_hf.data.encoded import plan_latents
from vdlm_hf.data.tasks import GENERATED_TASKS
from vdlm_hf.models.draws import RowDraws
from vdlm_hf.models.vdlm.losses import draw_masks
from vdlm_hf.trainers.context import guessed_latents
from vdlm_hf.trainers.muon import parameter_groups

DEVELOPMENT_ROWS, PLANNER_RATE_FACTOR = 300, 0.5


class JointTrainer(RendererTrainer):
    def train(self):
        self.plan_inputs.predict = lambda *inputs: guessed_latents(self.planner, *inputs)
        return super().train()

    def create_optimizer(self, model=None):
        optimizer, planner = super().create_optimizer(model), self.planner.planner
        for group in parameter_groups(planner, self.args.weight_decay, {"": PLANNER_RATE_FACTOR}):
            optimizer.add_param_group(group)
        optimizer.register_step_post_hook(lambda *_: planner.zero_grad())
        return optimizer

    def compute_loss(self, model, inputs, *args, **kwargs):
        batch, span_mask = inputs["plans"], inputs["plans"]["span_mask"]
        uniforms = RowDraws(0, inputs["visits"]).uniform(span_mask.shape[1] + 2).to(span_mask.device)
        # A substituted span is no target for the planner.
        masked = draw_masks(uniforms, span_mask, 0.25) & ~batch["substituted"][:, None]
        latents = plan_latents(batch, self.planner.encoder)
        with self.accelerator.autocast():
            own = self.planner(**batch["prompts"], latents=latents, masked=masked, span_mask=span_mask).loss
        return super().compute_loss(model, inputs) + own


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=GENERATED_TASKS, required=True)
    parser.add_argument("--rows", type=int, default=8000)
    parser.add_argument("--planner_steps", type=int, default=300)
    parser.add_argument("--renderer_steps", type=int, default=500)
    options = parser.parse_args()
    task = GENERATED_TASKS[options.task]
    rows = task.rows()["train"][: DEVELOPMENT_ROWS + options.rows]
    development, rows = rows[:DEVELOPMENT_ROWS], rows[DEVELOPMENT_ROWS:]
    with tempfile.TemporaryDirectory() as folder:
        planner = PlannerTrainer(
            None, PlannerTrainingArguments(folder, max_steps=options.planner_steps, **QUIET), rows
        )
        timed_training(planner)
        for trainer in (RendererTrainer, JointTrainer):
            model = copy.deepcopy(planner.model)
            args = RendererTrainingArguments(folder, max_steps=options.renderer_steps, **QUIET)
            seconds = timed_training(trainer(model, args, rows))
            texts = model.generate([row["prompt"] for row in development], order="left_to_right").texts
            right = [
                task.verify(row["prompt"], text) if task.verify else text == row["completion"]
                for row, text in zip(development, texts, strict=True)
            ]
            print(f"{trainer.__name__}: {100 * sum(right) / len(right):.1f}% right after {seconds:.0f} s")


if __name__ == "__main__":
    main()
