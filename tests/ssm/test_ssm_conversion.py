import json
import os
import shutil

import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import load_file

from vdlm_hf.models.ssm_mdlm import SSMMDLM

pytestmark = pytest.mark.filterwarnings("ignore:No tokenizer")


@pytest.fixture
def checkpoint(golden_folder, golden, tokenizer):
    """An S-SM Lightning checkpoint. Its EMA holds the golden weights, and its raw weights are half of them."""
    weights = load_file(golden_folder / "model.safetensors")
    with safe_open(golden_folder / "expected.safetensors", "pt") as file:
        ema_order = json.loads(file.metadata()["ema_order"])
    head_names = [f"tran_head.raw_{name}" for name in ("scale", "centre_neg", "steep", "temperature")]
    head = {"transparency_alg": "slerp_sm", "mixinputs_k": 3, "slerp_n_iter": 3, "fixed_lambda": None}
    config = OmegaConf.create(
        {
            "model": {"n_heads": 3, "n_blocks": 2, "length": 32, "dropout": "${eval:'1 / 0'}"},
            "algo": {"time_conditioning": False, "parameterization": "subs", "tran_head": head},
            "optim": {"sm_t_min": 0.1, "sm_t_max": 0.9, "betas": [0.9, 0.999]},
        }
    )
    OmegaConf.get_cache(config)["now"][("%Y",)] = "2026"
    return {
        "state_dict": {name: tensor / 2 for name, tensor in weights.items()}
        | dict(zip(head_names, golden["head_raw"].cpu(), strict=True))
        | {"R_ema": torch.tensor(-1.0)},
        "ema": {"decay": 0.9999, "num_updates": 5, "shadow_params": [weights[name] for name in ema_order]},
        "hyper_parameters": {"config": config, "tokenizer": tokenizer},
    }


@pytest.fixture
def convert(checkpoint, tmp_path):
    def run(**options):
        torch.save(checkpoint, tmp_path / "last.ckpt")
        return SSMMDLM.from_mdlm(tmp_path / "last.ckpt", **options)

    return run


def test_the_hub_layout_gets_no_feedback(golden_folder):
    model = SSMMDLM.from_mdlm(golden_folder)
    assert (model.config.feedback, model.lambda_head, model.training) == ("none", None, False)
    assert model.config.converted_from == {"source": str(golden_folder), "filename": "model.safetensors", "ema": False}


def test_lightning_gives_the_ema_weights_and_the_head(convert, golden):
    model = convert()
    logits = model(golden["input_ids"].cpu(), feedback_rows=torch.ones(3).bool()).logits
    torch.testing.assert_close(logits, golden["slerp_logits"].cpu(), atol=1e-4, rtol=0)
    config = model.config
    assert (config.feedback_min_time, config.max_position_embeddings, config.converted_from["ema"]) == (0.1, 32, True)


def test_raw_weights_on_request(convert):
    raw = convert(use_ema=False)
    assert (2 * raw.lm_head.weight).equal(convert().lm_head.weight) and not raw.config.converted_from["ema"]


def test_the_loss_buffers_scale_lambda(convert, checkpoint, golden):
    checkpoint["state_dict"] |= dict(zip(["initial_nll", "current_nll_ema"], golden["head_nll"].cpu(), strict=True))
    masked = golden["input_ids"] == 96
    shares = convert().lambda_head(golden["entropy"][masked].cpu())
    torch.testing.assert_close(shares, golden["lambda_scaled"][masked].cpu(), atol=2e-5, rtol=0)


def test_feedback_follows_the_checkpoint_unless_overridden(convert, checkpoint):
    head = checkpoint["hyper_parameters"]["config"].algo.tran_head
    head.transparency_alg, head.fixed_lambda = "mixinputs_with_topk", 0.3
    model = convert()
    assert (model.config.feedback, model.config.feedback_lambda, model.lambda_head) == ("lerp", 0.3, None)
    assert convert(feedback="slerp", feedback_lambda=None).lambda_head.raw_scale.item() == pytest.approx(0.4895482)
    head.transparency_alg = "mixinputs_with_temp"
    with pytest.raises(ValueError, match="Pass feedback"):
        convert()


