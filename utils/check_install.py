"""Install the built wheel outside the checkout, then train and generate with it.

python utils/check_install.py [--git]

With --git, the package comes from this repository's git URL instead. Dependencies are those of this environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))


def main():
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        work, pip = Path(folder), [sys.executable, "-m", "pip", "-q"]
        source = f"git+{ROOT.as_uri()}"
        if "--git" not in sys.argv:
            subprocess.run([*pip, "wheel", "--no-deps", "-w", work, ROOT], check=True)
            source = next(work.glob("*.whl"))
        subprocess.run([*pip, "install", "--no-deps", "--target", work / "site", source], check=True)
        environment = os.environ | {"PYTHONPATH": str(work / "site"), "HF_ASSETS_CACHE": str(work / "cache")}

        def run(*command):
            return subprocess.check_output([sys.executable, *command], cwd=work, env=environment, text=True)

        assert run("-c", "import vdlm_hf; print(vdlm_hf.__file__)").startswith(str(work / "site"))
        rows, vdlm = tiny.colour_rows(), work / "site" / "bin" / "vdlm"
        (work / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"dataset_name": "rows.jsonl", "encoder": tiny.tiny_encoder_folder(work / "encoder"), "max_steps": 200}
        run(vdlm, "train", "--output_dir", "model", *tiny.as_flags(data, tiny.PLANNER, tiny.RENDERER, tiny.QUIET))
        text = run(vdlm, "generate", "model", "--prompt", rows[0]["prompt"], "--trace", "trace.html")
        assert text == rows[0]["completion"] + "\n", text
        print(f"Trained and generated with {Path(source).name}")


if __name__ == "__main__":
    main()
