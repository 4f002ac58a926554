"""The engine under `generate`, `chat` and `serve`: prompts in, and answers out."""
