"""The trace of a generation, as a page that replays it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .pages import write_page

MOST_PROMPTS = 50


def write_trace(path: str | Path, model: Any, prompts: Sequence[str], output: Any, total: int | None = None) -> None:
    """Write the first `MOST_PROMPTS` prompts' traces.

    Args:
        output: From `model.generate(prompts)`, with `output_trace=True` (planner) or `return_trace=True` (`SSMMDLM`).
        total: The number of prompts in the whole job, if `prompts` are its first.
    """
    if output.trace is None or output.texts is None:
        raise ValueError("The output needs texts and a trace. Generate with output_trace=True or return_trace=True.")
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if len(prompts) != len(output.texts):
        raise ValueError(f"Got {len(prompts)} prompts for {len(output.texts)} texts. Pass one prompt for each text.")
    is_planner = model.config.model_type == "vdlm"
    samples = [
        {"prompt": prompt, "text": output.texts[row]}
        | (_plan(output.steps[row], output.trace[row]) if is_planner else _tokens(model, output, row))
        for row, prompt in enumerate(prompts[:MOST_PROMPTS])
    ]
    write_page(path, "plan.html" if is_planner else "tokens.html", samples=samples, total=total or len(prompts))


def _plan(spans: list[str], commitments: list[Any]) -> dict[str, Any]:
    """Each slot's fillings, with the frame at which each appears and the one at which it is masked again."""
    frames = ["Start"]
    # By (revision, step) for a step, and by revision alone for the masking that opens it.
    frame_of: dict[Any, int] = {}
    for revision, step in sorted({(c.revision, c.step) for c in commitments}):
        if revision and revision not in frame_of:
            frame_of[revision] = len(frames)
            frames.append(f"Revision {revision}: the least certain slots are masked again")
        frame_of[revision, step] = len(frames)
        frames.append(f"Revision {revision}, step {step + 1}" if revision else f"Step {step + 1}")
    slots: list[list[dict[str, Any]]] = [[] for _ in spans]
    for commitment in commitments:
        fillings, frame = slots[commitment.slot], frame_of[commitment.revision, commitment.step]
        if fillings:
            fillings[-1]["until"] = frame_of[commitment.revision]
        fillings.append(commitment._asdict() | {"frame": frame, "until": len(frames), "when": frames[frame]})
    return {"frames": frames, "slots": list(zip(spans, slots, strict=True))}


def _tokens(model: Any, output: Any, row: int) -> dict[str, Any]:
    """Each token with the frame at which it is revealed. A step that reveals nothing in this row has no frame."""
    real = output.attention_mask[row].bool()
    reveals = (output.trace[:, row, real] == model.config.mask_token_id).sum(0).tolist()
    frame_of = {reveal: frame for frame, reveal in enumerate(sorted({0, *reveals}))}
    texts = model.tokenizer.batch_decode(output.sequences[row, real, None])
    masked = [sum(reveal > shown for reveal in reveals) for shown in frame_of]
    return {
        "frames": [f"{left} of {masked[0]} tokens masked" for left in masked],
        "tokens": [(text, frame_of[reveal]) for text, reveal in zip(texts, reveals, strict=True)],
    }
