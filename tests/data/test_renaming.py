import runpy
from pathlib import Path

renamed = runpy.run_path(str(Path(__file__).parents[2] / "utils" / "prepare_data.py"))["renamed"]
ROWS = [
    {"prompt": "name[The Mill], eatType[pub], near[Avalon]", "completion": "Near avalon is the Mill, a pub."},
    {"prompt": "name[Zizzi], near[Ranch]", "completion": "Zizzi is by the river."},
    {"prompt": "name[Aromi]", "completion": "Aromi is Aromi."},
]


def test_names_change_in_prompt_and_text_together():
    copies = list(renamed(ROWS * 30, seed=0))
    names = ("The Mill", "Zizzi", "Aromi")
    expected = {(f"name[{name}]", f"{name} is {name}.") for name in names} | {
        (f"name[{name}], eatType[pub], near[{near}]", f"Near {near} is {name}, a pub.")
        for name in names
        for near in ("Avalon", "Ranch")
    }
    assert len(copies) == 60 and {(row["prompt"], row["completion"]) for row in copies} == expected
