"""Stage II: post-train a planner from rewards, in latent space."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import set_seed
from transformers.trainer_utils import EvalLoopOutput

from ..data.answered import read_answers
from ..data.cache import Encoding, LiveEncoding
from ..data.encoded import AnsweredPrompts, EncodedPlans, EncodedPrompts
from ..data.examples import as_dataset, read_prompts
from ..data.holdout import hold_out
from ..data.streaming import head, is_stream
from ..evaluation.scoring import ONE_TEXT
from ..models.batching import IGNORED
from ..models.draws import RowDraws
from ..models.generation import evaluation_mode
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vdlm.denoiser import PromptMemory
from ..models.vdlm.sampling import Plan
from .latent import LatentTrainer
from .muon import parameter_groups
from .planner import masked_plans, read_plans
from .rl.answers import AnswerKey
from .rl.holding import drift_losses, ends_wrongly, random_step
from .rl.objectives import masked_mean
from .rl.ppo import Critic, Experience, collect, new_value_network, ppo_loss
from .rl.replay import replay
from .rl.rewards import ANSWER_REWARD, RewardFunction, Rewards
from .rl.rollout import Exploration, last_slot, roll_out
from .starting import load_if_ours, refuse_another_encoder, refuse_conflicts
from .tracerl_arguments import LatentTraceRLTrainingArguments

CALIBRATION_SHARE, MOST_CALIBRATION_PROMPTS = 0.1, 256
# Of a supervised run's default length: a step costs about three times as much.
STEP_SHARE = 0.35
OTHER_OUTPUTS_WEIGHT = 0.3
# The surrogate's gradient grows as 1/σ. Scaled by this and σ, it weighs about as much as the pathwise one.
PPO_SCALE = 0.1
STATE_NAME = "tracerl_state_{}.pt"


class RewardedPrompts(AnsweredPrompts):
    key: AnswerKey | None = None


class LatentTraceRLTrainer(LatentTrainer):
    """Improves a planner on prompts that have answers or other rewards, but no worked solutions.

    Args:
        model: A trained planner, or its name or folder.
        reward_funcs: "answer", the default, or functions, or a list of both kinds. A function that names `latents`
            gets those and `span_mask`; any other gets rendered `completions`, as in TRL. Both get `prompts`,
            `trainer_state` and the rows' other columns.
        train_dataset, eval_dataset: Rows with `prompt`, and for the built-in reward `answer` and perhaps `choices`.
        sft_dataset: Worked solutions, whose supervised loss is mixed in.
        peft_config: Train an adapter on the planner. Its targets have defaults.
        kwargs: As for `transformers.Trainer`.
    """

    def __init__(
        self,
        model: VDLMForLatentDiffusion | str,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
        args: LatentTraceRLTrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        sft_dataset: Any = None,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        args = copy.copy(args or LatentTraceRLTrainingArguments())
        set_seed(args.seed)
        planner = load_if_ours(model, args)
        if not isinstance(planner, VDLMForLatentDiffusion):
            raise ValueError("Latent TraceRL needs a trained planner. Name one with --model_name_or_path.")
        refuse_another_encoder(args, planner.encoder)
        refuse_conflicts(args, {name: getattr(planner.config, name) for name in ("min_span_chars", "max_span_chars")})
        self.model, self.args = planner.to(args.device), args
        self.rewards = Rewards(reward_funcs, args, planner)
        self.supervised = None if sft_dataset is None else self._encode_solutions(sft_dataset)
        self.reference = copy.deepcopy(planner.planner).requires_grad_(False).eval()
        self.value_network = new_value_network(self.reference) if args.use_value_network else None
        # Rollouts that later iterations reuse, by their place in the accumulation window.
        self.experiences: dict[int, Experience] = {}
        self._micro_step = 0
        rows = self.read_rows(head(train_dataset, args.stream_sample_rows))
        if is_stream(train_dataset) and args.num_iterations > 1:
            raise ValueError("A stream gives each batch once. Set `num_iterations` to 1, or do not stream.")
        rate = (0.3 if args.use_muon else 0.1) / planner.config.hidden_size
        args = args.completed(train_dataset, len(rows), rate, STEP_SHARE)
        super().__init__(planner, args, train_dataset, rows, eval_dataset, peft_config, **kwargs)
        with evaluation_mode(self.model):
            differentiable = self._calibrate(self.sample)
        self.args.settle(differentiable, self.rewards.functions == [ANSWER_REWARD], self.supervised is not None)
        self.exploration = Exploration.from_options(self.args, self.sample.key, planner.encoder)

    def read_rows(self, rows: Any) -> Any:
        return as_dataset(rows)

    def encode(self, examples: Any, encoding: Encoding) -> RewardedPrompts:
        examples = as_dataset(examples)
        model, prompts = self.base_model, read_prompts(examples)
        answers = read_answers(examples, self.args.answer_template) if self.rewards.uses_answers else None
        data = RewardedPrompts(examples, prompts, EncodedPrompts(prompts, model, encoding))
        data.key = AnswerKey(*answers, model.encoder) if answers else None
        return data

    def encode_streamed_batch(self, examples: list[Any]) -> dict[str, Any]:
        data = self.encode(examples, LiveEncoding(self.base_model.encoder))
        return data.collate(data.rows) | {"data": data}

    def _encode_solutions(self, rows: Any) -> EncodedPlans:
        model = self.base_model
        return EncodedPlans(read_plans(rows, model, self.args.seed), model, self.args.cache_for(model.encoder))

    def trained_parts(self) -> list[nn.Module]:
        return [self.base_model.planner]

    def _calibrate(self, data: RewardedPrompts) -> bool:
        """Check the answers and set the threshold, on rows then held out. True if the rewards have gradients."""
        kept, held = hold_out(data.prompts, CALIBRATION_SHARE, MOST_CALIBRATION_PROMPTS, self.args.seed)
        rows = (held + kept)[:MOST_CALIBRATION_PROMPTS]
        plan = self._greedy_plan(self._prepare_input(data.collate(rows)))
        if data.key is not None:
            finals = plan.latents[last_slot(plan.span_mask)]
            data.key.require_likeness(rows, finals)
            if self.rewards.threshold is None:
                self.rewards.threshold = data.key.calibrated_threshold(
                    rows[: len(held) or None], finals[: len(held) or None]
                )
                data.keep(kept if data.key.is_open.any() else data.rows)
        if self.args.estimator == "ppo" or self.rewards.uses_text:
            return False
        with torch.enable_grad():
            self._rewards(replace(plan, latents=plan.latents.requires_grad_()), data, rows)
        return self.rewards.differentiable

    @torch.no_grad()
    def _greedy_plan(self, batch: dict[str, Any]) -> Plan:
        model = self.base_model
        prompts = model.planner.read_prompts(*model.prompt_states(**batch["prompts"]))
        return roll_out(model, prompts, 1, None, RowDraws(self.args.seed, batch["rows"])).plan

    def _rewards(self, plan: Plan, data: RewardedPrompts, rows: list[int]) -> tuple[torch.Tensor, dict[str, Any]]:
        def log_metric(name: str, value: float) -> None:
            self.record(**{name: torch.tensor(float(value))})

        with torch.autocast(plan.latents.device.type, enabled=False):
            return self.rewards(plan, data, data.key, rows, trainer_state=self.state, log_metric=log_metric)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        sampler.repeats = self.args.num_iterations
        return sampler

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        # Dropout stays off: a ratio compares two passes over the same state.
        with evaluation_mode(self.base_model.planner), self.accelerator.autocast():
            states = self.base_model.prompt_states(**inputs["prompts"])
            prompts = self.base_model.planner.read_prompts(*states)
            with torch.no_grad():
                reference_prompts = self.reference.read_prompts(*states)
            estimate = self._pathwise_loss if self.args.estimator == "pathwise" else self._ppo_loss
            loss = estimate(inputs, states, prompts, reference_prompts)
            return loss if self.supervised is None else loss + self.args.sft_weight * self._supervised_loss(inputs)

    def _sample(self, inputs: dict[str, Any], prompts: PromptMemory, reference_prompts: PromptMemory) -> Any:
        """A rollout, and what each of its plans earned: NaN where there is nothing to learn from."""
        group, draws = self.args.num_generations, RowDraws(self.args.seed, inputs["visits"])
        rollout = roll_out(self.base_model, prompts, group, self.exploration, draws)
        rows = [row for row in inputs["rows"] for _ in range(group)]
        objective, rewards = self._rewards(rollout.plan, inputs.get("data", self.sample), rows)
        with torch.no_grad():
            void = ends_wrongly(self.reference, reference_prompts, rollout.plan)
        rewards = {name: reward.masked_fill(void, 0) for name, reward in rewards.items()}
        figures = {"reward": self.rewards.weighted(list(rewards.values())), "wrong_length": void.float()}
        figures |= {f"rewards/{name}": reward for name, reward in rewards.items()}
        self.record(**{name: masked_mean(figure, figure.isfinite()) for name, figure in figures.items()})
        return rollout, objective.masked_fill(void, torch.nan)

    def _pathwise_loss(self, inputs: Any, states: Any, prompts: PromptMemory, reference: PromptMemory) -> torch.Tensor:
        rollout, objective = self._sample(inputs, prompts, reference)
        # A reward that is NaN sends NaN back along its plan, even when it is left out of the loss.
        rollout.plan.latents.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        plan, rewarded = rollout.plan, objective.isfinite()
        hold = self._hold(rollout.predictions, reference, plan.latents.detach(), rollout.masked, plan.span_mask)
        # With nothing to learn, an adaptive optimiser would blow the hold's rounding error up to a full step.
        return rewarded.any() * hold - torch.where(rewarded, objective, 0).mean()

    def _ppo_loss(self, inputs: Any, states: Any, prompts: PromptMemory, reference: PromptMemory) -> torch.Tensor:
        args, planner, group = self.args, self.base_model.planner, self.args.num_generations
        if self.state.global_step % args.num_iterations == 0:
            with torch.no_grad():
                rollout, objective = self._sample(inputs, prompts, reference)
            self.experiences[self._micro_step] = collect(rollout, objective, args)
        experience = self.experiences[self._micro_step]
        critic = self.value_network and Critic(self.value_network, self.value_network.read_prompts(*states))
        loss, figures = ppo_loss(experience, planner, prompts, critic, self.exploration.basis, args)
        self.record(**figures)
        # One step of one plan for each prompt is enough to see drift.
        latents, trace, span_mask = (experience[name][::group] for name in ("actions", "trace", "span_mask"))
        masked = random_step(trace, RowDraws(args.seed + 1, inputs["visits"]))
        hold = self._hold(replay(planner, prompts, latents, masked), reference, latents, masked, span_mask)
        return PPO_SCALE * args.sigma * loss + experience["rewards"].any() * hold

    def _hold(self, policy: Any, prompts: PromptMemory, latents: Any, masked: Any, span_mask: Any) -> torch.Tensor:
        with torch.no_grad():
            reference = replay(self.reference, prompts, latents, masked)
        drift, other_outputs = drift_losses(policy, reference, masked, span_mask, self.exploration.basis)
        self.record(drift=drift)
        return self.args.hold_weight * drift + OTHER_OUTPUTS_WEIGHT * other_outputs

    def _supervised_loss(self, inputs: dict[str, Any]) -> torch.Tensor:
        assert self.supervised is not None
        model, batch = self.base_model, self._prepare_input(self.supervised.collate(inputs["visits"]))
        plans = masked_plans(batch, model, self.args)
        loss = model(**batch["prompts"], **plans, stop_loss_weight=self.args.stop_loss_weight).loss
        self.record(sft_loss=loss)
        return loss

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self._micro_step += 1
        if self.accelerator.sync_gradients:
            self._micro_step = 0
            # A rollout calls the planner many times, not the wrapper that would average gradients across processes.
            if self.accelerator.num_processes > 1:
                for parameter in self.optimized_parameters():
                    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = self.accelerator.reduce(gradient, "mean")
        return loss

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        if is_new and (network := self.value_network):
            for group in parameter_groups(network, self.args.weight_decay):
                optimizer.add_param_group(group)
            optimizer.register_step_post_hook(lambda *_: network.zero_grad())
        return optimizer

    def _side_networks(self) -> nn.Module:
        return nn.ModuleDict(
            {"reference": self.reference} | ({"value": self.value_network} if self.value_network else {})
        )

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        state: dict[str, Any] = {"experiences": self.experiences if self.args.num_iterations > 1 else {}}
        if self.args.should_save:
            state |= {"networks": self._side_networks().state_dict(), "threshold": self.rewards.threshold}
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(state, Path(output_dir, STATE_NAME.format(self.args.process_index)))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._micro_step = 0
        if checkpoint is not None:
            shared, own = (
                torch.load(Path(checkpoint, STATE_NAME.format(rank)), self.args.device, weights_only=True)
                for rank in (0, self.args.process_index)
            )
            self._side_networks().load_state_dict(shared["networks"])
            self.rewards.threshold, self.experiences = shared["threshold"], own["experiences"]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        self.evaluated = dataloader.dataset
        return super().evaluation_loop(dataloader, *args, **kwargs)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        """Records the reward of noise-free plans, and how their rendered answers fare.

        The predictions are the plans' latents, with -100 at pads, and their rewards. The labels are the rows' indices.
        """
        batch, planner, data = self._prepare_inputs(inputs), self.base_model, self.evaluated
        rows, self.rows_in_batch = batch["rows"], len(batch["rows"])
        plan = self._greedy_plan(batch)
        rewards = self._rewards(plan, data, rows)[1]
        figures = {"reward": self.rewards.weighted(list(rewards.values()))}
        if data.key is not None and planner.renderer is not None:
            answers, prompts = np.array([data.key.answers[row] for row in rows]), [data.prompts[row] for row in rows]
            generated = [steps[-1] for steps in planner.generate(prompts, **ONE_TEXT).steps]
            rendered = [steps[-1] for steps in planner.render(prompts, plan.latents, plan.span_mask)]
            figures["rendered_accuracy"] = plan.latents.new_tensor(answers == generated)
            figures["reward_agreement"] = plan.latents.new_tensor(answers == rendered) == rewards[ANSWER_REWARD]
        self.record(**{name: self.accelerator.gather_for_metrics(row.float()) for name, row in figures.items()})
        if prediction_loss_only:
            return None, None, None
        latents = plan.latents.masked_fill(~plan.span_mask[..., None], IGNORED)
        return None, (latents, figures["reward"]), torch.tensor(rows, device=latents.device)
