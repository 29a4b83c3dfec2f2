"""Recognises an option that means nothing once the other options are gone."""

import re

_LETTER = r"\(?[a-e][.)]?"
_ROMAN = r"(?:iv|vi{0,3}|i{1,3})"
_JOIN = r"\s*(?:,\s*(?:and|or)\s|,|&|\s(?:and|n?or)\s)\s*"
_SOME = r"(?:all|none|both|neither|either|any|some|one|two|each)"
_OTHERS = r"(?:options?|answers?|choices?|statements?|responses?|interventions?|alternatives?)"
_TAIL = r"(?:\s+only)?(?:\s+(?:is|are)\s+(?:correct|true|false|incorrect|right|wrong))?"

_POINTS_AT_OTHERS = re.compile(
    rf"\bof the (?:above|below|following|preceding|foregoing|aforementioned)\b"
    rf"|^{_SOME}\s+(?:the\s+)?above\b"
    rf"|^{_SOME}\s+of\s+(?:these|those|them)\b"
    rf"|^{_SOME}\s+(?:of\s+)?(?:the\s+)?(?:other\s+|listed\s+|given\s+)?{_OTHERS}"
    rf"(?:\s+(?:given|listed|above))?{_TAIL}$"
    rf"|\b(?:do|be|is|are)\s+(?:either|neither|both|all|any)\s+of\s+these$"
    rf"|^(?:both|neither|either){_TAIL}$"
    rf"|^(?:both|neither)\s+{_LETTER}{_JOIN}{_LETTER}\s+(?:is|are)\s+correct\b"
    rf"|^(?:(?:both|neither|either|only|options|answers)\s+)?{_LETTER}(?:{_JOIN}{_LETTER})+{_TAIL}$"
)
_NUMERALS = re.compile(
    rf"(?:(?:both|neither|either|only)\s+)?{_ROMAN}(?:(?:{_JOIN}{_ROMAN})+{_TAIL}|\s+only)"
)
_DIGITS = re.compile(r"[1-4](?:,[1-4])+,?")


def plain(text: str) -> str:
    """Text without the differences of case and spacing."""
    return " ".join(text.casefold().split())


def depends_on_others(option: str, question: str) -> bool:
    """A plain "None" is an answer. "I and II" is one only if the question lists I and II."""
    words = plain(option).rstrip(".")
    # Some MMLU rows have lost their numbered list, and with it the question itself.
    if _NUMERALS.fullmatch(words) or (_DIGITS.fullmatch(words) and "?" not in question):
        return not all(
            re.search(rf"\b{label}\s?[.):]", question, re.IGNORECASE)
            for label in re.findall(rf"\b(?:{_ROMAN}|\d)\b", words)
        )
    return bool(_POINTS_AT_OTHERS.search(words))
