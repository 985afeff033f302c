"""What `swiftrl deploy` adds inside the servers of vLLM and transformers."""
