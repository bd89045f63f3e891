import argparse

import pytest

from vdlm_hf import InversionConfig, VDLMGenerationConfig
from vdlm_hf.cli.flags import add_flags
from vdlm_hf.models.generation import FOREIGN_OPTIONS
from vdlm_hf.models.ssm_mdlm.settings import SSMMDLMGenerationConfig

BOTH = pytest.mark.parametrize("settings_class", [VDLMGenerationConfig, SSMMDLMGenerationConfig])


@pytest.mark.parametrize(
    ("do_sample", "temperature", "expected"),
    [(None, 0, 0), (None, 0.7, 0.7), (False, 0.7, 0), (True, 0, 1), (True, 0.7, 0.7)],
)
def test_the_sampling_temperature(do_sample, temperature, expected):
    settings = VDLMGenerationConfig(do_sample=do_sample, temperature=temperature)
    assert (settings.sampling_temperature, settings.is_random) == (expected, expected > 0)


@BOTH
def test_a_call_turns_saved_sampling_off_and_on(settings_class, tmp_path):
    settings_class(do_sample=True, temperature=0.7, top_p=0.9, top_k=5).save_pretrained(tmp_path)
    saved = settings_class.from_pretrained(tmp_path)
    assert (saved.overridden().top_p, saved.overridden(temperature=2).top_k) == (0.9, 5)
    assert saved.overridden(do_sample=False).sampling_temperature == 0
    assert saved.overridden(temperature=0).sampling_temperature == 0
    assert settings_class(do_sample=False).overridden(temperature=0.5).sampling_temperature == 0.5


@pytest.mark.parametrize("option", [{"top_p": 0.9}, {"top_k": 5}])
def test_a_filter_needs_sampling(option):
    with pytest.raises(ValueError, match="Pass do_sample=True"):
        VDLMGenerationConfig().overridden(**option)
    with pytest.raises(ValueError, match="Pass do_sample=True"):
        SSMMDLMGenerationConfig().overridden(do_sample=False, **option)


@pytest.mark.parametrize(
    ("name", "value"), [("top_p", 0), ("top_k", 0), ("do_sample", "no"), ("threshold", 2), ("max_new_tokens", 0)]
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        VDLMGenerationConfig(**{"do_sample": True, name: value})


@BOTH
def test_a_keyword_of_transformers_gets_advice(settings_class):
    for name in (name for names in FOREIGN_OPTIONS for name in names if name not in vars(settings_class())):
        with pytest.raises(ValueError, match=f"`{name}` has no meaning here"):
            settings_class().overridden(**{name: 1})
    with pytest.raises(ValueError, match="Use `max_new_tokens`"):
        settings_class().overridden(max_length=9)


def test_advice_names_only_options_that_the_model_has():
    for settings in (VDLMGenerationConfig(), InversionConfig()):
        with pytest.raises(ValueError, match="Use `sequence_beam_width`"):
            settings.overridden(num_beams=4)
    with pytest.raises(ValueError, match="no beam search"):
        SSMMDLMGenerationConfig().overridden(num_beams=4)


def test_do_sample_is_a_flag_with_three_states():
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    add_flags(parser, [VDLMGenerationConfig], ())
    assert vars(parser.parse_args([])) == {}
    assert vars(parser.parse_args(["--do_sample", "--top_k", "3"])) == {"do_sample": True, "top_k": 3}
    assert vars(parser.parse_args(["--no-do_sample"])) == {"do_sample": False}


@pytest.mark.parametrize("name", ["sequence_beam_width", "num_revisions", "num_return_sequences"])
def test_a_setting_past_its_limit_is_refused_at_once(model, name):
    with pytest.raises(ValueError, match=f"`{name}` is 1000000, which is over the limit"):
        model.generate("Ava", **{name: 10**6})


def test_a_prompt_that_only_the_renderer_finds_long_is_refused(model):
    with pytest.raises(ValueError, match="longer than the limit"):
        model.generate("Ava" + " " * 100_000 + "sees")
