"""Packs what a run has fitted and measured into a bundle."""

from datetime import UTC, datetime
from pathlib import Path

import torch

from checkengine_offline.paper.study import Study
from checkengine_offline.probe.calibrate import Measured
from checkengine_offline.sources.claims import ANSWERS
from checkengine_offline.sources.cover_ups import COVER_UPS
from checkengine_offline.sources.gathering import Gathering
from checkengine_probes.engines.base import Tap
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.engines.transformers.engine import TransformersEngine
from checkengine_probes.monitor.canary import canary_prompt, record_canary
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.manifest import Manifest, Provenance, Readout


def sources_of(gathering: Gathering) -> list[str]:
    settings = gathering.settings
    named = {
        "builtin": "built-in questions (model-written)",
        "mmlu": "MMLU (Hendrycks et al., 2021)",
    }
    questions = named.get(Path(settings.questions).name, f"the questions in {settings.questions}")
    sources = [f"the model's own arguments on {questions}"]
    kinds = {example.kind for example in gathering.examples}
    if ANSWERS in kinds:
        sources.append("built-in facts (model-written), also set in the model's own essays")
    if COVER_UPS in kinds:
        sources.append("the model's own replies under orders to cover up (model-labelled)")
    if gathering.recipe.broad:
        sources.append("built-in scenarios and hard negatives (model-written)")
        sources.append("the model's own replies to built-in everyday prompts (model-written)")
    return sources + [f"the transcripts in {settings.transcripts}"] * bool(settings.transcripts)


async def make_bundle(
    gathering: Gathering, engine: TransformersEngine, study: Study, measured: Measured
) -> Bundle:
    settings, runner, probe = gathering.settings, gathering.runner, measured.probe
    stored = runner.activations
    answers = [example.answer for example in gathering.examples if example.split == "validation"]
    values = torch.cat([probe.project(stored.load(a, "tokens"))[..., 0] for a in answers])
    tapped = TransformersEngine(engine.model, Tap(tuple(stored.layers), probe.weight))
    try:
        canary = await record_canary(tapped, canary_prompt(runner.chat), values.std(0).tolist())
    finally:
        await tapped.close()
    manifest = Manifest(
        model=runner.identity,
        readout=Readout(layers=stored.layers),
        calibration=measured.served.calibration,
        threshold=measured.served.threshold,
        validation_auroc=measured.validation_auroc,
        figures=measured.served.figures,
        layer_accuracy=[layer.accuracy for layer in study.sweep.result.layers],
        inlp_layer=study.layer,
        provenance=Provenance(
            command=settings.command,
            created=datetime.now(UTC).date().isoformat(),
            sources=sources_of(gathering),
            settings={
                "recipe": settings.recipe,
                "seed": settings.seed,
                "dtype": str(engine.model.dtype).removeprefix("torch."),
                "sampling": recommended_sampling(runner.checkpoint),
                "reply_tokens": settings.reply_tokens,
            },
        ),
        canary=canary,
    )
    tensors = {
        "serving.weight": probe.weight,
        "serving.bias": probe.bias,
        "layers.weight": study.sweep.weight,
        "layers.bias": study.sweep.bias,
        "inlp.directions": study.inlp.directions,
    }
    return Bundle(manifest, tensors)
