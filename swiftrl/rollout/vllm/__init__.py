"""vLLM as the engine: inside each rank (`colocated`), or behind HTTP (`remote`, with `routes` on the far side)."""
