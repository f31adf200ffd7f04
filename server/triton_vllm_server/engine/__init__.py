"""The engine on vLLM. Only this package imports vLLM, whose internals move with every release."""
