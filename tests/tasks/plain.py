"""The plain computation, with none of swiftrl: one text at a time through transformers, and the formulas in loops."""

import torch
from torch.nn import functional

JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
YES, NO = "y", "n"


def output(model, tokenizer, task, messages, pooling="mean"):
    """`model` is transformers' classifier, its bare model for an embedding, or the language model."""
    contents = [message["content"] for message in messages]
    is_encoder = tokenizer.chat_template is None and tokenizer.eos_token is None
    if is_encoder:
        result = model(**tokenizer(*contents, return_tensors="pt"))
        if task != "embedding":
            return result.logits[0]
        states = result.last_hidden_state[0]
        return functional.normalize(states.mean(dim=0) if pooling == "mean" else states[0], dim=0)
    if task == "embedding":
        ids = tokenizer(contents[0] + tokenizer.eos_token, return_tensors="pt").input_ids
        return functional.normalize(model(input_ids=ids, output_hidden_states=True).hidden_states[-1][0, -1], dim=0)
    if task == "generative_reranker":
        instruction = "Given a web search query, retrieve relevant passages that answer the query"
        question = f"<Instruct>: {instruction}\n<Query>: {contents[0]}\n<Document>: {contents[1]}"
        messages = [{"role": "system", "content": JUDGE}, {"role": "user", "content": question}]
    asks = messages[-1]["role"] == "user"
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=asks, return_tensors="pt")["input_ids"]
    logits = model(input_ids=ids).logits[0]
    if task != "generative_reranker":
        return logits
    yes, no = tokenizer.convert_tokens_to_ids([YES, NO])
    return (logits[-1, yes] - logits[-1, no])[None]


def row_outputs(model, tokenizer, task, row, pooling="mean"):
    documents = [*row.get("positive_messages", []), *row.get("negative_messages", [])]
    texts = [row["messages"] + each for each in documents] if "reranker" in task else [row["messages"], *documents]
    return torch.stack([output(model, tokenizer, task, text, pooling) for text in texts])


def single_label(outputs, rows):
    return torch.stack([-own[0].log_softmax(0)[row["label"]] for own, row in zip(outputs, rows, strict=True)]).mean()


def multi_label(outputs, rows):
    return -torch.stack(
        [
            (logit.sigmoid() if number in row["label"] else 1 - logit.sigmoid()).log()
            for own, row in zip(outputs, rows, strict=True)
            for number, logit in enumerate(own[0])
        ]
    ).mean()


def regression(outputs, rows):
    return torch.stack(
        [(own[0] - torch.tensor(row["label"])) ** 2 for own, row in zip(outputs, rows, strict=True)]
    ).mean()


def pointwise(outputs, rows):
    return -torch.cat([torch.cat([own[:1, 0].sigmoid(), 1 - own[1:, 0].sigmoid()]).log() for own in outputs]).mean()


def listwise(outputs, rows, temperature=1.0):
    return torch.stack([-(own[:, 0] / temperature).log_softmax(0)[0] for own in outputs]).mean()


def infonce(outputs, rows, in_batch=True, temperature=0.1, margin=None, qq=False, dd=False):
    losses = []
    for own in outputs:
        query, positive = own[:2]
        others = [each for each in outputs if each is not own and in_batch]
        documents = [*own[2:], *(document for each in others for document in each[1:])]
        cosines = [query @ each for each in [*documents, *(each[0] for each in others if qq)]]
        cosines = [each for each in cosines if margin is None or each <= query @ positive + margin]
        cosines += [positive @ each for each in documents if dd]
        losses.append(-(torch.stack([query @ positive, *cosines]) / temperature).log_softmax(0)[0])
    return torch.stack(losses).mean()


def matryoshka(outputs, rows):
    parts = {8: 2.0, 32: 1.0}.items()
    return sum(w * infonce([functional.normalize(own[:, :size], dim=1) for own in outputs], rows) for size, w in parts)


def cosine(outputs, rows):
    return torch.stack([(own[0] @ own[1] - row["label"]) ** 2 for own, row in zip(outputs, rows, strict=True)]).mean()


def contrastive(outputs, rows):
    distances = [(1 - own[0] @ own[1], row["label"]) for own, row in zip(outputs, rows, strict=True)]
    return torch.stack([0.5 * (d if alike else (0.5 - d).clamp(min=0)) ** 2 for d, alike in distances]).mean()


def online_contrastive(outputs, rows):
    pairs = [(1 - own[0] @ own[1], row["label"]) for own, row in zip(outputs, rows, strict=True)]
    alike, unlike = ([d for d, label in pairs if label == wanted] for wanted in (1, 0))
    hard = [d**2 for d in alike if d > min(unlike)] + [(0.5 - d).clamp(min=0) ** 2 for d in unlike if d < max(alike)]
    return sum(hard)
