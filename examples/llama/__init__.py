"""Llama, SmolLM2 and Qwen3."""
