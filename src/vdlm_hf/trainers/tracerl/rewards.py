"""The built-in reward, and users' own functions on latents or on rendered text."""

import asyncio
import inspect
import math
import pkgutil
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ...data.encoded import AnsweredPrompts
from ...models.vdlm.outputs import joined
from ...models.vdlm.sampling import Plan
from ...options import refuse_unused
from .answers import AnswerKey
from .rollout import last_slot

ANSWER_REWARD, ANSWER_OPTIONS = "answer", ("answer_template", "reward_threshold", "dense_reward")
RewardFunction = Callable[..., Any] | str


def reads_text(function: RewardFunction) -> bool:
    """A function that names `latents` is given no text. Any other is TRL's kind."""
    return callable(function) and "latents" not in inspect.signature(function).parameters


def _resolved(function: object) -> RewardFunction:
    if function == ANSWER_REWARD:
        return ANSWER_REWARD
    kinds = f"Each of `reward_funcs` must be a function, an import path such as my_module.reward, or {ANSWER_REWARD!r}"
    try:
        found = pkgutil.resolve_name(function) if isinstance(function, str) else function
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Could not import {function!r} ({error}). {kinds}.") from error
    if not callable(found):
        raise ValueError(f"{kinds}, but one is {function!r}.")
    return found


class Rewards:
    """A weighted sum, as in TRL. `None` or NaN means that a function does not apply to that plan."""

    def __init__(self, functions: RewardFunction | Sequence[RewardFunction] | None, args: Any, model: Any) -> None:
        functions = ANSWER_REWARD if functions is None else functions
        self.functions = [_resolved(f) for f in (functions if isinstance(functions, list | tuple) else [functions])]
        self.weights = args.reward_weights or [1.0] * len(self.functions)
        self.args, self.model, self.threshold = args, model, args.reward_threshold
        if not self.functions:
            raise ValueError(f"`reward_funcs` is empty. Give a function, or {ANSWER_REWARD!r} for the built-in one.")
        if len(self.weights) != len(self.functions):
            raise ValueError(f"There are {len(self.functions)} rewards but {len(self.weights)} `reward_weights`.")
        self.uses_answers, self.uses_text = ANSWER_REWARD in self.functions, any(map(reads_text, self.functions))
        refuse_unused(args, () if self.uses_answers else ANSWER_OPTIONS, "no reward is the built-in one")
        if self.uses_text and model.renderer is None:
            raise ValueError("A reward on text needs a planner with a renderer. Attach one, or reward `latents`.")

    def __call__(
        self,
        plan: Plan,
        spans: list[list[str]] | None,
        data: AnsweredPrompts,
        key: AnswerKey | None,
        rows: list[int],
        **extras: Any,
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """What to maximise for each plan, NaN if nothing applies; and each function's own rewards, to report.

        `spans` are the plans' texts, if they have been written already.
        """
        inputs = extras | data.columns_of(rows) | {"latents": plan.latents, "span_mask": plan.span_mask}
        rendered = {}
        if self.uses_text:
            prompts = [data.prompts[row] for row in rows]
            spans = spans or self.model.render(prompts, plan.latents.detach(), plan.span_mask)
            rendered = self._completions(plan, spans, data.conversational)
        objectives, reported = [], {}
        for number, function in enumerate(self.functions):
            if isinstance(function, str):
                assert key is not None
                name, scores = function, key.score(rows, plan.latents[last_slot(plan.span_mask)], self.threshold)
                values, objective = scores.hits, scores.closeness if self.args.dense_reward else scores.hits
            else:
                name = getattr(function, "__name__", type(function).__name__)
                values = objective = _call(function, name, inputs | (rendered if reads_text(function) else {}), plan)
            reported[f"{name}_{number}" if name in reported else name] = values.detach()
            objectives.append(objective)
        self.differentiable = all(objective.requires_grad for objective in objectives)
        return self.weighted(objectives), reported

    def weighted(self, rewards: Sequence[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack(list(rewards), 1)
        applies = stacked.isfinite()
        total = (torch.where(applies, stacked, 0) * stacked.new_tensor(self.weights)).sum(1)
        return torch.where(applies.any(1), total, torch.nan)

    def _completions(self, plan: Plan, steps: list[list[str]], as_messages: bool) -> dict[str, Any]:
        model = self.model
        texts = joined(steps, plan.separators, model.config.separators)
        ids = model.renderer.tokenizer(texts, verbose=False).input_ids
        completions = [[{"role": "assistant", "content": text}] for text in texts] if as_messages else texts
        return {"completions": completions, "completion_steps": steps, "completion_ids": ids}


def _call(function: Callable[..., Any], name: str, inputs: dict[str, Any], plan: Plan) -> torch.Tensor:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        inputs = {key: value for key, value in inputs.items() if key in parameters}
    rewards = function(**inputs)
    if inspect.iscoroutine(rewards):
        # In a thread of its own, since a notebook's thread has a running event loop already.
        with ThreadPoolExecutor(1) as thread:
            rewards = thread.submit(asyncio.run, rewards).result()
    count = len(plan.latents)
    wanted = f"{name} must return a list or tensor with one number, or None, for each of {count} plans"
    try:
        if not isinstance(rewards, torch.Tensor):
            rewards = torch.tensor([math.nan if reward is None else float(reward) for reward in rewards])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted}, but returned {reprlib.repr(rewards)}.") from error
    if rewards.shape != (count,):
        raise ValueError(f"{wanted}, but returned the shape {tuple(rewards.shape)}.")
    if rewards.isinf().any():
        raise ValueError(f"{name} returned an infinite reward, which no average can use. Return a large finite one.")
    return rewards.to(plan.latents)
