"""Tiny BERT-like models, and rows for each task."""

import random

import torch
import transformers as hf
from tokenizers import processors

from tests import tiny

SIZES = {
    "vocab_size": tiny.VOCABULARY + 3, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 48, "max_position_embeddings": 130, "initializer_range": 0.2, "pad_token_id": 1,
}  # fmt: skip
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": lambda: hf.BertConfig(**SIZES, **NO_DROPOUT),
    "roberta": lambda: hf.RobertaConfig(**SIZES, **NO_DROPOUT),
    "modernbert": lambda: hf.ModernBertConfig(**SIZES, bos_token_id=0, eos_token_id=2, cls_token_id=0, sep_token_id=2),
}


def save_encoder(family, folder):
    """As published: with the head of pre-training, and no classifier."""
    tokenizer = tiny.tokenizer(None, ("[CLS]", "[PAD]", "[SEP]"), "[PAD]", model_max_length=128)
    tokenizer.eos_token = None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.save_pretrained(folder)
    if family == "bert":
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        hf.AutoTokenizer.from_pretrained(folder, model_input_names=inputs).save_pretrained(folder)
    torch.manual_seed(0)
    hf.AutoModelForMaskedLM.from_config(ENCODERS[family]()).save_pretrained(folder)
    return str(folder)


def labelled(count, label=lambda index: index % 3):
    rng = random.Random(0)
    return [{"messages": tiny.chat(f"{n} {tiny.sentence(rng, 2, 20)}"), "label": label(n)} for n in range(count)]


def queries(count, role="user", negatives=lambda index: 1 + index % 3, positives=1, **columns):
    rng = random.Random(1)

    def documents(number):
        return [[{"role": role, "content": f"{rng.random():.3f} {tiny.sentence(rng, 1, 9)}"}] for _ in range(number)]

    return [
        {
            "messages": tiny.chat(f"{index} {tiny.sentence(rng, 4, 12)}"),
            "positive_messages": documents(positives),
            "negative_messages": documents(negatives(index)),
        }
        | {name: value(index) for name, value in columns.items()}
        for index in range(count)
    ]
