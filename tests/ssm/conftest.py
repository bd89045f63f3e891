import functools
import sys
from pathlib import Path

import pytest
import tiny
import tiny_backbones
import torch
from datasets import Dataset
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vdlm_hf.models.hardware import default_device
from vdlm_hf.models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.prompts import token_settings
from vdlm_hf.trainers.ssm import SSMMDLMTrainer, SSMMDLMTrainingArguments

COUNTING = Dataset.from_dict({"text": [" ".join(f"w{(start + i) % 5 + 1}" for i in range(9)) for start in range(40)]})
ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))


@pytest.fixture(scope="session")
def device():
    return default_device()


@pytest.fixture(scope="session")
def golden_folder():
    return ROOT / "tests" / "golden" / "mdlm"


@pytest.fixture(scope="session")
def golden(golden_folder, device):
    return {name: tensor.to(device) for name, tensor in load_file(golden_folder / "expected.safetensors").items()}


@pytest.fixture
def tokenizer():
    """The words w0 to w94 and an end token. With a mask, that is the golden model's vocabulary."""
    vocabulary = {f"w{index}": index for index in range(95)} | {"<end>": 95}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@pytest.fixture
def golden_model(golden_folder, golden, tokenizer, device):
    """Builds the golden model, with the golden λ head where it has one."""

    def build(feedback="slerp", **overrides):
        model = SSMMDLM.from_mdlm(golden_folder, tokenizer=tokenizer, feedback=feedback, **overrides).to(device)
        if model.lambda_head is not None:
            for parameter, value in zip(model.lambda_head.parameters(), golden["head_raw"], strict=False):
                parameter.data.copy_(value)
        return model

    return build


@pytest.fixture
def fresh_model(tokenizer):
    def build(**overrides):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "conditioning_size": 8}
        settings = sizes | {"max_position_embeddings": 12} | token_settings(tokenizer) | overrides
        return SSMMDLM(SSMMDLMConfig(**settings), tokenizer)

    return build


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny pretrained model, by its architecture."""
    return functools.cache(lambda name: tiny_backbones.backbone_folder(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def any_model(backbone):
    """Builds a random model on the DiT or on a pretrained architecture."""

    def build(name, **settings):
        if name == "dit":
            return tiny.tiny_ssm(num_hidden_layers=2, max_position_embeddings=48, **settings).eval()
        return SSMMDLM.from_backbone(backbone(name), **settings)

    return build


@pytest.fixture
def trainer_for(tmp_path):
    def build(model, rows=COUNTING, peft_config=None, trainer_options=None, **overrides):
        defaults = {"max_steps": 4, "learning_rate": 1e-2, "warmup_steps": 0, "bf16": False, "save_strategy": "no"}
        args = SSMMDLMTrainingArguments(**({"output_dir": tmp_path, "disable_tqdm": True} | defaults | overrides))
        return SSMMDLMTrainer(model, args, rows, rows, peft_config=peft_config, **trainer_options or {})

    return build
