import tiny
from huggingface_hub import create_repo

import vdlm_command


def test_a_public_repository_is_refused_before_training(hub, tmp_path, capsys):
    create_repo("me/model", private=False)
    flags = {"output_dir": tmp_path / "out", "push_to_hub": True, "hub_model_id": "me/model", "hub_private_repo": True}
    assert vdlm_command.main(["train", *tiny.as_flags(flags)]) == 1
    assert "public" in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "out").exists()
