"""All contact with the internals of `vllm serve`. Call `import_vllm` before importing a module.

arguments: reads its command line, and refuses what would bypass the tap
launch:    starts its engine and its HTTP server
client:    stands between its routes and its engine, where every generated token passes
choice:    holds one choice's output until it may leave
"""
