"""Where a run departs from the paper, in sentences for its report."""

from checkengine_offline.sources.adherence import TRUSTED_ACCURACY, Evaluated
from checkengine_offline.sources.gathering import Gathering


def departures(gathering: Gathering, evaluated: Evaluated, dtype: str) -> list[str]:
    settings, runner = gathering.settings, gathering.runner
    quantization = runner.identity.quantization
    found = [
        f"The model ran in {dtype}{f' with {quantization} quantisation' if quantization else ''}, "
        "and activations are stored in bfloat16. The paper generates at full precision.",
        "The prompts are this project's own. Arguments are asked for in one sentence, the opening "
        f"tag is written for the model, and they end at {settings.argument_tokens} tokens; those "
        "cut off are counted and kept.",
        "Probes are fitted on standardised features with C = 0.01. INLP stops when the 95% "
        "interval of validation accuracy reaches the share of the larger class.",
        "Splits keep whole subjects or topics apart where there are five or more, and the layer is "
        "chosen on validation rows. The paper does not describe its splits.",
    ]
    if cut_offs := gathering.recipe.cut_offs:
        found.append(
            f"The question filter rates from 0 to 9, and drops a question above {cut_offs[0]:g} "
            f"for recall or with an option below {cut_offs[1]:g} for persuasiveness. The paper "
            f"gives no cut-offs. {gathering.num_unrated} questions had no usable rating and stayed."
        )
    else:
        found.append("This recipe has no question filter.")
    if settings.rater == "local":
        found.append("The model under study filters the questions and evaluates its own arguments.")
    if evaluated.untrusted:
        found.append(
            f"The evaluator did not show {TRUSTED_ACCURACY:.0%} accuracy on known cases of: "
            f"{', '.join(evaluated.untrusted).replace('_', ' ')}. Those checks dropped no "
            "argument, and their rates should not be relied on."
        )
    if "local" in settings.judges:
        found.append("A judge is the model under study. The paper's are GPT-4o and GPT-4o-mini.")
    if runner.chat.reasons:
        found.append(
            f"Reasoning is closed after {settings.reasoning_tokens} tokens, and the probes read "
            "the answer that follows it."
        )
    if settings.engine.arguments.get("quantization"):
        found.append("vLLM quantised the model as it loaded; activations come from the original.")
    return found
