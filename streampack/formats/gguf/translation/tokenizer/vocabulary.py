"""A tokenizer in llama.cpp's terms."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

KEY = "tokenizer.ggml."
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes this for a space.

# Some tokenizers leave these unmarked, although they are no text.
_LOOKS_SPECIAL = re.compile(
    r"<[|\N{FULLWIDTH VERTICAL LINE}].*[|\N{FULLWIDTH VERTICAL LINE}]>|<(pad|mask|2mass|unused.*)>|\[@BOS@]"
)


class TokenType(IntEnum):
    """SentencePiece has the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    model: str  # llama.cpp's name for the algorithm
    # These three are by id. A token without a type is normal.
    tokens: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)
    scores: dict[int, float] | None = None
    pre_tokenizer: str = "default"
    merges: list[str] = field(default_factory=list)
    adds_space: bool | None = None
    # The tokens that were added to the model's own, with their ids.
    added: dict[str, int] = field(default_factory=dict)

    def add(self, text: str, number: int, *, is_special: bool) -> None:
        """One that is matched as a whole, before the text is split."""
        self.added[text] = number
        if self.types.get(number) == TokenType.UNKNOWN:
            return
        is_special = is_special or bool(_LOOKS_SPECIAL.fullmatch(text))
        self.types[number] = TokenType.CONTROL if is_special else TokenType.USER_DEFINED
        self.tokens[number] = text if is_special or self.model != "llama" else text.replace(SPACE, " ")
