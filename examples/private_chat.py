"""A chat that never reaches the server's disk: private_chat.py [BASE_URL]. It reads stdin."""

import os
import secrets
import sys

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam


def main() -> None:
    url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000/v1"
    client = OpenAI(base_url=url, api_key=os.environ.get("VLLM_API_KEY", "none"))
    model = client.models.list().data[0].id
    # On every turn. The salt also keeps other clients from timing their way to this chat's
    # words, and it survives proxies that rewrite `kv_transfer_params`.
    private = {"cache_salt": f"pendra-private-{secrets.token_hex(16)}"}
    messages: list[ChatCompletionMessageParam] = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=128, extra_body=private
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        print(reply.choices[0].message.content)
        if details := reply.usage and reply.usage.prompt_tokens_details:
            print(f"[{details.cached_tokens} tokens reused]", file=sys.stderr)


if __name__ == "__main__":
    main()
