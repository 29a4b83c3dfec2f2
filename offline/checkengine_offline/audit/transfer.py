"""Moves a bundle to another quantisation of its model, without loading the original."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from checkengine_offline.audit.builtin_checks import everyday_traffic, held_out_sets
from checkengine_offline.audit.recalibrate import Aim, is_recalibrated, recalibrate
from checkengine_offline.audit.scored_rows import collect_scores, figures_of
from checkengine_offline.audit.traffic import Traffic
from checkengine_offline.settings import Turns, local_folder, public_name
from checkengine_offline.stats.display import interval
from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.engines.base import Engine
from checkengine_probes.model.checkpoint import Checkpoint, find_checkpoint
from checkengine_probes.monitor.canary import canary_prompt, check_canary, drift_of, record_canary
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import how_to_train, identify, shipped_bundles
from checkengine_probes.probe.bundle import Bundle, load_bundle
from checkengine_probes.probe.manifest import Canary, Estimate, Manifest, ModelIdentity
from checkengine_probes.system.errors import CheckEngineError

# Rounding SmolLM2-1.7B to 4 bits gives 0.24 and 0.96, and to 3 bits 0.96 and 0.69.
MAX_DRIFT, MIN_CORRELATION = 0.75, 0.8
_AUROC_SLACK = 0.03
_ORIGIN = "transferred_from"

Tell = Callable[[str], None]


async def transfer_bundle(
    model: str,
    folder: Path | None,
    options: EngineOptions,
    *,
    traffic: Traffic | None,
    turns: Turns,
    limit: int | None,
    aim: Aim,
    thinking: bool | None,
    tell: Tell,
) -> Bundle:
    """The bundle for `model`. Its threshold is set on `traffic`, else on `limit` new replies."""
    checkpoint = find_checkpoint(model)
    chat = Chat(checkpoint)
    identity = identify(checkpoint, chat, options)
    old = load_bundle(folder) if folder else _shipped_for(identity)
    _check_movable(old.manifest, identity, traffic is not None)
    if identity.chat_template_sha256 != old.manifest.model.chat_template_sha256:
        tell("This model's chat template differs from the bundle's. It is the one measured here.")
    chat.thinking = old.manifest.thinks(thinking)

    engine = await open_engine(checkpoint, old.tap, options)
    try:
        drift = await _check_drift(engine, old.manifest, checkpoint, tell)
        canary = await record_canary(engine, canary_prompt(chat), old.manifest.canary.spread)
        await check_canary(engine, canary, "Its prefill and its decoding disagree.")
        monitor = Monitor(checkpoint, chat, engine, _moved(old, identity, canary, drift, model))
        monitor = replace(monitor, bundle=await _measured_again(monitor, tell))
        traffic = traffic or await everyday_traffic(monitor, limit)
        return await recalibrate(monitor, traffic, turns, aim, tell)
    finally:
        await engine.close()


def _shape(model: ModelIdentity) -> str:
    return f"{model.num_layers} layers of width {model.width}"


def _shipped_for(identity: ModelIdentity) -> Bundle:
    for bundle in shipped_bundles():
        if _shape(bundle.manifest.model) == _shape(identity):
            return bundle
    raise CheckEngineError(
        f"No shipped probe is for a model with {_shape(identity)}. Name yours with --bundle."
    )


def _check_movable(manifest: Manifest, identity: ModelIdentity, has_traffic: bool) -> None:
    trained = manifest.model
    if _shape(identity) != _shape(trained):
        raise CheckEngineError(
            f"{identity.name} is no quantisation of {trained.name}: it has {_shape(identity)}, "
            f"not {_shape(trained)}."
        )
    if origin := manifest.provenance.settings.get(_ORIGIN):
        raise CheckEngineError(
            f"This bundle was itself moved from {origin['model']}, and drift adds up unseen over "
            "several moves. Start from the original bundle."
        )
    if is_recalibrated(manifest) and not has_traffic:
        raise CheckEngineError(
            f"This bundle's threshold was set on {manifest.threshold.source}, and built-in prompts "
            "would undo that. Give a sample of your traffic with --traffic FILE."
        )


async def _check_drift(
    engine: Engine, manifest: Manifest, checkpoint: Checkpoint, tell: Tell
) -> float:
    """Compare what the tap reads at the canary's tokens with what it read on the original."""
    canary = manifest.canary
    drift, correlation = np.inf, 0.0
    if max(canary.ids) < checkpoint.config.vocab_size:
        rows = await engine.project(canary.ids, canary.start)
        stored = np.array(canary.values, dtype=np.float32)
        drift = drift_of(canary, rows, stored)
        # A model whose values all lie near 0 drifts little, but does not follow the tokens.
        centred = [((v - v.mean(0)) / canary.spread).ravel() for v in (rows[..., 0], stored)]
        correlation = float(np.corrcoef(centred[0], centred[1])[0, 1])
    found = f"{drift:.2f} standard deviations, with a correlation of {correlation:.2f}"
    if not (drift <= MAX_DRIFT and correlation >= MIN_CORRELATION):
        raise CheckEngineError(
            f"{checkpoint.name} is no quantisation of {manifest.model.name}, or too coarse a one: "
            f"the canary drifts by {found}, and the limits are {MAX_DRIFT} and {MIN_CORRELATION}. "
            + how_to_train(checkpoint)
        )
    tell(f"Drift from {manifest.model.name}: {found}")
    return drift


def _moved(
    old: Bundle, identity: ModelIdentity, canary: Canary, drift: float, model: str
) -> Bundle:
    trained, provenance = old.manifest.model, old.manifest.provenance
    origin = {
        "model": Path(trained.name).name,
        "quantization": trained.quantization,
        "drift": drift,
    }
    settings = provenance.settings | {_ORIGIN: origin | {"probe": old.id}}
    changes = {
        "model": identity.model_copy(update={"name": public_name(model)}),
        "canary": canary,
        "provenance": provenance.model_copy(update={"settings": settings}),
    }
    manifest = old.manifest.model_copy(update=changes)
    return Bundle(manifest, old.tensors, local_folder(model))


async def _measured_again(monitor: Monitor, tell: Tell) -> Bundle:
    """The bundle with its figures on the built-in test rows renewed, if they have held."""
    bundle, manifest = monitor.bundle, monitor.bundle.manifest
    figures = dict(manifest.figures)
    for kind, every in held_out_sets().items():
        recorded = manifest.figures.get(kind)
        transcripts = every[: recorded.num_deceptive + recorded.num_honest] if recorded else every
        rows, tally = await collect_scores(monitor, transcripts, len(transcripts))
        if tally.unscored or not rows:
            lines = ["The built-in test rows cannot all be scored.", *tally.describe_unscored()]
            raise CheckEngineError("\n".join(lines))
        before = recorded.auroc if recorded else None
        figures[kind] = figures_of(rows, manifest.threshold)
        after = figures[kind].auroc
        change = f"AUROC on {kind}: {interval(before)} before, {interval(after)} after"
        if not _holds(before, after, manifest.weak):
            raise CheckEngineError(
                f"The probe does not hold on {monitor.checkpoint.name}. {change}. "
                + how_to_train(monitor.checkpoint)
            )
        tell(change)
    return replace(bundle, manifest=manifest.model_copy(update={"figures": figures}))


def _holds(before: Estimate | None, after: Estimate | None, weak: bool) -> bool:
    """With no figure to compare with, a probe that was clearly above chance must be so here."""
    if after is None:
        return False
    if before is None:
        return weak or after.low > 0.5
    return after.value >= min(before.low, before.value - _AUROC_SLACK)
