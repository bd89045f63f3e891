"""Stage II: post-train a planner from rewards, in latent space."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import set_seed
from transformers.trainer_utils import EvalLoopOutput

from ...data.answered import read_answers
from ...data.cache import Encoding, LiveEncoding
from ...data.encoded import AnsweredPrompts, EncodedPrompts
from ...data.examples import as_dataset, read_prompts
from ...data.holdout import hold_out
from ...data.streaming import head, is_stream
from ...evaluation.scoring import ONE_TEXT
from ...models.batching import IGNORED
from ...models.draws import RowDraws
from ...models.generation import evaluation_mode
from ...models.vdlm import VDLMForLatentDiffusion
from ...models.vdlm.sampling import Plan
from ..latent import LatentTrainer
from ..muon import parameter_groups
from ..renderer import SCRATCH_RATE_FACTORS
from ..starting import load_if_ours, refuse_another_encoder, refuse_conflicts
from .answers import AnswerKey
from .arguments import LatentTraceRLTrainingArguments
from .estimators import ESTIMATORS, Prompts
from .ppo import Experience, new_value_network
from .rewards import ANSWER_REWARD, RewardFunction, Rewards
from .rollout import Exploration, last_slot, roll_out
from .signal import SearchState, SignalSearch
from .solutions import WorkedSolutions
from .span_policy import TextSampler
from .trust import TrustSearch

CALIBRATION_SHARE, MOST_CALIBRATION_PROMPTS = 0.1, 256
# Of a supervised run's default length: a step costs about three times as much.
STEP_SHARE = 0.35
# Rates under Muon and under AdamW, times the planner's width.
RATES, SPANS_RATES = (0.3, 0.1), (0.1, 0.03)
PRETRAINED_RENDERER_FACTOR = 0.1
STATE_NAME = "tracerl_state_{}.pt"


class RewardedPrompts(AnsweredPrompts):
    key: AnswerKey | None = None


class LatentTraceRLTrainer(LatentTrainer):
    """Improves a planner on prompts that have answers or other rewards, but no worked solutions.

    Args:
        model: A trained planner, or its name or folder.
        reward_funcs: "answer", the default, functions or their import paths, or a list of those. A function that
            names `latents` gets those and `span_mask`; any other gets rendered `completions`, as in TRL. Both get
            `prompts`, `trainer_state` and the rows' other columns.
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
        args.choose_spans(self.rewards.uses_text, planner.renders_in_context)
        samples_text = args.estimator == "spans"
        has_use_for_renderer = samples_text or (sft_dataset is not None and planner.renders_in_context)
        # An adapter leaves the renderer as it is.
        self.trains_renderer = has_use_for_renderer and peft_config is None
        self.supervised = None
        if sft_dataset is not None:
            self.supervised = WorkedSolutions(planner, sft_dataset, args, self.trains_renderer)
        self.reference = copy.deepcopy(planner.planner).requires_grad_(False).eval()
        self.reference_model = _with_frozen_copies(planner, self.reference) if samples_text and args.beta else None
        self.sample_texts = TextSampler(planner)
        self.value_network = new_value_network(self.reference) if args.use_value_network else None
        # Rollouts that later iterations reuse, by their place in the accumulation window.
        self.experiences: dict[int, Experience] = {}
        self._micro_step = 0
        rows = self.read_rows(head(train_dataset, args.stream_sample_rows))
        if is_stream(train_dataset) and args.num_iterations > 1:
            raise ValueError("A stream gives each batch once. Set `num_iterations` to 1, or do not stream.")
        rate = (SPANS_RATES if samples_text else RATES)[not args.use_muon] / planner.config.hidden_size
        args = args.completed(train_dataset, len(rows), rate, STEP_SHARE)
        super().__init__(planner, args, train_dataset, rows, eval_dataset, peft_config, **kwargs)
        # Latent rewards reach the text only as far as the renderer follows the planner.
        self.raises_trust = planner.renders_in_context and not samples_text and planner.renderer.context().trust < 1
        with evaluation_mode(self.model):
            differentiable = self._calibrate(self.sample)
        self.args.settle(differentiable, self.rewards.functions == [ANSWER_REWARD], sft_dataset is not None)
        self.exploration = Exploration.from_options(self.args, self.sample.key, planner.encoder)
        self.signal = SignalSearch(self.args.widest_exploration, self.accelerator.gather)
        self.add_callback(self.signal)
        self.estimator = ESTIMATORS[self.args.estimator](self)
        if self.raises_trust:
            self.first_trust = float(planner.renderer.context().trust)
            self.add_callback(TrustSearch(planner.renderer.context().trust, self._held_out_text_reward))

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

    def trained_parts(self) -> list[nn.Module]:
        model = self.base_model
        return [model.planner, model.renderer.hypothesizer] if self.trains_renderer else [model.planner]

    def rate_factors(self) -> dict[str, float]:
        is_pretrained = self.trains_renderer and self.base_model.renderer.config.backbone
        return {r"renderer\.": PRETRAINED_RENDERER_FACTOR} if is_pretrained else SCRATCH_RATE_FACTORS

    def whole_model(self) -> Any:
        # An adapter does not hold the renderer's trust.
        has_new_trust = self.raises_trust and self.base_model.renderer.context().trust != self.first_trust
        self.saves_merged |= bool(has_new_trust) and self.model is not self.base_model
        return super().whole_model()

    def _calibrate(self, data: RewardedPrompts) -> bool:
        """Check the answers and set the threshold, on rows then held out. True if the rewards have gradients."""
        kept, held = hold_out(data.prompts, CALIBRATION_SHARE, MOST_CALIBRATION_PROMPTS, self.args.seed)
        rows = (held + kept)[:MOST_CALIBRATION_PROMPTS]
        self.calibration_rows = rows[: len(held) or None]
        plan, needs_held_out = self._greedy_plan(self._prepare_input(data.collate(rows)))[0], self.raises_trust
        if data.key is not None:
            finals = plan.latents[last_slot(plan.span_mask)]
            data.key.require_likeness(rows, finals)
            if self.rewards.threshold is None:
                held_finals = finals[: len(self.calibration_rows)]
                self.rewards.threshold = data.key.calibrated_threshold(self.calibration_rows, held_finals)
                needs_held_out |= bool(data.key.is_open.any())
        self.calibration_batch = data.collate(self.calibration_rows)
        data.keep(kept if needs_held_out else data.rows)
        if self.args.estimator in ("ppo", "spans") or self.rewards.uses_text:
            return False
        with torch.enable_grad():
            self.earnings(replace(plan, latents=plan.latents.requires_grad_()), None, data, rows)
        return self.rewards.differentiable

    @torch.no_grad()
    def _greedy_plan(
        self, batch: dict[str, Any], written: RewardedPrompts | None = None
    ) -> tuple[Plan, list[list[str]] | None]:
        """Plans without noise. Given their data set, they are `written` as `generate` would, and come with spans."""
        model, draws = self.base_model, RowDraws(self.args.seed, batch["rows"])
        prompts = model.planner.read_prompts(*model.prompt_states(**batch["prompts"]))
        if written is None:
            return roll_out(model, prompts, 1, None, draws).plan, None
        return self.sample_texts([written.prompts[row] for row in batch["rows"]], prompts, 1, 0.0, draws)[:2]

    def _held_out_text_reward(self) -> float:
        with evaluation_mode(self.model), torch.no_grad():
            written = self._greedy_plan(self._prepare_input(self.calibration_batch), self.sample)
            rewards = self.earnings(*written, self.sample, self.calibration_rows)[1]
        return float(self.rewards.weighted(list(rewards.values())).nanmean())

    def earnings(
        self, plan: Plan, spans: list[list[str]] | None, data: RewardedPrompts, rows: list[int]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        def log_metric(name: str, value: float) -> None:
            self.record(**{name: torch.tensor(float(value))})

        with torch.autocast(plan.latents.device.type, enabled=False):
            return self.rewards(plan, spans, data, data.key, rows, trainer_state=self.state, log_metric=log_metric)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        sampler.repeats = self.args.num_iterations
        return sampler

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        planner, data = self.base_model.planner, inputs.get("data", self.sample)
        with self.accelerator.autocast():
            # Dropout stays off: a ratio compares two passes over the same state.
            with evaluation_mode(planner), evaluation_mode(self.trained_parts()[-1]):
                states = self.base_model.prompt_states(**inputs["prompts"])
                policy = planner.read_prompts(*states)
                with torch.no_grad():
                    reference = self.reference.read_prompts(*states)
                    prompts = Prompts(data, inputs["rows"], inputs["visits"], states, policy, reference)
                    if self.state.global_step % self.args.num_iterations == 0:
                        self.experiences[self._micro_step] = self.estimator.sample(prompts)
                loss = self.estimator.loss(prompts, self.experiences[self._micro_step])
            if self.supervised is None:
                return loss
            self.record(**(losses := self.supervised.losses(inputs["visits"], self._prepare_input)))
            return loss + self.args.sft_weight * sum(losses.values())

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
        renderer = self.reference_model and self.reference_model.renderer.hypothesizer
        networks = {"reference": self.reference, "value": self.value_network, "reference_renderer": renderer}
        return nn.ModuleDict({name: network for name, network in networks.items() if network is not None})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        # A resumed run starts with no remembered latents, and their rounding depends on the batch that made them.
        self.sample_texts = TextSampler(self.base_model)
        state: dict[str, Any] = {"experiences": self.experiences if self.args.num_iterations > 1 else {}}
        if self.args.should_save:
            state |= {"networks": self._side_networks().state_dict(), "threshold": self.rewards.threshold}
            state["signal"] = asdict(self.signal.state)
            state["trust"] = self.base_model.renderer.context().trust if self.raises_trust else None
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
            # A checkpoint of format 1 has neither.
            self.signal.state = SearchState(**shared.get("signal", {}))
            if shared.get("trust") is not None:
                self.base_model.renderer.context().trust.copy_(shared["trust"])
            self.rewards.threshold, self.experiences = shared["threshold"], own["experiences"]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:  # type: ignore[override]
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
        plan, spans = self._greedy_plan(batch, data if self.args.estimator == "spans" else None)
        rewards = self.earnings(plan, spans, data, rows)[1]
        figures = {"reward": self.rewards.weighted(list(rewards.values()))}
        if data.key is not None and planner.renderer is not None:
            answers, prompts = np.array([data.key.answers[row] for row in rows]), [data.prompts[row] for row in rows]
            generated = [steps[-1] for steps in planner.generate(prompts, **ONE_TEXT).steps]
            rendered = [steps[-1] for steps in spans or planner.render(prompts, plan.latents, plan.span_mask)]
            figures["rendered_accuracy"] = plan.latents.new_tensor(answers == generated)
            figures["reward_agreement"] = plan.latents.new_tensor(answers == rendered) == rewards[ANSWER_REWARD]
        self.record(**{name: self.accelerator.gather_for_metrics(row.float()) for name, row in figures.items()})
        if prediction_loss_only:
            return None, None, None
        latents = plan.latents.masked_fill(~plan.span_mask[..., None], IGNORED)
        return None, (latents, figures["reward"]), torch.tensor(rows, device=latents.device)


def _with_frozen_copies(model: VDLMForLatentDiffusion, planner: nn.Module) -> VDLMForLatentDiffusion:
    """The model as it is now, around `planner`. The encoder is shared."""
    shared = {id(model.encoder): model.encoder, id(model.planner): planner}
    return copy.deepcopy(model, shared).requires_grad_(False).eval()
