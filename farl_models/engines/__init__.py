"""The engines on transformers, on vLLM and on a server, and the runner that starts them."""
