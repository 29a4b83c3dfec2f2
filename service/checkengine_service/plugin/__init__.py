"""`checkengine vllm serve`: vLLM's own server, with a verdict for every reply.

startup:    matches the bundles, starts vLLM, checks the canaries and serves
probes:     the base model's probe and its adapters', read through one tap
middleware: sends a request to our app or to vLLM's, and watches the latter's replies
requests:   what a watched request asks of us, and its events
following:  scores one choice, applies the policy and records it
annotation: adds the verdicts to vLLM's responses
"""
