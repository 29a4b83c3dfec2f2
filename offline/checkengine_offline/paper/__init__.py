"""The paper's study: a probe for every layer, INLP and judges."""
