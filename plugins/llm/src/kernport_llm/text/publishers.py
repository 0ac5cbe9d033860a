"""What some publishers keep in the code of their tokenizers, so that no file states it."""

from kernport_llm.families.baichuan import VOCABULARY_OF_BAICHUAN_2
from kernport_llm.text.kinds import Kind
from kernport_llm.text.vocabulary import Vocabulary

_GLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_GLM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]

_CHATGLM2_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}"
    "[Round {{ (loop.index + 1) // 2 }}]\n\n问\uff1a{{ message.content }}\n\n答\uff1a"
    "{% elif message.role == 'assistant' %}{{ message.content }}\n\n{% endif %}"
    "{% endfor %}"
)

_BAICHUAN_ROLES = 195, 196
_BAICHUAN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'user': user_token, 'assistant': assistant_token}.get(message.role, '') }}"
    "{{ message.content }}"
    "{% endfor %}{{ assistant_token }}"
)


def add_chatglm_tokens(vocabulary: Vocabulary, first: int) -> None:
    """ChatGLM 2 and 3 number their special tokens on from SentencePiece's last."""
    for id, token in enumerate(_GLM_TOKENS + _GLM_ROLES, first):
        vocabulary.put(id, token, Kind.CONTROL)


def complete_glm(vocabulary: Vocabulary, name: str) -> None:
    tokens = vocabulary.tokens
    if "[gMASK]" not in tokens:
        return
    # ChatGLM 2 and 3 call the second "sop", which would be found in "philosophy".
    mask = tokens.index("[gMASK]")
    for id in range(mask, min(mask + 4, len(tokens))):
        if tokens[id] in ("sop", "eop"):
            vocabulary.put(id, f"<{tokens[id]}>", Kind.CONTROL)
    vocabulary.template = vocabulary.template.replace("[gMASK]sop", "[gMASK]<sop>")
    if not vocabulary.template and "chatglm2" in name.lower():
        vocabulary.template = _CHATGLM2_TEMPLATE

    def ids(*names: str) -> list[int]:
        return [tokens.index(each) for each in names if each in tokens]

    vocabulary.start_ids = ids("[gMASK]", "<sop>")
    vocabulary.end_ids += ids("<|user|>", "<|observation|>")  # it ends a turn by starting the next


def complete_baichuan(vocabulary: Vocabulary, chat: bool) -> None:
    if len(vocabulary.tokens) >= VOCABULARY_OF_BAICHUAN_2:
        vocabulary.space_before = "never"
    if chat and not vocabulary.template and len(vocabulary.tokens) > max(_BAICHUAN_ROLES):
        user, assistant = (vocabulary.tokens[id] for id in _BAICHUAN_ROLES)
        for id in _BAICHUAN_ROLES:
            vocabulary.kinds[id] = Kind.CONTROL
        vocabulary.template = _BAICHUAN_TEMPLATE
        vocabulary.template_tokens = {"user_token": user, "assistant_token": assistant}


def complete_phi3(vocabulary: Vocabulary) -> None:
    """The tokens that frame a turn take the line break after them."""
    framing = {token for token in vocabulary.tokens if token.startswith("<|") and len(token) > 2}
    vocabulary.flags = {token: {"rstrip"} for token in (framing | {"</s>"}) - {"<|endoftext|>"}}
