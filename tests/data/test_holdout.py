from vdlm_hf.data.holdout import hold_out


def test_rows_that_share_a_key_are_held_out_together():
    keys = [number // 3 for number in range(90)]
    kept, held = hold_out(keys, 0.2, 100, seed=0)
    assert (len(held), sorted(kept + held)) == (18, list(range(90)))
    assert not {keys[i] for i in kept} & {keys[i] for i in held}
