"""`vdlm convert`."""

import argparse
from pathlib import Path

from ..hub.cards import write_card
from ..models.loading import refuse_nan
from ..models.ssm_mdlm import SSMMDLM
from ..models.ssm_mdlm.configuration import FEEDBACK_KINDS, parse_lambda
from ..models.vec2text.conversion import convert_vec2text

PAIR_OPTIONS = ("backbone", "embedder")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="vdlm convert", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an MDLM or S-SM checkpoint, or a vec2text hypothesizer and corrector: folders, .ckpt files or Hub ids",
    )
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--filename", help="the checkpoint, in a folder or repository that holds several")
    parser.add_argument("--revision", help="the repository's branch, tag or commit")
    parser.add_argument(
        "--use_ema", action=argparse.BooleanOptionalAction, help="averaged weights (default, if there are any) or raw"
    )
    parser.add_argument("--tokenizer", help="a folder or Hub id (default: GPT-2's, for a vocabulary of its size)")
    parser.add_argument("--feedback", choices=FEEDBACK_KINDS, help="default: the checkpoint's; none without a λ head")
    parser.add_argument("--feedback_lambda", default=None, help="a fixed λ in 0..1, or `learned`")
    parser.add_argument("--num_attention_heads", type=int, help="for a checkpoint that does not state it")
    parser.add_argument("--backbone", help="vec2text: the T5's config and tokenizer, if not where the pair says")
    parser.add_argument("--embedder", help="vec2text: the embedder's config and tokenizer, likewise")
    options = vars(parser.parse_args(argv))
    sources, folder, share = map(options.pop, ("sources", "output_dir", "feedback_lambda"))
    folder = folder.expanduser()

    if folder.is_file() or any(folder.glob("*")):
        raise ValueError(f"{folder} is not an empty folder. Choose another --output_dir, or delete this one.")
    options |= parse_lambda(share)
    if len(sources) > 2:
        raise ValueError("Give one MDLM or S-SM checkpoint, or a vec2text hypothesizer and its corrector.")
    is_pair = len(sources) == 2
    if foreign := [name for name in options if (name in PAIR_OPTIONS) != is_pair]:
        raise ValueError(
            f"--{foreign[0]} does not apply to {'a vec2text pair' if is_pair else 'a single checkpoint'}."
        )
    model = (convert_vec2text if is_pair else SSMMDLM.from_mdlm)(*sources, **options)
    refuse_nan(model, " or ".join(sources))
    model.save_pretrained(folder)
    write_card(model, folder, dataset_name="", metrics={}, settings={})
    feedback = "" if is_pair else f" Feedback: {model.config.feedback}."
    print(f"Saved {model.num_parameters():,} parameters to {folder}.{feedback}")
