"""vLLM as the engine: inside each rank (`colocated`), or over HTTP (`remote` here, `routes` in the server)."""
