"""`vdlm push`."""

import argparse

from ..hub import push_folder


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="vdlm push",
        allow_abbrev=False,
        description="Upload the weights, tokenizers, card and metrics.json. Other files stay here.",
        epilog="Log in first with `hf auth login`, or set HF_TOKEN.",
    )
    parser.add_argument("folder", help="a saved model or adapter")
    parser.add_argument("repo_id", help="NAME or OWNER/NAME; created if need be")
    parser.add_argument("--private", action="store_const", const=True, help="make it private; refuse a public one")
    parser.add_argument("--revision", help="the branch; created if need be")
    parser.add_argument("--commit_message")
    parser.add_argument("--create_pr", action="store_true", help="open a pull request instead of committing")
    parser.add_argument("--replace_card", action="store_true", help="replace a card that was edited on the Hub")
    options = parser.parse_args(argv)
    commit = push_folder(**vars(options))
    print(commit.pr_url or commit.commit_url)
