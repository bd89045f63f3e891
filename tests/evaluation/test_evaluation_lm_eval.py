import itertools
import math

import lm_eval
import pytest
import torch
from datasets import Dataset
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.api.task import ConfigurableTask

import vdlm_hf.evaluation.lm_eval_models  # noqa: F401
from vdlm_hf.evaluation.likelihood import likelihood_bound, token_ids
from vdlm_hf.evaluation.run import evaluate


def harness_scores(lm, rows, **config):
    config |= {"task": "colours", "test_split": "test", "doc_to_text": "prompt", "num_fewshot": 0}
    task = ConfigurableTask(config=config | {"custom_dataset": lambda **_: {"test": Dataset.from_list(rows)}})
    return lm_eval.evaluate(lm, {"colours": task}, bootstrap_iters=0)["results"]["colours"]


def test_vdlm_generates_and_chooses_but_has_no_likelihood(trained_folder, choice_rows, write):
    lm = get_model("vdlm").create_from_arg_string(
        f"pretrained={trained_folder},num_corrections=0", {"batch_size": "8"}
    )
    rows = choice_rows[:6] + [row | {"answer": "The answer is pink."} for row in choice_rows[6:8]]
    expected = evaluate(lm.model, data=write("rows.jsonl", rows), num_corrections=0).score
    choosing = {"doc_to_choice": "choices", "doc_to_target": "{{choices.index(answer)}}"}
    scores = harness_scores(lm, rows, output_type="multiple_choice", **choosing)
    assert 0 < scores["acc,none"] == scores["acc_norm,none"] == expected < 1

    request = Instance("generate_until", {}, (rows[0]["prompt"], {"until": ["\n"]}), 0)
    assert lm.generate_until([request]) == [lm.model.generate(rows[0]["prompt"], num_corrections=0).steps[0][0]]
    with pytest.raises(ValueError, match="scores samples"):
        lm.generate_until([Instance("generate_until", {}, (rows[0]["prompt"], {"do_sample": True}), 0)])
    for kind in ("loglikelihood", "loglikelihood_rolling"):
        with pytest.raises(ValueError, match="no likelihood"):
            harness_scores(lm, rows, output_type=kind, doc_to_target="answer")


def test_the_bound_is_the_mean_likelihood_over_all_orders(masked_model):
    model, mask = masked_model, masked_model.config.mask_token_id
    context, target = token_ids(model, "ava has"), token_ids(model, "a red cup")
    totals = []
    for order in itertools.permutations(range(3)):
        row, total = [model.config.bos_token_id, *context, mask, mask, mask], 0.0
        for place in order:
            logits = model(torch.tensor([row])).logits[0, place - 3].detach()
            logits[mask] = -torch.inf
            total += logits.log_softmax(0)[target[place]].item()
            row[place - 3] = target[place]
        totals.append(total)
    assert likelihood_bound(model, context, target, 3000, seed=0) == pytest.approx(sum(totals) / 6, rel=0.01)


def test_ssm_likelihoods_of_a_known_distribution(fond_of_red):
    lm, other = get_model("ssm_mdlm")(fond_of_red, num_samples=4), 0.5 / (fond_of_red.config.vocab_size - 2)
    requests = [Instance("loglikelihood", {}, ("ava has", text), 0) for text in (" red red", " cup")]
    bounds, are_greedy = zip(*lm.loglikelihood(requests), strict=True)
    assert bounds == pytest.approx([math.log(0.25), math.log(other)], rel=1e-4) and are_greedy == (True, False)
    long = Instance("loglikelihood_rolling", {}, ("red " * 50,), 0)
    assert lm.loglikelihood_rolling([long]) == pytest.approx([50 * math.log(0.5)], rel=1e-4)
    with pytest.raises(ValueError, match="Check --model"):
        get_model("vdlm")(fond_of_red)
