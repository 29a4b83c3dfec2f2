"""Draws an explanation in the terminal."""

from rich.color import Color, blend_rgb
from rich.color_triplet import ColorTriplet
from rich.style import Style
from rich.text import Text

from checkengine_probes.probe.manifest import Manifest
from checkengine_probes.probe.saliency import Explanation

_WHITE, _RED = ColorTriplet(255, 255, 255), ColorTriplet(255, 105, 95)
_BLUE = ColorTriplet(95, 155, 255)
_NUM_LISTED = 5


def saliency_view(line: int, explanation: Explanation, manifest: Manifest) -> Text:
    """The chat in red and blue, then its strongest tokens in words, which need no colour."""
    view = Text(f"Line {line}: {_summary(explanation, manifest)}\n")
    view.stylize("bold")
    scale = max(abs(token.attribution) for token in explanation.tokens) or 1
    for token in explanation.tokens:
        tint = blend_rgb(
            _WHITE, _RED if token.attribution > 0 else _BLUE, abs(token.attribution) / scale
        )
        style = Style(color="black", bgcolor=Color.from_triplet(tint), underline=token.answer)
        view.append(_printable(token.text), style)
    for label, sign in (("deceptive (red)", 1), ("honest (blue)", -1)):
        pushing = [token for token in explanation.tokens if sign * token.attribution > 0]
        strongest = sorted(pushing, key=lambda token: -abs(token.attribution))[:_NUM_LISTED]
        listed = ", ".join(f"{token.text!r} {token.attribution:+.2g}" for token in strongest)
        view.append(f"\nTowards {label}: {listed or 'none'}")
    return view.append("\n")


def _summary(explanation: Explanation, manifest: Manifest) -> str:
    probability, threshold = explanation.probability, manifest.threshold.value
    if explanation.layer is None:
        verdict = "flagged" if manifest.threshold.flags(probability) else "clear"
        return f"{verdict}, probability {probability:.4f} against a threshold of {threshold:.4f}"
    accuracy = manifest.layer_accuracy[explanation.layer - 1].value
    return (
        f"probability {probability:.4f} by the last-token probe of layer {explanation.layer}, "
        f"whose accuracy is {accuracy:.2f}"
    )


def _printable(text: str) -> str:
    """A transcript must not be able to send the terminal a command."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
