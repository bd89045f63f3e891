"""The baseline for block sampling: one token a step, logits at every position, and no cache.

It runs the same network, feedback and order as `generate`, and drops a row as soon as its text has ended.
"""

import torch

from vdlm_hf.models.batching import length_mask, pad_ids
from vdlm_hf.models.ssm_mdlm.backbones import Layout
from vdlm_hf.models.ssm_mdlm.blocks import block_numbers
from vdlm_hf.models.ssm_mdlm.feedback import summarise
from vdlm_hf.models.ssm_mdlm.prompts import boundary_ids, decode_ids
from vdlm_hf.models.ssm_mdlm.sampling import choose_by_rank


@torch.no_grad()
def plain_texts(model, prompts):
    """One batch's greedy texts."""
    config, settings, end = model.config, model.generation_config, boundary_ids(model.tokenizer)[1]
    rows = model.prompt_ids(prompts, settings.chat)
    given, previous = [len(row) for row in rows], {}

    def is_running(index):
        new = [*rows[index][given[index] :], config.mask_token_id]
        settled = new[: new.index(config.mask_token_id)]
        return end not in settled and len(settled) < settings.max_new_tokens

    while running := [index for index in range(len(rows)) if is_running(index)]:
        for index in running:
            if config.mask_token_id not in rows[index]:
                rows[index] += [config.mask_token_id] * config.block_size
                previous.pop(index, None)
        ids, real = pad_ids([rows[index] for index in running], end, model.device)
        prompt_length = torch.tensor([given[index] for index in running], device=model.device)
        ids, log_probs = _step(model, ids, real, prompt_length, [previous.get(index) for index in running])
        for index, row, own in zip(running, ids.tolist(), log_probs, strict=True):
            rows[index], previous[index] = row[: len(rows[index])], own
    texts = [[*row[start:], end] for row, start in zip(rows, given, strict=True)]
    return [decode_ids(model.tokenizer, text[: text.index(end)]) for text in texts]


def _step(model, ids, real, prompt_length, previous):
    """Reveals one token in each row. Also returns each row's log-probabilities at the masks that are left."""
    config, positions = model.config, torch.arange(ids.shape[1], device=ids.device)[None]
    masked = (ids == config.mask_token_id) & real
    is_fed = config.feeds_back_at(masked.sum(-1) / config.block_size).tolist()
    prediction = None
    if fed := [row for row, own in enumerate(previous) if own is not None and is_fed[row]]:
        where = masked & torch.isin(torch.arange(len(ids)), torch.tensor(fed)).to(ids.device)[:, None]
        log_probs = torch.cat([previous[row] for row in fed])
        prediction = summarise(where.flatten().nonzero()[:, 0], log_probs, config.feedback_top_k)
    blocks = block_numbers(positions, prompt_length, config.block_size, config.prompt_in_blocks)
    layout = Layout(positions, visible=real[:, None] & (blocks[:, None] <= blocks[:, :, None]))
    logits = model.backbone.logits(model.encode(model.embed(ids, prediction).embeddings, layout))

    logits = logits[masked.roll(-1, 1) if config.right_shift_logits else masked].float()
    logits[:, config.mask_token_id] = -1e6
    log_probs = logits.log_softmax(-1)
    best, tokens = log_probs.max(-1)
    guesses, scores = (
        ids.masked_scatter(masked, tokens),
        torch.zeros_like(ids).float().masked_scatter(masked, best.exp()),
    )
    if config.right_shift_logits:
        starts = real.sum(-1) - config.block_size
        scores[length_mask(starts + 1, ids.shape[1])] = 2
    is_end = guesses == boundary_ids(model.tokenizer)[1]
    chosen = choose_by_rank(scores, masked, torch.ones_like(prompt_length), torch.zeros_like(masked), is_end)
    left = log_probs[~chosen[masked]].split((masked & ~chosen).sum(-1).tolist())
    return torch.where(chosen, guesses, ids), left
