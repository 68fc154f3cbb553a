"""`pendra-vllm explain`, and what reads and renders the two prompts."""
