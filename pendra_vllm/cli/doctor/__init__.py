"""`pendra-vllm doctor`: checks the install and the host."""
