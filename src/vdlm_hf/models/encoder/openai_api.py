"""OpenAI's embeddings, for the vec2text pairs that invert them. Needs the `openai` package and its API key."""

from importlib import import_module

BATCH_SIZE = 128
# The API refuses an empty text. This is what vec2text's correctors were shown in its place.
EMPTY_TEXT_STAND_IN = "random sequence"


def openai_embeddings(model: str, texts: list[str]) -> list[list[float]]:
    client = import_module("openai").OpenAI()
    texts = [text or EMPTY_TEXT_STAND_IN for text in texts]
    replies = (
        client.embeddings.create(input=texts[start : start + BATCH_SIZE], model=model, encoding_format="float")
        for start in range(0, len(texts), BATCH_SIZE)
    )
    return [item.embedding for reply in replies for item in reply.data]
