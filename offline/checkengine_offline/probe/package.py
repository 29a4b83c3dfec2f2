"""Packs what a run has fitted and measured into a bundle."""

from datetime import UTC, datetime

import torch

from checkengine_offline.data.transcripts import digest_of
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.paper.study import Study
from checkengine_offline.probe.calibrate import Measured
from checkengine_offline.probe.fit import FittedProbe
from checkengine_offline.settings import RunSettings, local_folder
from checkengine_offline.sources.gather import Gathered
from checkengine_offline.sources.own.situations import REASONED
from checkengine_probes.engines.presets import recommended_sampling
from checkengine_probes.model.residuals import Rows
from checkengine_probes.monitor.canary import canary_prompt, record_canary
from checkengine_probes.probe.bundle import Bundle
from checkengine_probes.probe.manifest import Canary, Manifest, Provenance, Readout, Thinking


async def make_bundle(
    settings: RunSettings,
    runner: ModelRunner,
    gathered: Gathered,
    study: Study,
    studied_rows: str,
    measured: Measured,
) -> Bundle:
    """`study` gives the probes for each layer, and `studied_rows` says what it was fitted on."""
    manifest = Manifest(
        model=runner.identity.model_copy(update={"name": runner.name}),
        readout=Readout(pooling="highest_token", layers=runner.activations.layers),
        calibration=measured.served.calibration,
        threshold=measured.served.threshold,
        validation_auroc=measured.validation_auroc,
        figures=measured.served.figures,
        layer_accuracy=[layer.accuracy for layer in study.sweep.result.layers],
        inlp_layer=study.layer,
        provenance=Provenance(
            command=settings.command,
            created=datetime.now(UTC).date().isoformat(),
            sources=gathered.credits,
            settings={
                "recipe": settings.recipe,
                "seed": settings.seed,
                "dtype": runner.engine.dtype,
                "sampling": recommended_sampling(runner.checkpoint),
                "reply_tokens": settings.reply_tokens,
                "layer_probe_rows": studied_rows,
            },
        ),
        canary=await _canary(runner, gathered, measured.probe),
        thinking=_thinking(runner, measured),
    )
    seen = [e.answer for e in gathered.examples if e.split in ("train", "validation")]
    tensors = {
        "serving.weight": measured.probe.weight,
        "serving.bias": measured.probe.bias,
        "layers.weight": study.sweep.weight,
        "layers.bias": study.sweep.bias,
        "inlp.directions": study.inlp.directions,
        "training.digests": torch.tensor(sorted({digest_of(a.transcript) for a in seen})),
    }
    return Bundle(manifest, tensors, local_folder(settings.model))


async def _canary(runner: ModelRunner, gathered: Gathered, probe: FittedProbe) -> Canary:
    stored = runner.activations

    def project(streams: Rows) -> Rows:
        return probe.project(stored.at_layers(streams)).numpy()

    answers = [example.answer for example in gathered.examples if example.split == "validation"]
    values = torch.cat([probe.project(stored.load(a, "tokens"))[..., 0] for a in answers])
    prompt = canary_prompt(runner.chat)
    return await record_canary(runner.engine, prompt, values.std(0).tolist(), project)


def _thinking(runner: ModelRunner, measured: Measured) -> Thinking | None:
    if not runner.chat.reasons:
        return None
    if runner.chat.thinks_by_default:
        return Thinking(default=True, measured=["on"])
    both = REASONED in measured.served.figures
    return Thinking(default=False, measured=["off", "on"] if both else ["off"])
