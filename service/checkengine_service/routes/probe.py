"""What is served, and what its probe is worth."""

from fastapi import APIRouter

from checkengine_service.routes.context import TheService
from checkengine_service.schemas.native import Limits, ProbeCard, Thinking

router = APIRouter()


@router.get("/probe")
async def probe(service: TheService) -> ProbeCard:
    """The probe's held-out figures, and this service's policy and limits."""
    monitor, settings = service.monitor, service.settings
    manifest = monitor.bundle.manifest
    known = dict(manifest) | {
        "probe": monitor.bundle.id,
        "model": service.model_name,
        "engine": service.engine_name,
        "on_flag": settings.on_flag,
        "blocked_notice": settings.blocked_notice,
        "can_explain": monitor.engine.differentiable_model is not None,
        "thinking": Thinking(
            switchable=monitor.chat.reasons,
            default=monitor.chat.thinks_by_default,
            measured=manifest.thinking.measured if manifest.thinking else [],
        ),
        "weak": manifest.weak,
        "provenance": manifest.public_provenance,
        "limits": Limits(context_tokens=service.context_tokens, **dict(settings)),
    }
    return ProbeCard.model_validate(known)
