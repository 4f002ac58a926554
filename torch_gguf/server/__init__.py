"""OpenAI's API over HTTP, with its guards."""
