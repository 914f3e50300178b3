"""A made-up task for the examples, so that they need no data set."""

import random


def examples(tokenizer, count, encoder_decoder):
    """Questions and their answers as token ids, all of one length."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    numbers = random.Random(0)

    def encode(text, length):
        return tokenizer(text, padding="max_length", truncation=True, max_length=length, return_tensors="pt")

    rows = []
    for _ in range(count):
        first, second = numbers.randrange(50), numbers.randrange(50)
        question, answer = f"What is {first} plus {second}?", f"{first + second}"
        inputs = encode(question if encoder_decoder else f"{question} {answer}", 12)
        targets = encode(answer, 4) if encoder_decoder else inputs
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
        rows.append({"input_ids": inputs.input_ids[0], "attention_mask": inputs.attention_mask[0], "labels": labels[0]})
    return rows
