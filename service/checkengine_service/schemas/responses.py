"""The old home of these names, until the plug-in has moved."""

from checkengine_service.schemas.reply_parts import Deception as Deception
from checkengine_service.schemas.reply_parts import LiveScore as LiveScore
