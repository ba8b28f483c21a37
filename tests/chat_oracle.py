"""Runs in another environment, where `transformers` can have the older `tokenizers` that it needs."""

import json
import sys

from transformers import PreTrainedTokenizerFast

from transforms.tokenising import Tokenizer

folder, templates, conversations, texts = json.load(sys.stdin)
tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
results = {
    name: [
        dict(
            tokenizer.apply_chat_template(
                one["messages"], one.get("tools"), chat_template=template, return_assistant_tokens_mask=True
            )
        )
        for one in conversations
    ]
    for name, template in templates.items()
}
with open(f"{folder}/tokenizer.json", "rb") as file:
    tokens, _ = Tokenizer(file.read(), "").documents(texts, None, tokenizer.eos_token_id)
json.dump([results, tokens.tolist()], sys.stdout)