def test_a_folder_of_several_checkpoints_needs_a_filename(checkpoint, tmp_path):
    (tmp_path / "slerp").mkdir()
    torch.save(checkpoint, tmp_path / "slerp" / "last.ckpt")
    assert SSMMDLM.from_mdlm(tmp_path).config.converted_from["filename"] == "slerp/last.ckpt"
    torch.save(checkpoint, tmp_path / "best.ckpt")
    with pytest.raises(ValueError, match=r"best\.ckpt, slerp/last\.ckpt"):
        SSMMDLM.from_mdlm(tmp_path)
    assert SSMMDLM.from_mdlm(tmp_path, filename="best.ckpt").config.converted_from["filename"] == "best.ckpt"


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_checkpoints_code_never_runs(convert, checkpoint, tmp_path):
    (tmp_path / "original").write_text("")
    checkpoint["callbacks"] = Calls(shutil.copyfile, str(tmp_path / "original"), str(tmp_path / "made"))
    assert convert().config.feedback == "slerp"
    checkpoint["callbacks"] = Calls(os.mkdir, str(tmp_path / "made"))
    with pytest.raises(ValueError, match="cannot be read safely"):
        convert()
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["state_dict"].pop("backbone.blocks.1.norm2.weight"), r"Missing tensors: backbone\.blocks\.1"),
        (lambda c: c["state_dict"].pop("tran_head.raw_steep"), "Missing tensors: tran_head.raw_steep"),
        (lambda c: c["state_dict"].update(extra=torch.ones(1)), "Surplus tensors: extra"),
        (lambda c: c["ema"]["shadow_params"].pop(), "EMA tensors do not match"),
        (lambda c: c["ema"]["shadow_params"].reverse(), "EMA tensors do not match"),
        (lambda c: c["state_dict"].update({"tran_head.raw_steep": torch.ones(2)}), "size mismatch"),
        (lambda c: c.pop("hyper_parameters"), "Pass num_attention_heads"),
        (lambda c: c.pop("state_dict"), "no state_dict"),
        (lambda c: c["hyper_parameters"]["config"].algo.update(parameterization="sedd"), "Only subs"),
    ],
)
def test_a_damaged_checkpoint_is_explained(convert, checkpoint, damage, message):
    damage(checkpoint)
    with pytest.raises(ValueError, match=message):
        convert()


@pytest.mark.parametrize("name", ["last.ckpt", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file_is_explained(checkpoint, golden_folder, tmp_path, name, kept):
    shutil.copytree(golden_folder, tmp_path, dirs_exist_ok=True)
    torch.save(checkpoint, tmp_path / "last.ckpt")
    os.truncate(tmp_path / name, int(kept * (tmp_path / name).stat().st_size))
    with pytest.raises(ValueError, match="truncated"):
        SSMMDLM.from_mdlm(tmp_path / name)


def test_bad_options_are_explained(golden_folder, tokenizer, tmp_path):
    tokenizer.add_tokens(["extra"])
    for source, options, message in [
        (golden_folder, {"tokenizer": tokenizer}, "tokenizer has 98 tokens"),
        (golden_folder, {"use_ema": True}, "no separate EMA"),
        (golden_folder, {"feedbak": "lerp"}, "Unknown option feedbak"),
        (golden_folder, {"filename": "other.ckpt"}, "other.ckpt"),
        (tmp_path, {}, "holds neither"),
        (tmp_path / "absent", {}, "does not exist"),
    ]:
        with pytest.raises(ValueError, match=message):
            SSMMDLM.from_mdlm(source, **options)


def test_a_setting_that_is_an_interpolation_must_be_given(checkpoint, tmp_path):
    checkpoint["hyper_parameters"]["config"].optim.sm_t_min = "${eval:'0.1'}"
    torch.save(checkpoint, tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="Pass feedback_min_time"):
        SSMMDLM.from_mdlm(tmp_path)
    assert SSMMDLM.from_mdlm(tmp_path, feedback_min_time=0.1).config.feedback_min_time == 0.1
