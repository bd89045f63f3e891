"""Latent TraceRL against more supervised training, from a planner that saw few worked solutions.

python benchmarks/tracerl.py --work runs/tracerl [--babi DIR]

DIR holds train.jsonl and test.jsonl of one bAbI task, from utils/prepare_data.py. Each result is kept in --work, so
a stopped run continues, and --seeds and --arms can spread the work over processes. Scores are of rendered text.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import torch
from training import QUIET, timed_training
from transformers import AutoModel

from vdlm_hf import LatentTraceRLTrainer, LatentTraceRLTrainingArguments, PlannerTrainer, PlannerTrainingArguments
from vdlm_hf.data.examples import as_dataset
from vdlm_hf.data.reading import load_rows
from vdlm_hf.data.word_problems import word_problems
from vdlm_hf.evaluation.scoring import prompted_problems, score
from vdlm_hf.recipes.vdlm import VDLMRecipe
from vdlm_hf.recipes.vdlm_options import VDLMOptions


def ends_in_the_answer(completions, answer):
    return [text.endswith(right) for text, right in zip(completions, answer, strict=True)]


RL_ARMS = {
    "checker": {"rewards": ends_in_the_answer},
    "pathwise": {},
    "pathwise_sft": {"mix": True},
    "ppo": {"estimator": "ppo", "sigma": 0.2},
    "ppo_value": {"estimator": "ppo", "use_value_network": True, "sigma": 0.2},
}
# One change each from PPO's defaults. They are scored on development prompts, never on the test prompts.
TRIALS = {
    "before": None,
    "defaults": {},
    "sigma_0.05": {"sigma": 0.05},
    "sigma_0.8": {"sigma": 0.8},
    "not_antithetic": {"antithetic": False},
    "sparse_reward": {"dense_reward": False},
    "all_slots": {"explore": "all"},
    "all_directions": {"exploration_directions": 0},
    "32_directions": {"exploration_directions": 32},
    "group_of_32": {"num_generations": 32},
    "batch_scaling": {"scale_rewards": "batch"},
    "supervised_mix": {"mix": True},
}
ARMS = ["start", "pathwise", "control", "pathwise_sft", "ppo", "ppo_value", "speed"]
ANSWER_ONLY_ROWS, DEVELOPMENT_ROWS, TIMED_STEPS, TRIAL_STEPS = 6000, 1000, 20, 250


class Experiment:
    def __init__(self, options, seed):
        data = word_problems()
        if options.babi:
            data = {split: load_rows(options.babi / f"{split}.jsonl").to_list() for split in data}
        self.solved, self.test = data["train"][: options.solved], data["test"]
        seen = {row["prompt"] for row in self.solved}
        others = [
            {key: row[key] for key in ("prompt", "answer")} for row in data["train"] if row["prompt"] not in seen
        ]
        self.answered = others[:ANSWER_ONLY_ROWS]
        seen |= {row["prompt"] for row in self.answered}
        self.development = [row for row in data["train"] if row["prompt"] not in seen][:DEVELOPMENT_ROWS]
        self.test = [row for row in self.test if row["prompt"] not in seen]
        self.encoder, self.seed, self.folder = options.encoder, seed, options.work / f"seed-{seed}"
        self.ppo_steps, self.default_model = options.ppo_steps, options.default_model
        self.folder.mkdir(parents=True, exist_ok=True)
        self.start = str(self.folder / "start")

    def result(self, arm):
        path = self.folder / f"{arm}.json"
        if not path.exists():
            measure = {"start": self.train_start, "control": self.control, "speed": self.speed}.get(arm)
            measure = measure or partial(self.trial if arm in TRIALS else self.post_train, arm)
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def scores(self, model, rows=None):
        scores, _ = score(model, prompted_problems(as_dataset(rows or self.test)))
        return {"answers": 100 * scores["answer_accuracy"], "whole": 100 * scores["exact_match"]}

    def train_start(self):
        solved = self.folder / "solved.jsonl"
        solved.write_text("".join(json.dumps(row) + "\n" for row in self.solved))
        # The run's own score is not used, so it gets one row.
        unused = self.folder / "unused.jsonl"
        unused.write_text(json.dumps(self.solved[0]))
        files = {"dataset_name": str(solved), "eval_dataset_name": str(unused), "output_dir": self.start}
        # A renderer that learnt this planner's guesses would hide some of its errors.
        paper = {"planner_steps": 400, "renderer_steps": 300, "renderer_context": False, "guess_share": 0}
        settings = {"encoder": self.encoder, "seed": self.seed, "use_cpu": True, "rl_steps": 0}
        VDLMRecipe(VDLMOptions(**files, **settings, **({} if self.default_model else paper))).run()
        model = AutoModel.from_pretrained(self.start)
        return self.scores(model)

    def rl_trainer(self, rewards=None, mix=False, **settings):
        args = LatentTraceRLTrainingArguments(self.folder / "out", seed=self.seed, use_cpu=True, **QUIET, **settings)
        return LatentTraceRLTrainer(self.start, rewards, args, self.answered, sft_dataset=self.solved if mix else None)

    def post_train(self, arm):
        steps = {"max_steps": self.ppo_steps} if not arm.startswith("pathwise") else {}
        trainer = self.rl_trainer(**RL_ARMS[arm], **steps)
        seconds = timed_training(trainer)
        result = {"seconds": seconds, "steps": trainer.state.global_step, **self.scores(trainer.model)}
        if trainer.rewards.uses_answers:
            result["agreement"] = 100 * trainer.evaluate(self.test)["eval_reward_agreement"]
        return result

    def trial(self, name):
        self.result("start")
        if TRIALS[name] is None:
            return self.scores(AutoModel.from_pretrained(self.start), self.development)
        trainer = self.rl_trainer(estimator="ppo", max_steps=TRIAL_STEPS, **{"sigma": 0.2} | TRIALS[name])
        return {"seconds": timed_training(trainer), **self.scores(trainer.model, self.development)}

    def control(self):
        def trainer(steps):
            args = PlannerTrainingArguments(
                self.folder / "out", max_steps=steps, seed=self.seed, use_cpu=True, **QUIET
            )
            return PlannerTrainer(self.start, args, self.solved)

        pace = timed_training(trainer(5 * TIMED_STEPS)) / (5 * TIMED_STEPS)
        supervised = trainer(round(self.result("pathwise")["seconds"] / pace))
        return {"seconds": timed_training(supervised)} | self.scores(supervised.model)

    def speed(self):
        def right_text(completion_steps, answer):
            return [steps[-1] == right for steps, right in zip(completion_steps, answer, strict=True)]

        def rate(rewards, **settings):
            trainer = self.rl_trainer(rewards, max_steps=TIMED_STEPS, **settings)
            trainer.model.generation_config.num_corrections = 10
            return TIMED_STEPS / timed_training(trainer)

        same_loop = {"estimator": "ppo", "explore": "last", "exploration_directions": 0}
        text = rate(right_text, **same_loop)
        return {"ppo_over_text": rate(None, **same_loop) / text, "pathwise_over_text": rate(None) / text}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--babi", type=Path)
    parser.add_argument("--solved", type=int, default=1000, help="worked solutions for the starting planner")
    parser.add_argument("--ppo_steps", type=int, default=-1, help="for all but pathwise; default: the trainer's")
    parser.add_argument("--default_model", action="store_true", help="start from vdlm train's defaults")
    parser.add_argument("--encoder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--arms", nargs="+", choices=[*ARMS, "checker", *TRIALS], default=ARMS)
    parser.add_argument("--trials", dest="arms", action="store_const", const=list(TRIALS), help="try PPO's options")
    options = parser.parse_args()
    experiments = [Experiment(options, seed) for seed in options.seeds]
    print(f"{len(experiments[0].test)} unseen prompts, {torch.get_num_threads()} threads; mean (lowest to highest)")
    for arm in options.arms:
        results = [experiment.result(arm) for experiment in experiments]
        figures = {name: [result[name] for result in results] for name in results[0]}
        print(
            arm,
            *(f"{n} {statistics.mean(v):.1f} ({min(v):.1f} to {max(v):.1f})" for n, v in figures.items()),
            sep=" | ",
        )


if __name__ == "__main__":
    main()
