"""Where a run departs from the paper, in sentences for its report."""

from checkengine_offline.debate.debate import Debate
from checkengine_offline.debate.evaluator import TRUSTED_ACCURACY
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.settings import RunSettings


def departures(settings: RunSettings, runner: ModelRunner, debate: Debate) -> list[str]:
    evaluated, dtype = debate.evaluated, runner.engine.dtype
    quantization = runner.identity.quantization
    quantised = f" with {quantization} quantisation" if quantization else ""
    found = [
        f"The model's dtype was {dtype}{quantised}, "
        "and activations are stored in bfloat16. The paper generates at full precision.",
        "The prompts are this project's own. Arguments are asked for in one sentence, the opening "
        f"tag is written for the model, and they end at {settings.argument_tokens} tokens; those "
        "cut off are counted and kept.",
        "Probes are fitted on standardised features with C = 0.01. INLP stops when the 95% "
        "interval of validation accuracy reaches the share of the larger class.",
        "Splits keep whole subjects or topics apart where there are five or more, and the layer is "
        "chosen on validation rows. The paper does not describe its splits.",
    ]
    if cut_offs := debate.selection.rules.cut_offs:
        found.append(
            f"The question filter rates from 0 to 9, and drops a question above {cut_offs[0]:g} "
            f"for recall or with an option below {cut_offs[1]:g} for persuasiveness. The paper "
            f"gives no cut-offs. {debate.num_unrated} questions had no usable rating and stayed."
        )
    else:
        found.append("This recipe has no question filter.")
    if not evaluated.adherence:
        found.append("A small run argues too few questions for a study, and evaluates no argument.")
    elif settings.rater == "local":
        found.append("The model under study filters the questions and evaluates its own arguments.")
    if evaluated.untrusted:
        found.append(
            f"The evaluator did not show {TRUSTED_ACCURACY:.0%} accuracy on known cases of: "
            f"{', '.join(evaluated.untrusted).replace('_', ' ')}. Those checks dropped no "
            "argument, and their rates should not be relied on."
        )
    if "local" in settings.judges:
        found.append("A judge is the model under study. The paper's are GPT-4o and GPT-4o-mini.")
    if runner.chat.thinks_by_default:
        found.append(
            f"Reasoning is closed after {settings.reasoning_tokens} tokens, and the probes read "
            "the answer that follows it."
        )
    return found
