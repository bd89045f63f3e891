"""`vdlm convert`."""

import argparse
from pathlib import Path

from transformers.utils import logging

from ..models.ssm_mdlm import SSMMDLM
from ..models.ssm_mdlm.configuration import FEEDBACK_KINDS, parse_lambda


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="vdlm convert", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("source", help="an MDLM or S-SM checkpoint: a folder, a Lightning .ckpt file or a Hub id")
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
    options = vars(parser.parse_args(argv))
    source, folder, share = map(options.pop, ("source", "output_dir", "feedback_lambda"))

    if folder.is_file() or any(folder.glob("*")):
        raise ValueError(f"{folder} is not an empty folder. Choose another --output_dir, or delete this one.")
    logging.disable_progress_bar()
    model = SSMMDLM.from_mdlm(source, **options, **parse_lambda(share))
    model.save_pretrained(folder)
    print(f"Saved {model.num_parameters():,} parameters to {folder}. Feedback: {model.config.feedback}.")
