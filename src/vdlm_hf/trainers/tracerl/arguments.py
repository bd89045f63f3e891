"""The options of latent TraceRL."""

from dataclasses import dataclass

from ...options import given, option, refuse_unused
from ..latent_arguments import LatentArguments
from ..options import MaskingOptions
from ..sizing import REFERENCE_BATCH_SIZE

ESTIMATORS = ("auto", "pathwise", "ppo", "spans")
REWARD_SCALES = ("group", "batch", "none")
SPANS_BATCH_SIZE = 16
# Where exploration that adapts starts, and how wide it may get.
LEAST_SIGMA, MOST_SIGMA = 0.2, 3.0
LEAST_TEMPERATURE, MOST_TEMPERATURE = 1.0, 4.0
GAUSSIAN_OPTIONS = ("sigma", "final_sigma", "antithetic", "explore", "exploration_directions", "use_value_network")
CLIPPING_OPTIONS = ("num_iterations", "shrink", "epsilon", "scale_rewards")
VALUE_OPTIONS = ("gamma", "lam", "cliprange_value")


@dataclass
class LatentTraceRLTrainingArguments(MaskingOptions, LatentArguments):
    """Options left unset take the value that suits the estimator."""

    estimator: str = option(
        "auto", "pathwise, ppo, spans, or auto: spans for a reward on text, pathwise if every reward has a gradient."
    )
    answer_template: str | None = option(None, "The final span's wording, as in 'The answer is {}.'")
    reward_weights: list[float] | None = option(None, "One weight for each reward function.")
    reward_threshold: float | None = option(None, "The cosine that an exact match needs. Default: calibrated.")
    dense_reward: bool = option(True, "Learn from the built-in reward's smooth form, not from its 0 or 1.")

    per_device_train_batch_size: int | None = option(  # type: ignore[assignment]
        None, "Prompts in a batch. Default: 64, or 16 with the estimator spans."
    )
    num_generations: int | None = option(None, "Plans sampled for each prompt. Default: 1 pathwise, and else 8.")
    temperature: float | None = option(
        None, "With the estimator spans: the sampling temperature. Default: adapted, from 1 to 4."
    )
    sigma: float | None = option(
        None, "The noise at the first step, relative to the latents' size. Default: 0.2, which PPO adapts up to 3."
    )
    final_sigma: float | None = option(None, "The noise at the last step; linear in between. Default: sigma.")
    antithetic: bool = option(True, "Sample plans in pairs with opposite noise.")
    explore: str | None = option(None, "Slots that get noise: all or last. Default: last for PPO on answers alone.")
    exploration_directions: int | None = option(
        None, "Add noise along this many directions between answers; 0 for all."
    )

    scale_rewards: str = option("group", "Divide advantages by the deviation of: group, batch or none.")
    num_iterations: int = option(1, "Updates on each batch of rollouts.")
    epsilon: float = option(0.2, "The clipping range of the ratio to the policy that sampled the rollouts.")
    beta: float = option(0.0, "The weight of the KL to the starting policy.")
    shrink: int = option(1, "Consecutive steps of a trace that are merged into one.")
    use_value_network: bool = option(False, "Estimate advantages by GAE instead of sharing the terminal one.")
    gamma: float = option(1.0, "GAE's discount.")
    lam: float = option(1.0, "GAE's λ.")
    cliprange_value: float = option(0.2, "How far a value may move from its old estimate.")

    sft_weight: float = option(1.0, "The weight of the supervised loss, given a supervised data set.")
    hold_weight: float | None = option(
        None, "The pull toward the starting policy's latents. Default: 0.3, or 0 with a supervised data set."
    )

    weight_decay: float = option(0.0, "Weight decay on hidden matrices.")

    def __post_init__(self) -> None:
        if self.estimator not in ESTIMATORS or self.explore not in (None, "all", "last"):
            raise ValueError(f"`estimator` must be one of {', '.join(ESTIMATORS)}, and `explore` all or last.")
        if self.scale_rewards not in REWARD_SCALES:
            raise ValueError(f"`scale_rewards` must be one of {', '.join(REWARD_SCALES)}, not {self.scale_rewards!r}.")
        self.require_at_least(1, "num_generations", "num_iterations", "shrink", "masks_per_example")
        self.require_at_least(0, "sigma", "final_sigma", "exploration_directions", "beta", "sft_weight", "hold_weight")
        self.require_at_least(0.01, "temperature")
        self.require_share("gamma", "lam", "epsilon")
        if self.shards_weights:
            raise ValueError("Latent TraceRL does not shard weights. Launch it with plain data parallelism.")
        if self.load_best_model_at_end and self.metric_for_best_model is None:  # type: ignore[has-type]
            self.metric_for_best_model = "reward"
        if self.bf16 is None and self.num_iterations > 1:
            # Rounding the means to bf16 would move the ratios by about as much as an update does.
            self.bf16 = False
        self.has_default_batch_size = self.per_device_train_batch_size is None
        if self.has_default_batch_size:
            self.per_device_train_batch_size = REFERENCE_BATCH_SIZE
        super().__post_init__()

    def changed(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) != getattr(type(self), name)]

    def choose_spans(self, rewards_read_text: bool, renders_in_context: bool) -> None:
        """Settle whether the estimator is `spans`, which must be known before a run is sized."""
        if self.estimator == "auto" and not self.changed(*GAUSSIAN_OPTIONS):
            is_wanted = self.temperature is not None or (rewards_read_text and renders_in_context)
            self.estimator = "spans" if is_wanted else "auto"
        if self.estimator == "spans" and not renders_in_context:
            raise ValueError("The estimator spans samples from a renderer that reads its context. Use estimator ppo.")
        if self.estimator == "spans" and self.has_default_batch_size:
            self.per_device_train_batch_size = SPANS_BATCH_SIZE

    def settle(self, differentiable: bool, answers_alone: bool, has_supervised_data: bool) -> None:
        """Fill in the options that depend on the rewards and the data, and refuse those that would do nothing."""
        ppo_options = (*CLIPPING_OPTIONS, "use_value_network")
        if self.estimator == "auto":
            self.estimator = "pathwise" if differentiable and not self.changed(*ppo_options) else "ppo"
        pathwise, ppo = self.estimator == "pathwise", self.estimator == "ppo"
        if pathwise and not differentiable:
            raise ValueError(
                "The pathwise estimator needs rewards with gradients, and one has none. Use estimator spans or ppo."
            )
        foreign = {"pathwise": (*ppo_options, "temperature"), "ppo": ("temperature",), "spans": GAUSSIAN_OPTIONS}
        refuse_unused(self, foreign[self.estimator], f"the estimator is {self.estimator}")
        refuse_unused(self, () if self.use_value_network else VALUE_OPTIONS, "`use_value_network` is off")
        refuse_unused(self, () if has_supervised_data else ["sft_weight"], "there is no `sft_dataset`")
        self.widest_exploration = 1.0
        if ppo and not given(self, "sigma", "final_sigma"):
            self.widest_exploration = MOST_SIGMA / LEAST_SIGMA
        elif self.estimator == "spans" and self.temperature is None:
            self.temperature, self.widest_exploration = LEAST_TEMPERATURE, MOST_TEMPERATURE / LEAST_TEMPERATURE
        self.sigma = LEAST_SIGMA if self.sigma is None else self.sigma
        defaults = {
            "num_generations": 1 if pathwise else 8,
            "final_sigma": self.sigma,
            "explore": "last" if ppo and answers_alone else "all",
            "exploration_directions": 16 if ppo and answers_alone else 0,
            "hold_weight": 0.0 if has_supervised_data else 0.3,
        }
        for name, value in (defaults | given(self, *defaults)).items():
            setattr(self, name, value)
        if self.num_generations == 1 and self.scale_rewards == "group":
            self.scale_rewards = "batch"
        if (ppo or (pathwise and self.beta)) and not (self.sigma and self.final_sigma):
            raise ValueError("PPO needs noise to learn from, as does `beta`. Set `sigma` and `final_sigma` above 0.")
