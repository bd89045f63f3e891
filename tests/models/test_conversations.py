import pytest

from vdlm_hf.data.examples import read_prompts
from vdlm_hf.models.conversations import as_prompts

SYSTEM, USER, ASSISTANT = ({"role": role, "content": f"By {role}."} for role in ("system", "user", "assistant"))


@pytest.mark.parametrize("turns", [[USER], [SYSTEM, USER], [USER, ASSISTANT, USER]])
def test_a_conversation_becomes_the_prompt_of_training(turns):
    trained_on = read_prompts([{"messages": [*turns, ASSISTANT]}])
    assert as_prompts(turns) == (trained_on, True)
    assert as_prompts([turns, "Plain."]) == ([*trained_on, "Plain."], False)


def test_strings_stay_as_they_are():
    assert as_prompts("") == ([""], True)
    assert as_prompts(iter("ab")) == (["a", "b"], False)
    assert as_prompts([]) == ([], False)
    assert as_prompts([SYSTEM, USER])[0] == ["system: By system.\nuser: By user."]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([USER, ASSISTANT], "Remove that turn"),
        ([{"role": "user"}], "needs a `role` and a `content`"),
        ([{"content": "No role."}], "needs a `role` and a `content`"),
        (USER, "not dict"),
        ([[]], "not list"),
        ([[1, 2]], "not list"),
        (["a", None], "not NoneType"),
        (3, "not int"),
    ],
)
def test_anything_else_is_named(prompts, message):
    with pytest.raises(ValueError, match=message):
        as_prompts(prompts)
