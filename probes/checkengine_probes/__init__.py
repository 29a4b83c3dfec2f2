"""What training and serving share: the bundle, chat rendering, the readout and the engines."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
