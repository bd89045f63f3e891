import tiny_backbones
import torch
from transformers import AutoModel

from vdlm_hf import SSMMDLM

REPO, IDS = "me/model", torch.tensor([[2, 9, 14, 5]])


def test_a_model_on_a_pretrained_backbone_comes_back_whole(hub, tmp_path):
    model = SSMMDLM.from_backbone(tiny_backbones.backbone_folder(tmp_path / "llama", "llama"), block_size=2)
    model.push_to_hub(REPO)
    assert not any(str(tmp_path).encode() in content for content in hub.files(REPO).values())
    loaded = AutoModel.from_pretrained(REPO)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)
    assert loaded.tokenizer.chat_template == model.tokenizer.chat_template


def test_a_backbones_own_code_goes_with_it(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_MARKER", str(tmp_path / "ran"))
    model = SSMMDLM.from_backbone(tiny_backbones.own_code_folder(tmp_path / "toy"), trust_remote_code=True)
    model.push_to_hub(REPO)
    assert "trust_remote_code=True" in hub.files(REPO)["README.md"].decode()
    torch.testing.assert_close(AutoModel.from_pretrained(REPO, trust_remote_code=True)(IDS).logits, model(IDS).logits)
