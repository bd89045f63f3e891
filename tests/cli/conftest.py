import json

import pytest
import tiny

from vdlm_command import main


@pytest.fixture
def train(tmp_path, encoder_folder, rows_file):
    """Runs `vdlm train` on tiny settings, and returns its status. `None` leaves a setting out."""

    def train(folder="out", **settings):
        defaults = {
            "dataset_name": rows_file,
            "encoder": encoder_folder,
            "output_dir": tmp_path / folder,
            "max_steps": 6,
        }
        settings = tiny.PLANNER | tiny.RENDERER | tiny.QUIET | defaults | settings
        return main(["train", *tiny.as_flags({k: v for k, v in settings.items() if v is not None})])

    return train


@pytest.fixture
def write_rows(tmp_path):
    def write_rows(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write_rows
