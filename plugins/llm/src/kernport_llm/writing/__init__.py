"""What goes into a GGUF file that kernport writes."""
