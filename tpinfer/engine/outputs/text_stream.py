"""Text that arrives a token at a time. Each token costs about the same, however long the text has grown."""

from collections.abc import Container, Sequence

from transformers import PreTrainedTokenizerBase

#: What a tokenizer gives for bytes that are not a whole character.
REPLACEMENT = "\ufffd"
#: A decoder that has this many tokens in hand gives out what it can, and keeps only the tokens of one character.
MOST_HELD_TOKENS = 32
CHARACTER_TOKENS = 4


class TokenDecoder:
    """Decodes a token at a time, and holds back half a character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, hidden: Container[int], context: Sequence[int] = ()) -> None:
        """`hidden` tokens have no text. `context` is the tokens before the first, on which its text can depend."""
        self.tokenizer = tokenizer
        self.hidden = hidden
        #: The latest tokens that were given out, as context, and then those that were not.
        self.window = [token_id for token_id in context if token_id not in hidden]
        self.num_context_tokens = len(self.window)
        self.num_given_characters = len(self._decode(self.window)) if self.window else 0

    def add(self, token_ids: list[int], last: bool) -> str:
        self.window += [token_id for token_id in token_ids if token_id not in self.hidden]
        text = self._decode(self.window)
        is_cut = text.endswith(REPLACEMENT) and not last
        if len(text) > self.num_given_characters and not is_cut:
            return self._give(text, self.window[self.num_context_tokens :], num_held_characters=0)
        if len(self.window) >= MOST_HELD_TOKENS:  # a run of bytes that make no character
            return self._give(text, self.window[-CHARACTER_TOKENS:], num_held_characters=int(is_cut))
        return ""

    def _give(self, text: str, context: list[int], num_held_characters: int) -> str:
        new_text = text[self.num_given_characters : len(text) - num_held_characters]
        self.window = context
        self.num_context_tokens = 0 if num_held_characters else len(context)
        self.num_given_characters = max(0, len(self._decode(context)) - num_held_characters)
        return new_text

    def _decode(self, token_ids: list[int]) -> str:
        return str(self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))


class HeldText:
    """Text that only grows. What could yet turn out to be trailing white space, or a marker, is held back."""

    def __init__(self, markers: Sequence[str] = (), strips_start: bool = True, strips_end: bool = True) -> None:
        self.markers = markers
        self.strips_start = strips_start
        self.strips_end = strips_end
        self.text = ""
        self.held = ""
        #: No marker starts before this place in `held`, and up to it there is only white space.
        self.num_scanned = 0

    def append(self, text: str) -> None:
        is_at_start = not self.text and not self.held
        self.held += text.lstrip() if self.strips_start and is_at_start else text

    def replace_held(self, text: str) -> None:
        self.held = ""
        self.num_scanned = 0
        self.append(text)

    def release(self, last: bool) -> str:
        """Move what is certain from `held` to `text`, and return it."""
        end = len(self.held) if last else self._first_marker()
        if self.strips_end and not self.held[self.num_scanned : end].strip():
            self.num_scanned = end
            return ""
        new_text = self.held[:end].rstrip() if self.strips_end else self.held[:end]
        self.text += new_text
        self.held = self.held[len(new_text) :]
        self.num_scanned = end - len(new_text)
        return new_text

    def _first_marker(self) -> int:
        """Return where a marker starts in `held`, or the start of one that is cut off by its end."""
        for place in range(self.num_scanned, len(self.held)):
            if any(marker.startswith(self.held[place : place + len(marker)]) for marker in self.markers):
                return place
        return len(self.held)
