"""Every checkpoint layout and embedder recipe, and what a converted model can then do."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer, DPRContextEncoder, T5ForConditionalGeneration

from vdlm_hf import RendererTrainer, RendererTrainingArguments, VDLMForLatentDiffusion, vec2text
from vdlm_hf.models.vec2text.conversion import convert_vec2text

GTR = "sentence-transformers/gtr-t5-base"
TABLE = "encoder_decoder.shared.weight"
BERT_SHAPE = {"vocab_size": 33, "hidden_size": 768, "num_hidden_layers": 1, "intermediate_size": 8}


def rewrite(folder, change):
    weights = change({name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")


def without(prefix):
    return lambda weights: {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), check_device=False)


def test_a_saved_model_needs_nothing_else(pair, golden, targets, tmp_path):
    convert_vec2text(*pair.paths).save_pretrained(tmp_path / "saved")
    shutil.rmtree(pair.root)
    assert str(tmp_path) not in (tmp_path / "saved" / "config.json").read_text()
    model = AutoModel.from_pretrained(tmp_path / "saved")
    assert vec2text.invert_embeddings(targets, model, 5, 2) == golden.invert_embeddings[-1]["strings"]
    assert model.corrector.t5.lm_head.weight is model.corrector.t5.shared.weight


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_and_copies_of_the_token_table(pair, corrector, name, save):
    for folder in pair.paths:
        weights = load_file(folder / "model.safetensors")
        for copy in ("lm_head", "encoder.embed_tokens", "decoder.embed_tokens"):
            weights[f"encoder_decoder.{copy}.weight"] = weights[TABLE].clone()
        places = {key: f"{i % 2}-{name}" for i, key in enumerate(weights)}
        for shard in set(places.values()):
            save({key: tensor for key, tensor in weights.items() if places[key] == shard}, folder / shard)
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
        (folder / "model.safetensors").unlink()
    model = convert_vec2text(*pair.paths)
    assert_same_weights(model, corrector)
    assert model.config.tie_lm_head


def test_older_projections(pair, corrector, tmp_path):
    rewrite(pair.paths[0], lambda ws: {name.replace("transform.3", "transform.2"): w for name, w in ws.items()})
    rewrite(
        pair.paths[1],
        lambda ws: without("embedding_transform_")({k.replace("transform_1", "transform"): w for k, w in ws.items()}),
    )
    model = convert_vec2text(*pair.paths)
    assert_same_weights(model.hypothesizer, corrector.hypothesizer)
    for projection in (model.corrector.target, model.corrector.hypothesis, model.corrector.difference):
        assert_same_weights(projection, corrector.corrector.target)
    assert model.corrector.target.up_proj.weight.data_ptr() != model.corrector.difference.up_proj.weight.data_ptr()


def test_an_untied_head_is_kept_unscaled_through_saving(pair, golden, targets, tmp_path):
    rewrite(pair.paths[0], lambda ws: ws | {"encoder_decoder.lm_head.weight": ws[TABLE] * 2})
    convert_vec2text(*pair.paths).save_pretrained(tmp_path / "saved")
    model = AutoModel.from_pretrained(tmp_path / "saved")
    logits = model(targets, golden.tensors["labels"]).logits
    torch.testing.assert_close(logits / (2 * 32**0.5), golden.tensors["hypothesizer_logits"], atol=1e-4, rtol=0)
    assert vec2text.invert_embeddings(targets, model, 1, 2) == golden.invert_embeddings[-2]["strings"]


def test_a_corrector_that_ignores_the_hypothesis_embedding(pair, corrector, golden, targets):
    pair.configure("corrector", corrector_ignore_hypothesis_embedding=True)
    labels, ids = golden.tensors["labels"], golden.tensors["hypothesis_ids_0"][:, 1:]
    expected = corrector(*(tensor.to(corrector.device) for tensor in (targets, labels, targets, ids))).logits.cpu()
    logits = convert_vec2text(*pair.paths)(targets, labels, torch.randn_like(targets), ids).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_references_can_be_overridden_and_need_no_weights(pair, corrector, tmp_path):
    moved = {"backbone": (pair.root / "tiny-t5").rename(tmp_path / "t5")}
    moved["embedder"] = (pair.root / GTR).rename(tmp_path / "embedder")
    for folder in moved.values():
        (folder / "model.safetensors").unlink()
    assert_same_weights(convert_vec2text(*pair.paths, **moved), corrector)
    for name in moved:
        with pytest.raises(ValueError, match=f"with `{name}`"):
            convert_vec2text(*pair.paths, **moved | {name: tmp_path / "absent"})


def test_hub_ids_are_read_from_the_cache(pair, corrector, tmp_path, monkeypatch):
    pair.configure("hypothesizer", "corrector", model_name_or_path="someone/tiny-t5")
    for name in ("hypothesizer", "corrector", "tiny-t5", GTR):
        repository = tmp_path / "hub" / f"models--{(name if name == GTR else f'someone/{name}').replace('/', '--')}"
        shutil.move(pair.root / name, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_weights(convert_vec2text("someone/hypothesizer", "someone/corrector"), corrector)


def test_absent_embedder_weights_come_from_its_source(pair, corrector):
    rewrite(pair.paths[0], without("embedder."))
    assert_same_weights(convert_vec2text(*pair.paths), corrector)


def test_decoding_cleans_up_spaces_unless_told_not_to(pair, tmp_path):
    pair_config = pair.root / "tiny-t5" / "tokenizer_config.json"
    pair_config.write_text(pair_config.read_text().replace('spaces": true', 'spaces": false'))
    assert not convert_vec2text(*pair.paths).tokenizer.clean_up_tokenization_spaces
    pair_config.unlink()
    convert_vec2text(*pair.paths).save_pretrained(tmp_path / "saved")
    assert AutoModel.from_pretrained(tmp_path / "saved").tokenizer.clean_up_tokenization_spaces


def with_embedder(pair, name, folder, weights, **settings):
    """The golden pair, converted with another embedder whose config is in `folder`."""
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(pair.root / GTR / file, folder)
    rewrite(pair.paths[0], lambda ws: without("embedder.")(ws) | {f"embedder.{k}": w for k, w in weights.items()})
    pair.configure("hypothesizer", "corrector", embedder_model_name=name, **settings)
    return convert_vec2text(*pair.paths, embedder=folder)


@pytest.mark.parametrize(
    ("name", "model_type", "layer", "vector"),
    [
        ("bert", "bert", None, lambda output: output.pooler_output),
        ("dpr", "dpr", None, lambda output: output.pooler_output),
        ("my-model", "electra", None, lambda output: output.last_hidden_state.mean(1)),
        ("my-model", "electra", 0, lambda output: output.hidden_states[0].mean(1)),
    ],
)
def test_pooling_recipes(pair, golden, tmp_path, name, model_type, layer, vector):
    config = AutoConfig.for_model(model_type, num_attention_heads=4, **BERT_SHAPE)
    embedder = (DPRContextEncoder(config) if name == "dpr" else AutoModel.from_config(config)).eval()
    config.save_pretrained(tmp_path)
    model = with_embedder(pair, name, tmp_path, embedder.state_dict(), embeddings_from_layer_n=layer)
    model.save_pretrained(tmp_path / "saved")
    tokenizer, texts = AutoTokenizer.from_pretrained(pair.root / GTR), golden.texts[:2]
    expected = [
        vector(embedder(tokenizer(t, return_tensors="pt").input_ids, output_hidden_states=True)) for t in texts
    ]
    actual = AutoModel.from_pretrained(tmp_path / "saved").embed(texts)
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=0)


def test_a_sentence_transformers_pipeline_takes_the_checkpoints_weights(pair, golden, targets, tmp_path):
    shutil.copy(pair.root / GTR / "config.json", tmp_path)
    dense = {"in_features": 768, "out_features": 768, "bias": False, "activation_function": "torch.nn.Identity"}
    for folder, settings in {"Pooling": {"pooling_mode_mean_tokens": True}, "Dense": dense}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(settings))
    save_file({"linear.weight": torch.eye(768)}, tmp_path / "Dense" / "model.safetensors")
    paths = {"Transformer": "", "Pooling": "Pooling", "Dense": "Dense", "Normalize": "Normalize"}
    (tmp_path / "modules.json").write_text(json.dumps([{"type": kind, "path": path} for kind, path in paths.items()]))
    weights = {f"0.auto_model.{k}": w for k, w in load_file(pair.root / GTR / "model.safetensors").items()}
    matrix = torch.randn(768, 768)
    model = with_embedder(pair, "gtr_base_st", tmp_path, weights | {"2.linear.weight": matrix})
    torch.testing.assert_close(model.embed(golden.texts[:3]), torch.nn.functional.normalize(targets[:3] @ matrix.T))
    with pytest.raises(ValueError, match="have about 1"):
        model.invert(targets)


@pytest.mark.filterwarnings("ignore:The embedding in row")
def test_an_api_is_called_only_when_asked(pair, corrector, golden, targets, tmp_path, monkeypatch):
    pair.configure("hypothesizer", "corrector", embedder_model_api="text-embedding-ada-002")
    requests = []

    def create(input, model, encoding_format):
        requests.extend((model, text) for text in input)
        return SimpleNamespace(data=[SimpleNamespace(embedding=row) for row in corrector.embed(input).tolist()])

    client = SimpleNamespace(embeddings=SimpleNamespace(create=create))
    monkeypatch.setitem(sys.modules, "openai", SimpleNamespace(OpenAI=lambda: client))
    drop_in = vec2text.load_corrector(*pair.paths)
    drop_in.save_pretrained(tmp_path / "saved")
    model = AutoModel.from_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="API of text-embedding-ada-002"):
        model.invert(targets, check_scale=False)
    assert model.invert(targets, check_scale=False, embedder=corrector.embed).texts == corrector.invert(targets).texts
    assert not requests
    model.encoder.call_api = lambda texts: [[0.0, 1.0]] * len(texts)
    with pytest.raises(ValueError, match=r"shape \(1, 768\)"):
        model.embed("the dog")
    assert vec2text.invert_embeddings(targets, drop_in, 5) == golden.greedy_steps[5]
    assert sorted(requests) == sorted(
        {("text-embedding-ada-002", t) for step in golden.greedy_steps[:5] for t in step}
    )


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A checkpoint's pickle was run.",)


def test_pickled_objects_are_never_loaded(pair):
    torch.save(Trap(), pair.paths[1] / "training_args.bin")
    convert_vec2text(*pair.paths)
    (pair.paths[1] / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, pair.paths[1] / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        convert_vec2text(*pair.paths)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda pair: pair.configure("hypothesizer", architectures=["CorrectorEncoderModel"]), "hypothesizer first"),
        (lambda pair: pair.configure("corrector", use_lora=True), "use_lora"),
        (lambda pair: pair.configure("corrector", embedder_model_name="bert"), "different embedders"),
        (lambda pair: pair.configure("tiny-t5", d_ff=48), r"wi.weight is \(64, 32\), but should be \(48, 32\)"),
        (lambda pair: pair.configure(GTR, d_ff=48), "embedder's weight"),
        (lambda pair: rewrite(pair.paths[1], without("layernorm.bias")), "layer_norm.bias is absent"),
        (lambda pair: rewrite(pair.paths[1], without("encoder_decoder")), "lacks the weights"),
        (lambda pair: (pair.paths[1] / "model.safetensors").write_bytes(b"cut"), "Cannot read the weights"),
        (lambda pair: (pair.paths[1] / "model.safetensors").unlink(), "holds neither"),
        (lambda pair: (pair.paths[1] / "config.json").unlink(), "Cannot read the corrector"),
        (lambda pair: shutil.rmtree(pair.paths[1]), "Cannot read the corrector"),
    ],
)
def test_refusals(pair, damage, message):
    damage(pair)
    with pytest.raises(ValueError, match=message):
        convert_vec2text(*pair.paths)


def test_fine_tuning_with_noise_and_attaching_to_a_planner(pair, golden, targets, tmp_path):
    model, labels = convert_vec2text(*pair.paths), golden.tensors["labels"]
    noisy = targets + 0.1 * torch.randn_like(targets)
    before = model(noisy, labels).loss.item()
    options = {"max_steps": 16, "learning_rate": 5e-4, "noise_level": 0.5, "use_cpu": True, "disable_tqdm": True}
    args = RendererTrainingArguments(output_dir=str(tmp_path), per_device_train_batch_size=8, **options)
    RendererTrainer(model, args, Dataset.from_dict({"text": golden.texts[:8]})).train()
    assert model.eval()(noisy, labels).loss.item() < before

    planner = VDLMForLatentDiffusion.from_encoder(model.encoder, hidden_size=24, num_hidden_layers=1, num_slots=2)
    planner.attach_renderer(model)
    with torch.no_grad():
        planner.save_pretrained(tmp_path / "planner")
    output = AutoModel.from_pretrained(tmp_path / "planner").generate("the dog", anchor=False, num_corrections=1)
    expected = model.invert(output.latents[output.span_mask], num_steps=1, check_scale=False).texts
    assert output.steps == [expected] != [[]]


def test_a_backbone_with_an_untied_head_survives_saving(pair, corrector, golden, targets, tmp_path):
    pair.configure("tiny-t5", tie_word_embeddings=False)
    head = torch.randn(40, 32).half()
    rewrite(pair.root / "tiny-t5", lambda weights: weights | {"lm_head.weight": head})
    encoder = convert_vec2text(*pair.paths).encoder
    type(corrector).from_backbone(encoder, str(pair.root / "tiny-t5")).save_pretrained(tmp_path / "saved")
    model = AutoModel.from_pretrained(tmp_path / "saved")
    original = T5ForConditionalGeneration.from_pretrained(pair.root / "tiny-t5", dtype=torch.float32)
    labels = golden.tensors["labels"]
    expected = original(inputs_embeds=model.hypothesizer(targets)[0], labels=labels).logits
    torch.testing.assert_close(model(targets, labels).logits, expected, atol=1e-4, rtol=0)
    assert torch.equal(model.corrector.t5.lm_head.weight, head.float())
    assert not torch.equal(model.corrector.t5.shared.weight, head.float())
